"""What can happen to a run or to its history, and that must cost no step."""

import concurrent.futures
import json
import os
import pathlib
import shutil
import threading
import time
import warnings
from unittest import mock

import numpy as np
import tensorstore as ts
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.history import _hashing, _leases, _stamps, _updating
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.storage import _storage
from tests import bucket, commands, common, stored
from tests.checkpoints.history.runs import (
    assert_true_means,
    grow,
    manifest,
    means,
    save,
    update,
    weights,
    windows,
)

P = pathlib.Path
STEPS = [100, 200, 300, 400, 500, 600]
FLAGS = "run", "--history=history"


def write(kind, step, value=None):
    arrays = {"w": np.float32([step if value is None else value])}
    return stored.run(P.cwd() / "run", kind, {step: arrays})[0]


def followed(kind):
    """The run keeps a milestone and its last three steps, whose weight is the step."""
    for step in STEPS:
        write(kind, step)
    update(keep=3)
    for step in (200, 300):
        remove(step)


def remove(step):
    for path in P("run").glob(f"step-{step}*"):
        _storage.remove(_storage.locate(path))


def mean(last, run="run", **options):
    loaded = oe.posthoc.load(run, history="history")
    return loaded.reconstruct(last=last, **options)["w"].item()


def touch(folder):
    for path in P(folder).rglob("*"):
        os.utime(path, (time.time() + 5,) * 2)


class HarmlessTest(commands.FolderTestCase):
    def assert_goes_on(self, kind, run="run"):
        self.assertEqual(oe.posthoc.update_history(run, "history"), [])
        self.assertEqual((mean(6, run), mean(2, run), mean(1, run)), (350, 550, 600))
        write(kind, 700)
        self.assertEqual(update(), [700])
        self.assertEqual((mean(7), manifest().breaks), (400, {}))

    @parameterized.parameters(list(stored.FORMATS))
    def test_touch_and_a_copy_in_place_or_elsewhere(self, kind):
        followed(kind)
        touch("run")
        self.assertEqual(update(), [])
        shutil.copytree("run", "copy", copy_function=shutil.copy)
        shutil.rmtree("run")
        shutil.copytree("copy", "run", copy_function=shutil.copy)
        self.assert_goes_on(kind, run="copy")

    @parameterized.parameters("orbax", "hugging_face")
    def test_an_evaluation_writes_into_the_milestone(self, kind):
        followed(kind)
        stored.npz(P("run/step-100/eval/samples.npz"), {"x": np.ones(2)})
        self.assert_goes_on(kind)

    @parameterized.parameters(1, 3)
    def test_an_extra_file_in_one_step_is_not_required_of_the_next(self, count):
        for step in STEPS[:count]:
            path = write("hugging_face", step)
        (path / "eval_results.json").write_text("{}")
        update()
        with common.caught_warnings():
            for step in STEPS[count:]:
                write("hugging_face", step)
                update()
        self.assertEqual(manifest().steps, STEPS)

    def test_a_time_in_the_future_holds_no_later_step_back(self):
        grow(1)
        save(2)
        os.utime("run/2.safetensors", (time.time() + 9999,) * 2)
        update()
        grow(3, 4)

    def test_a_reader_leaves_out_a_newest_step_that_is_half_written(self):
        followed("hugging_face")
        file = write("hugging_face", 700) / "model.safetensors"
        file.write_bytes(file.read_bytes()[:-4])
        found = self.average(*FLAGS, "--last=2", warning="Step 700 is left out for now")
        self.assertEqual(found["w"], 550)

    def test_a_levanter_step_is_made_permanent(self):
        followed("levanter")
        path = P("run/step-400/metadata.json")
        path.write_text(path.read_text().replace("true", "false"))
        self.assert_goes_on("levanter")

    def test_an_archived_step_is_copied_back(self):
        followed("orbax")
        write("orbax", 200)
        self.assert_goes_on("orbax")

    @parameterized.parameters("-tmp", "_tmp", ".bak")
    def test_a_leftover_of_a_save(self, ending):
        followed("hugging_face")
        shutil.copytree("run/step-600", f"run/step-700{ending}")
        write("hugging_face", 700)
        with self.assertWarnsRegex(UserWarning, f"Ignored .*step-700{ending}"):
            self.assertEqual(update(), [700])
        found = self.average("run", "--last=2", warning="Ignored")
        self.assertEqual(found["w"], 650)

    @parameterized.product(kind=["orbax", "safetensors"], step=[400, 600])
    def test_a_step_is_deleted_between_the_listing_and_its_stat(self, kind, step):
        followed(kind)
        write(kind, 700)
        real = _stamps.of

        def stamp(entry):
            remove(step)
            return real(entry)

        with mock.patch.object(_stamps, "of", stamp):
            self.assertEqual(update(), [700])
        self.assertEqual(mean(7), 400)

    def test_the_only_recent_step_is_replaced_during_a_look(self):
        followed("orbax")
        remove(400)
        remove(500)
        real = _stamps.of

        def stamp(entry):
            if P("run/step-600").exists():
                write("orbax", 700)
                remove(600)
            return real(entry)

        with mock.patch.object(_stamps, "of", stamp):
            update()
        self.assertEqual((update(), mean(7)), ([700], 400))

    def test_what_is_left_of_a_step_is_not_taken_for_other_weights(self):
        followed("hugging_face")
        stored.file(P("run/step-400/model.fp16.safetensors"), {"w": np.float16([1])})
        update()
        os.remove("run/step-400/model.safetensors")
        self.assert_goes_on("hugging_face")

    def test_a_step_that_was_skipped_as_half_written_completes(self):
        grow(1, 2)
        P("run/3.safetensors").write_bytes(b"half")
        with self.assertWarnsRegex(UserWarning, "Step 3 is left out"):
            grow(4)
        save(3)
        grow(5)
        self.assertIn(4, windows(assert_true_means(weights)))

    @parameterized.parameters(True, False)
    def test_a_first_step_that_was_read_between_its_components(self, is_kept):
        def component(step, name):
            stored.hugging_face(P(f"run/checkpoint-{step}/{name}"), {"w": np.ones(1)})

        component(1, "unet_ema")
        update()
        component(1, "unet")
        if not is_kept:
            shutil.rmtree("run/checkpoint-1")
        component(2, "unet_ema")
        component(2, "unet")
        with self.assertWarnsRegex(UserWarning, "sets aside"):
            self.assertEqual(update(), [1, 2] if is_kept else [2])
        component(3, "unet_ema")
        with self.assertWarnsRegex(UserWarning, "Step 3 waits.*lacks unet/w"):
            self.assertEqual(update(), [])
        component(3, "unet")
        self.assertEqual(update(), [3])

    def test_a_trainer_that_deletes_its_last_step_at_the_end(self):
        followed("hugging_face")
        remove(600)
        remove(500)
        self.assertEqual(update(), [])
        choices = "ends at step 400.*--step=600.*--step=400"
        self.assert_fails(choices, *FLAGS, "--last=1")
        self.assert_fails(choices, *FLAGS, "--evaluate=echo {}", subcommand="search")
        self.assertRegex(self.succeeds("info", *FLAGS), choices)
        self.assertEqual(self.average(*FLAGS, "--last=6", "--step=600")["w"], 350)


class RollbackTest(commands.FolderTestCase):
    @parameterized.parameters(list(stored.FORMATS))
    def test_spiked_steps_are_deleted_and_the_next_save_is_past_them(self, kind):
        followed(kind)
        remove(500)
        remove(600)
        update(keep=3)
        write(kind, 650)
        self.assertEqual(mean(2), 525)  # Also before the follower has looked.
        with self.assertWarnsRegex(UserWarning, "fell, and then step 650.*sets aside"):
            update(keep=3)
        self.assertEqual(mean(2), 525)
        report = self.succeeds("info", *FLAGS)
        for name, steps in manifest().set_aside.items():
            self.assertRegex(report, f"Set aside: .*history/{name}, which holds")
            self.assertEqual(oe.load_weights(f"history/{name}")["w"], np.mean(steps))

    @parameterized.parameters(*bucket.SCHEMES)
    def test_an_orbax_step_is_saved_again_in_a_bucket(self, scheme):
        server, url = bucket.fresh(scheme)
        for step in (1, 2):
            write("orbax", step)
        run = server.upload(P("run"), f"{url}/run")
        oe.posthoc.update_history(run, "history")
        remove(2)
        write("orbax", 2, 44)
        server.upload(P("run/step-2"), f"{run}/step-2")
        with self.assertWarnsRegex(UserWarning, "Step 2 now has other weights"):
            oe.posthoc.update_history(run, "history")
        self.assertEqual(mean(2, run), 22.5)

        remove(1)
        write("orbax", 1, 33)
        remove(2)
        other = server.upload(P("run"), f"{url}/other")
        with self.assertRaisesRegex(ValueError, "is of another run"):
            oe.posthoc.update_history(other, "history")

    def test_a_break_is_shown_and_is_crossed_only_with_nostrict(self):
        followed("safetensors")
        shutil.rmtree("run")
        write("safetensors", 900)
        write("safetensors", 1000)
        with common.caught_warnings() as caught:
            update(keep=2)
        messages = " ".join(str(x.message) for x in caught)
        self.assertRegex(messages, "break after step 600.*holds more than 2 means")
        self.assertEqual(list(manifest().means.values()), [STEPS, [900], [1000]])
        report = self.succeeds("info", *FLAGS)
        self.assertRegex(report, "can be 1, 2.\nThere is a break after step 600. Step")
        self.assert_fails("crosses a break.*--nostrict", *FLAGS, "--last=8")
        self.assert_fails("crosses a break", *FLAGS, "--select=600,900")
        self.assertEqual(mean(6, step=600), 350)
        found = self.average(*FLAGS, "--last=8", "--nostrict", warning="crosses")
        self.assertEqual(found["w"], 500)

    def test_rewind(self):
        followed("hugging_face")
        follow = "follow", *FLAGS, "--once"
        self.succeeds(*follow, "--rewind=400", warning="rewound to step 400")
        touch("run")
        write("hugging_face", 700)
        self.succeeds(*follow)
        self.assertEqual((manifest().steps[-2:], mean(2)), ([400, 700], 550))
        status, _, error = commands.command(*follow, "--rewind=400")
        self.assertEqual((status, manifest().last), (1, 700))
        self.assertRegex(error, "already rewound.*--rewind=401")

    def test_rewind_settles_that_a_moved_run_is_the_same(self):
        grow(1, 2)
        shutil.rmtree("run")
        os.mkdir("moved")
        with self.assertRaisesRegex(ValueError, "another run.*--rewind=2"):
            oe.posthoc.update_history("moved", "history")
        stored.file(P("moved/5.safetensors"), {"w": weights(5)})
        oe.posthoc.update_history("moved", "history", rewind=2)
        self.assertEqual(windows(assert_true_means(weights, "moved")), [1, 2, 3])

    def test_a_rewind_that_was_left_in_a_script_spares_new_steps(self):
        grow(1, 2, 3)
        with self.assertWarnsRegex(UserWarning, "rewound"):
            update(rewind=2)
        save(3, 7)
        self.assertRaisesRegex(ValueError, "already rewound", update, rewind=2)
        self.assertEqual(update(), [3])


class FolderTest(commands.FolderTestCase):
    def writer(self, run="run", history="history"):
        return _updating.Writer(run, history, 3, Options())

    def test_a_follower_that_has_lost_its_lease_changes_nothing(self):
        grow(1, 2, 3, keep=3)
        for is_fooled in (False, True):  # It may pause just after it has checked.
            save(manifest().last + 1)
            with self.writer() as old:
                list(old.update())
                os.remove("history/follower.lease")
                grow(*range(manifest().last + 1, manifest().last + 4), keep=3)
                before = commands.files(P("history"))
                save(manifest().last + 1)
                if is_fooled:
                    old.folder._lease.is_held = lambda: True
                with self.assertRaises(ValueError), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    list(old.update())
            self.assertEqual(commands.files(P("history")), before)
            update(keep=3)
        self.assertLen(assert_true_means(weights).steps, 13)

    @parameterized.parameters("local", *bucket.SCHEMES)
    def test_of_followers_that_start_together_exactly_one_runs(self, where):
        top = "." if where == "local" else bucket.fresh(where)[1]
        barrier = threading.Barrier(4)

        def start(history):
            writer = self.writer(history=history)
            barrier.wait()
            try:
                return writer.__enter__()
            except ValueError as error:
                self.assertIn("has another follower", str(error))

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            for n in range(8):
                (winner,) = filter(None, pool.map(start, [f"{top}/history{n}"] * 4))
                winner.__exit__()

    def test_a_follower_in_a_container_with_the_same_host_name(self):
        grow(1)
        with self.writer():
            terms = json.loads(P("history/follower.lease").read_text())
        terms["pid"] = 2**22 + 1  # No process here has it.
        P("history/follower.lease").write_text(json.dumps(terms))
        self.assertFalse(_leases.is_alive(terms))
        terms["processes"] += " in another namespace"
        P("history/follower.lease").write_text(json.dumps(terms))
        self.assertRaisesRegex(ValueError, "another follower", update)

    def test_the_users_files_are_refused_or_kept(self):
        grow(1, 2)
        stored.file(P("theirs/mean_2.safetensors"), stored.level(1))
        with self.assertRaisesRegex(ValueError, "such as mean_2.safetensors"):
            oe.posthoc.update_history("run", "theirs")
        for output in ("mean_60", means()[0], f"{means()[0]}/model.safetensors"):
            flags = "--last=1", "--overwrite", f"--output=history/{output}"
            self.assert_fails("inside the history", "run", *flags)
        names = "mean_60", "mean_000060", f"{means()[0]}.bak", "average.candidate-1"
        for name in names:
            stored.file(P("history", name, "model.safetensors"), stored.level(1))
        grow(*range(3, 9), keep=2)
        self.assertContainsSubset(names, os.listdir("history"))

    @parameterized.product(position=[0, -1], is_missing=[True, False])
    def test_a_damaged_mean_is_named_and_new_steps_still_enter(
        self, position, is_missing
    ):
        grow(*range(1, 7), keep=3)
        name = list(manifest().means)[position]
        if is_missing:
            shutil.move(f"history/{name}", "copy")
        else:
            shutil.copytree(f"history/{name}", "copy")
            P(f"history/{name}/model.safetensors").write_bytes(b"")
        messages = set()
        for step in (7, 8, 9):
            save(step)
            with common.caught_warnings() as caught:
                self.assertEqual(update(keep=3), [step])
            messages |= {str(x.message) for x in caught}
        self.assertRegex(" ".join(messages), "history is damaged")
        self.assertNotRegex(" ".join(messages), "trainer")
        self.assert_fails(f"{name}.* damaged", *FLAGS, "--last=9")
        self.average(*FLAGS, "--last=1")
        shutil.copytree("copy", f"history/{name}", dirs_exist_ok=True)
        self.assertIn(9, windows(assert_true_means(weights)))

    @parameterized.parameters("export", "describe", "reconstruct", "search")
    def test_a_reader_that_loses_a_race_tries_again(self, call):
        grow(*range(1, 7), keep=3)
        run = oe.posthoc.load("run", history="history")
        fit = run.fit(last=6)
        save(7)
        update(keep=2)  # Steps 1 to 6 are now one new mean.
        shutil.rmtree("run")
        expected = np.mean([weights(step) for step in range(1, 7)], 0, float)
        if call == "export":
            run.export(fit, "out.npz")
            np.testing.assert_allclose(
                np.float32(stored.read("out.npz")["w"]), expected, 2**-8
            )
        elif call == "reconstruct":
            np.testing.assert_allclose(
                np.float32(run.reconstruct(last=6)["w"]), expected, 2**-8
            )
        elif call == "describe":
            self.assertIn("`last` can be 6.", run.describe())
        else:
            self.assertEqual(run.search(lambda _: 0).name, "last=6")

    def test_the_command_beside_a_follower_that_never_rests(self):
        grow(1, 2, 3, keep=2)
        stop = threading.Event()

        def train():
            while not stop.is_set():
                grow(manifest().last + 1, keep=2)

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            trainer = pool.submit(train)
            try:
                for n in range(25):
                    self.succeeds("info", *FLAGS, warning="^")
                    flags = "--last=2", f"--output={n}.npz"
                    self.succeeds("average", *FLAGS, *flags, warning="^")
            finally:
                stop.set()
            trainer.result()

    def test_a_failed_write_where_folders_outlive_their_objects(self):
        server, url = bucket.fresh("gs")
        server.keeps_folders = True
        write("orbax", 1)
        write("orbax", 2)
        server.fault = lambda method, path: (
            403 * ("_METADATA" in path and "mean_" in path)
        )
        with self.assertRaises(OSError):
            oe.posthoc.update_history("run", f"{url}/history")
        server.fault = lambda method, path: None
        self.assertEqual(oe.posthoc.update_history("run", f"{url}/history"), [1, 2])

        flags = "average", "run", "--last=2", f"--output={url}/out"
        self.succeeds(*flags)
        _storage.remove(_storage.locate(f"{url}/out"))
        self.assertIn("d", _storage.listing(_storage.locate(f"{url}/out")))
        self.succeeds(*flags)

    @parameterized.parameters(*bucket.SCHEMES)
    def test_a_commit_whose_reply_is_lost(self, scheme):
        history = f"{bucket.fresh(scheme)[1]}/history"
        save(1)
        save(2)
        real = _storage.swap

        def swap(path, expected, new):
            is_written = real(path, expected, new)
            if new and b"mean_" in new and b"mean_" not in expected:
                raise OSError("The reply was lost.")
            return is_written

        with self.writer(history=history) as writer:
            with mock.patch.object(_storage, "swap", swap), self.assertRaises(OSError):
                list(writer.update())
            self.assertEqual(list(writer.update()), [2])
        self.assertEqual(assert_true_means(weights, history=history).steps, [1, 2])

    @parameterized.product(scheme=bucket.SCHEMES, kind=["orbax", "hugging_face"])
    def test_an_expired_token_is_a_storage_error(self, scheme, kind):
        server, url = bucket.fresh(scheme)
        write(kind, 1)
        write(kind, 2)
        run = server.upload(P("run"), f"{url}/run")
        data = "step-1/d/" if kind == "orbax" else "step-1/model.safetensors"
        server.fault = lambda _, path: 400 * (data in path and "prefix=" not in path)
        with self.assertRaisesRegex(OSError, "check the storage"):
            oe.posthoc.update_history(run, "history")
        server.reset()
        self.assertEqual(oe.posthoc.update_history(run, "history"), [1, 2])

    def test_a_credential_provider_that_fails_is_a_storage_error(self):
        server, url = bucket.fresh("gs")
        write("orbax", 1)
        run = server.upload(P("run"), f"{url}/run")
        real = ts.KvStore.open

        def open_store(spec, **options):
            if "gcs" in str(spec):
                raise ValueError("INTERNAL: No token.")
            return real(spec, **options)

        with (
            mock.patch("tensorstore.KvStore", mock.Mock(open=open_store)),
            self.assertRaisesRegex(OSError, "check the storage.*No token"),
        ):
            oe.posthoc.update_history(run, "history")

    @parameterized.parameters(*bucket.SCHEMES)
    def test_an_idle_look_reads_no_weights_and_does_not_grow(self, scheme):
        server, url = bucket.fresh(scheme)
        counts = []
        with self.writer(f"{url}/run", f"{url}/history") as writer:
            for steps in (range(1, 8), range(8, 22)):
                for step in steps:
                    path = write("hugging_face", step)
                    server.upload(path, f"{url}/run/{path.name}")
                list(writer.update())
                server.reset()
                with commands.reads() as reads:
                    self.assertEmpty(list(writer.update()))
                self.assertEmpty(reads)
                counts.append(server.counts["requests"])
            self.assertEqual(*counts)

            # Glances take turns, so they come to an old step that is saved again.
            server.upload(write("hugging_face", 9, 0), f"{url}/run/step-9")
            with self.assertWarnsRegex(UserWarning, "Step 9 now has other weights"):
                for _ in range(10):
                    list(writer.update())


class StoredTest(commands.FolderTestCase):
    """Each sample's run has its path written as RUN."""

    def unpack(self, name, steps):
        for step in steps:
            save(step)
        shutil.unpack_archive(common.DATA / f"{name}.zip", "history")
        path = P("history/history.json")
        path.write_text(path.read_text().replace("RUN", str(P("run").resolve())))

    @parameterized.parameters("in place", "touched", "copied", "deleted")
    def test_format_1_is_followed_further_with_all_its_means(self, state):
        """Steps 1 to 6 entered it with keep=3."""
        self.unpack("history_v1", (4, 5, 6))
        run, before = "run", means()
        if state == "touched":
            touch("run")
        elif state == "copied":
            run = shutil.copytree("run", "copy", copy_function=shutil.copy)
        elif state == "deleted":
            shutil.rmtree("run")
            os.mkdir("run")
        self.assertContainsSubset([1, 2, 6], windows(assert_true_means(weights, run)))
        self.assertEqual(oe.posthoc.update_history(run, "history"), [])
        self.assertCountEqual(manifest().means, before)
        stored.file(P(run, "7.safetensors"), {"w": weights(7)})
        self.assertEqual(oe.posthoc.update_history(run, "history", keep=3), [7])
        self.assertIn(7, windows(assert_true_means(weights, run)))
        self.assertLen(means(), 3)

    def test_format_1_opens_without_reading_weights(self):
        self.unpack("history_v1", (4, 5, 6))
        with mock.patch.object(_hashing, "of", side_effect=AssertionError):
            self.assertIn("can be 1, 2, 3, 6.", self.succeeds("info", *FLAGS))

    @parameterized.parameters(5, -5)  # The history may have been copied afterwards.
    def test_format_1_sees_a_rollback_from_before_the_upgrade(self, later):
        self.unpack("history_v1", (4, 5))
        stored.file(P("run/6.safetensors"), {"w": weights(6, branch=1)})
        os.utime("run/6.safetensors", (time.time() + later,) * 2)
        with self.assertWarnsRegex(UserWarning, "Step 6 now has other weights"):
            self.assertEqual(update(), [6])
        assert_true_means(lambda step: weights(step, branch=int(step == 6)))

    def test_format_1_sees_a_new_save_of_a_step_within_a_mean(self):
        self.unpack("history_v1", ())
        stored.file(P("run/2.safetensors"), {"w": weights(2)})
        touch("run")
        with self.assertWarnsRegex(UserWarning, "step 2 arrived.*sets aside"):
            self.assertEqual(update(), [2])

    def test_format_2(self):
        """Steps 1 to 4 entered with keep=4, then 7 and 8 after a break. An earlier
        step 8, with the weights of branch 1, is set aside.
        """
        self.unpack("history_v2", (7, 8))
        touch("run")  # So the hashes that it stores must be the ones computed now.
        self.assertEqual(windows(assert_true_means(weights)), [1, 2])
        grow(9, keep=4)
        run = oe.posthoc.load("run", history="history")
        self.assertEqual(run.steps, [1, 2, 3, 4, 7, 8, 9])
        expected = np.mean([weights(step) for step in (1, 2, 3, 4)], 0, float)
        found = run.reconstruct(last=4, step=4)["w"]
        np.testing.assert_allclose(np.float32(found), expected, 2**-8)
        (name,) = manifest().set_aside
        np.testing.assert_array_equal(
            oe.load_weights(f"history/{name}")["w"], np.float32(weights(8, branch=1))
        )


if __name__ == "__main__":
    absltest.main()
