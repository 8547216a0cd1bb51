"""What an output may replace. No input and no foreign file ever changes."""

import contextlib
import itertools
import os
import pathlib
import shutil
from unittest import mock

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.formats.single_files import _raw
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.stored import _regions
from tests import commands, common, stored

P = pathlib.Path
NO_RECORD = "no record that an export wrote it, so it is never replaced"


def make_run(kind="orbax", folder="run"):
    return stored.run(P.cwd() / folder, kind, {n: stored.level(n) for n in (1, 3)})


class PublishTest(commands.FolderTestCase):
    @parameterized.parameters(
        ("link", "run/step-3"),
        ("run", "link/step-3"),
        ("run", "link/new"),
        ("run", "step"),
        ("run", "step/../step-1"),
        ("link/step-1 link/step-3", "run/step-1"),
    )
    def test_two_names_for_one_input(self, inputs, output):
        make_run()
        os.symlink("run", "link")
        os.symlink("run/step-3", "step")
        flags = "--last=1", f"--output={output}", "--overwrite"
        self.assert_fails("overlaps the input", *inputs.split(), *flags)

    def test_an_output_that_holds_an_input_or_the_target_of_its_link(self):
        stored.hugging_face(P("old"), stored.level(1))
        for name in (
            "optimizer.pt",
            "trainer_state.json",
            "config.json",
            "tokenizer.json",
        ):
            os.remove(f"old/{name}")
        os.mkdir("linked")
        os.symlink("../old/model.safetensors", "linked/model.safetensors")
        for path in ("old/model.safetensors", "linked"):
            self.assert_fails(
                "overlaps the input", path, "--last=1", "--output=old", "--overwrite"
            )

    def test_a_link_as_the_output_has_its_target_written(self):
        make_run()
        os.mkdir("real")
        os.symlink("real", "out")
        self.average("run", "--last=1")
        np.testing.assert_equal(
            self.average("run", "--last=2", "--overwrite"), stored.level(2)
        )
        self.assertEqual(os.readlink("out"), "real")

    @parameterized.product(
        kind=["orbax", "sharded", "levanter", "safetensors"],
        name=["NOTES.md", "train_config.json", "d/plot.png", "ema_model.safetensors"],
    )
    def test_overwrite_names_a_foreign_file(self, kind, name):
        make_run(kind)
        self.average("run", "--last=1")
        stored.file(P("out", name), stored.level(9))
        self.assert_fails(
            f"other things than an output, such as {name}",
            "run",
            "--last=2",
            "--output=out",
            "--overwrite",
        )

    def test_a_folder_of_two_models_is_not_one_checkpoint(self):
        make_run("safetensors")
        for name in ("base_model", "ema_model"):
            stored.file(P(f"out/{name}.safetensors"), stored.level(9))
        self.assert_fails(NO_RECORD, "run", "--last=2", "--output=out", "--overwrite")

    @parameterized.parameters("model.npz", "model-00001-of-00001.safetensors")
    def test_a_second_copy_of_a_model_is_foreign(self, name):
        make_run("hugging_face")
        self.average("run", "--last=1")
        shutil.copy("out/model.safetensors", f"out/{name}")
        flags = "--last=2", "--output=out", "--overwrite"
        self.assert_fails(f"such as {name}", "run", *flags)

    @parameterized.product(
        name=["model.safetensors", "config.json", "README.md"], had_output=[True, False]
    )
    def test_files_beside_a_drop_in_checkpoint_are_foreign(self, name, had_output):
        *_, last = make_run("hugging_face")
        (last / "README.md").write_text("The trainer's")
        flags = "run", "--last=2", "--output=out", "--drop_in", "--overwrite"
        if had_output:
            self.succeeds("average", *flags)
        stored.file(P("out", name), stored.level(9))
        self.assert_fails(f"such as {name}" if had_output else NO_RECORD, *flags)

    @parameterized.parameters("orbax", "hugging_face", "npz")
    def test_a_drop_in_output_is_replaced_but_a_run_is_not(self, kind):
        *_, last = make_run(kind)
        flags = "run", "--last=1", "--output=out", "--drop_in", "--overwrite"
        self.succeeds("average", *flags, "--step=1")
        self.succeeds("average", *flags)
        self.assertEqual(os.listdir("out"), [last.name])
        stored.run(P.cwd() / "out", kind, {4: stored.level(4)})  # Training has resumed.
        self.assert_fails("other things than an output", *flags)
        _storage.remove(_storage.locate(f"out/{last.name}"))  # And max_to_keep is 1.
        self.assert_fails(NO_RECORD, *flags)

    @parameterized.parameters("out", "out.safetensors")
    def test_of_two_exports_the_later_fails(self, name):
        run = oe.posthoc.load(make_run())
        commands.after_summing(lambda: run.export(run.fit(last=1), name))
        self.assertRaisesRegex(
            FileExistsError, "Pass --overwrite", run.export, run.fit(), name
        )
        np.testing.assert_equal(stored.read(name), stored.level(3))
        self.assertCountEqual(os.listdir(), ["run", name])

    def test_an_input_that_is_replaced_during_the_sum(self):
        first, _ = make_run("safetensors")
        run, real = oe.posthoc.load("run"), _raw.Writer.write
        new = stored.file(P("new.safetensors"), stored.level(7))
        os.utime(new, (0, first.stat().st_mtime + 1))

        def write(*arguments):
            with contextlib.suppress(FileNotFoundError):  # Only the first call has it.
                os.replace(new, first)
            real(*arguments)

        self.enter_context(mock.patch.object(_raw.Writer, "write", write))
        with self.assertRaisesRegex(OSError, "step-1.safetensors was written again"):
            run.export(run.fit(last=2), "out.safetensors")
        self.assertFalse(P("out.safetensors").exists())

    def test_a_file_that_is_replaced_before_it_is_copied(self):
        *_, last = make_run("hugging_face")
        run = oe.posthoc.load("run")
        commands.after_summing(lambda: (last / "optimizer.pt").write_text("newer"))
        with self.assertRaisesRegex(OSError, "optimizer.pt was written again"):
            run.export(run.fit(last=2), "out", drop_in=True)
        self.assertEqual(os.listdir(), ["run"])

    @parameterized.product(
        name=["chat_template.jinja", "README.md", "config.json", "best.safetensors"],
        flags=[(), ("--drop_in", "--dtype=float16")],
    )
    def test_a_file_that_the_user_added_or_edited_is_kept(self, name, flags):
        for step in make_run("hugging_face"):
            (step / "README.md").write_text(f"Of {step.name}")
        flags = "run", "--last=1", "--output=out", "--overwrite", *flags
        self.succeeds("average", *flags, "--step=1")
        shutil.rmtree("run/step-1")
        self.succeeds("average", *flags)  # Its README is no input's any more.
        (folder,) = {x.parent for x in P("out").rglob("config.json")}
        if name == "best.safetensors":
            shutil.copy(folder / "model.safetensors", folder / name)
        else:
            (folder / name).write_text('{"mine": 1}')
        self.assert_fails(f"such as .*{name}, which no export wrote", *flags)

    @parameterized.parameters("orbax", "hugging_face")
    def test_our_own_output_is_replaced_by_one_with_fewer_files(self, kind):
        *_, last = make_run(kind)
        (last / "optimizer.pt").write_text("moments")
        flags = "average", "run", "--last=1", "--output=out", "--overwrite"
        self.succeeds(*flags, "--drop_in")
        self.succeeds(*flags, "--drop_in", "--nooptimizer")
        self.assertEmpty(list(P("out").rglob("optimizer.pt")))
        np.testing.assert_equal(self.average(*flags[1:]), stored.level(3))

    @parameterized.parameters(
        "other/2", "other/2/default", "other/step-2", "other/last"
    )
    def test_a_checkpoint_that_a_trainer_wrote_is_not_replaced(self, name):
        make_run("hugging_face")
        state = {
            "params": stored.level(1),
            "opt_state": optax.adam(1).init(stored.level(1)),
        }
        stored.manager(P("other").resolve(), {2: state})
        stored.file(P("other/step-2/model.safetensors"), stored.level(2))
        stored.levanter(P("other/last").resolve(), stored.level(2))
        flags = "run", "--last=2", f"--output={name}", "--overwrite"
        self.assert_fails(NO_RECORD, *flags)

    def test_a_rename_that_fails_half_way_deletes_nothing(self):
        make_run("hugging_face")
        self.average("run", "--last=1")
        before, real = commands.files(P("out")), os.rename

        def rename(source, target):
            if P(source).name != "out":
                return real(source, target)
            os.mkdir(target)
            real("out/config.json", P(target, "config.json"))
            raise OSError("Input/output error")

        with mock.patch.object(os, "rename", rename):
            flags = "run", "--last=2", "--output=out", "--overwrite"
            _, _, err = commands.command("average", *flags)
        (half,) = P().glob("out.replaced-*")
        self.assertRegex(err, rf"its files are in \S*{half} and \S*out\.")
        after = commands.files(P("out")) | commands.files(half)
        self.assertEqual(*({k.name: x for k, x in y.items()} for y in (before, after)))

    def test_an_empty_folder_keeps_its_mode(self):
        make_run()
        os.mkdir("out")
        os.chmod("out", 0o2770)
        self.average("run", "--last=2")
        self.assertEqual(os.stat("out").st_mode & 0o7777, 0o2770)

    def test_a_mount_point_is_refused_before_anything_is_read(self):
        make_run()
        os.mkdir("out")
        with mock.patch("os.path.ismount", return_value=True), commands.reads() as read:
            self.assert_fails("is a mount point", "run", "--last=2", "--output=out")
        self.assertEmpty(read)

    def test_the_working_folder_is_refused(self):
        make_run()
        os.mkdir("out")
        with contextlib.chdir("out"):
            self.assert_fails("working folder", "../run", "--last=2", "--output=.")

    @parameterized.parameters(
        *(("provenance_v1", x) for x in ("orbax", "levanter")),
        ("drop_in_v1", "with_files"),
    )
    def test_a_stored_output_with_a_record_is_replaced(self, sample, name):
        shutil.unpack_archive(common.DATA / f"{sample}.zip", "old")
        *_, last = make_run("orbax" if name == "orbax" else "sharded")
        (last / "optimizer.pt").write_text("Of a later step")
        flags = "run", "--last=1", f"--output=old/{name}", "--overwrite"
        self.succeeds("average", *flags)
        np.testing.assert_equal(stored.read(f"old/{name}"), stored.level(3))

    @parameterized.parameters("orbax", "hugging_face")
    def test_files_that_an_older_record_does_not_list_are_kept(self, name):
        shutil.unpack_archive(common.DATA / "drop_in_v1.zip", "old")
        make_run()
        flags = "run", "--last=1", f"--output=old/{name}", "--overwrite"
        self.assert_fails("such as step-3/.*, which no export wrote", *flags)

    def test_brackets_in_the_path_of_an_orbax_output(self):
        make_run()
        self.succeeds("average", "run", "--last=2", "--output=exp[lr=0.1]/out")
        found = ocp.PyTreeCheckpointer().restore(P("exp[lr=0.1]/out").resolve())
        np.testing.assert_equal(found, stored.level(2))

    def test_brackets_are_refused_where_orbax_would_lose_a_prng_key(self):
        stored.orbax(P.cwd() / "a", {"w": np.ones(2), "key": jax.random.key(0)})
        self.assert_fails("PRNG keys", "a", "--last=1", "--output=exp[1]/out")

    def test_an_output_that_would_not_open_replaces_nothing(self):
        make_run()
        flags = "--last=1", "--output=out.safetensors", "--overwrite"
        self.succeeds("average", "run", *flags)
        stored.orbax(P.cwd() / "odd", {"__metadata__": np.ones(2)})
        self.assert_fails("cannot hold .* '__metadata__'", "odd", *flags)
        with mock.patch.object(_raw.Writer, "write"):
            self.assert_fails("would not open", "run", *flags)

    @parameterized.parameters(range(24))
    def test_whatever_is_there_and_whenever_it_fails(self, seed):
        rng = np.random.default_rng(seed)
        kind = rng.choice(["orbax", "sharded", "safetensors", "levanter"])
        run, drop_in = oe.posthoc.load(make_run(kind)), bool(rng.integers(2))
        if had_output := rng.random() < 0.7:
            run.export(run.fit(last=1), "out", drop_in=bool(rng.integers(2)))
        kept = commands.files(P("run"))

        def add_a_foreign_file():
            folders = [P("out"), *sorted(x for x in P("out").rglob("*") if x.is_dir())]
            path = folders[rng.integers(len(folders))] / rng.choice(
                ["a.txt", ".env", "x/w.safetensors"]
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            kept[path] = b"mine"
            path.write_bytes(b"mine")

        if (moment := rng.integers(4)) == 0:
            add_a_foreign_file()
        old, countdown = commands.files(P("out")), [rng.integers(16)]

        def failing(real):
            def call(*arguments, **options):
                countdown[0] -= 1
                if countdown[0] == -1:
                    raise [OSError("No space"), KeyboardInterrupt()][seed % 2]
                return real(*arguments, **options)

            return call

        calls = (os, "replace"), (_storage, "flush"), (_storage, "write")
        with contextlib.ExitStack() as stack:
            for owner, name in calls:
                stack.enter_context(
                    mock.patch.object(owner, name, failing(getattr(owner, name)))
                )
            stack.callback(mock.patch.stopall)
            if moment == 1:
                commands.after_summing(add_a_foreign_file)
            try:
                run.export(
                    run.fit(), "out", drop_in=drop_in, overwrite=rng.random() < 0.8
                )
                self.assertGreater(moment, 1)
                found = oe.posthoc.load("out").reconstruct(last=1)
                np.testing.assert_equal(found, stored.level(2))
            except (OSError, ValueError, KeyboardInterrupt):
                kept |= old
                self.assertEqual(
                    P("out").exists(),
                    had_output or len(kept) > len(commands.files(P("run"))),
                )
        self.assertLessEqual(kept.items(), commands.files(P()).items())
        self.assertContainsSubset(os.listdir(), ["run", "out"])

    @parameterized.parameters("orbax", "hugging_face", "one.safetensors")
    def test_an_output_without_provenance_is_not_replaced(self, name):
        shutil.unpack_archive(common.DATA / "exports_v1.zip", "old")
        make_run("sharded" if name == "hugging_face" else "orbax")
        flags = "run", "--last=1", f"--output=old/{name}", "--overwrite"
        self.assert_fails(NO_RECORD, *flags)

    @parameterized.product(
        name=[
            "pretrained",
            "pretrained/model.safetensors",
            "data.npz",
            "checkpoint_9",
            "flax_model.msgpack",
        ],
        flags=[(), ("--overwrite",)],
    )
    def test_what_others_wrote_is_not_replaced_and_no_error_advises_it(
        self, name, flags
    ):
        make_run("hugging_face")
        shutil.copytree("run/step-1", "pretrained")
        stored.npz(P("data.npz"), {"images": np.ones((4, 4), "f")})
        stored.msgpack(P("checkpoint_9"), stored.level(9))
        shutil.copy("checkpoint_9", "flax_model.msgpack")
        self.assert_fails(NO_RECORD, "run", "--last=2", f"--output={name}", *flags)

    @parameterized.parameters("out.safetensors", "out.npz", "out.msgpack")
    def test_an_output_of_one_file_is_replaced(self, name):
        make_run()
        for last in 1, 2:
            flags = f"--last={last}", f"--output={name}", "--overwrite"
            self.succeeds("average", "run", *flags)
        np.testing.assert_equal(stored.read(name), stored.level(2))

    def test_a_shard_that_the_user_has_put_in_an_output_is_kept(self):
        *_, last = make_run("sharded")
        self.average("run", "--last=2")
        shard = "model-00002-of-00002.safetensors"
        shutil.copy(last / shard, "out")
        flags = "run", "--last=1", "--output=out", "--overwrite"
        self.assert_fails(f"such as {shard}, which no export wrote", *flags)

    def test_a_companion_with_the_name_of_a_stores_file_is_recorded(self):
        for step in make_run("hugging_face"):
            (step / "metadata.json").write_text("{}")
        self.average("run", "--last=1")
        found = self.average("run", "--last=2", "--overwrite")
        np.testing.assert_equal(found, stored.level(2))


class MountedBucketTest(commands.FolderTestCase):
    """A mount renames no folder, uploads at each close, and has no lasting inodes."""

    def setUp(self):
        super().setUp()
        make_run("safetensors")
        real_stat = os.stat
        inodes = itertools.count()

        def stat(*arguments, **options):
            result = real_stat(*arguments, **options)
            times = {"st_mtime_ns": result.st_mtime_ns}
            return os.stat_result((result[0], next(inodes), *result[2:]), times)

        self.enter_context(mock.patch.object(os, "stat", stat))
        self.enter_context(mock.patch.object(os, "rename", side_effect=OSError("No")))
        self.enter_context(mock.patch.object(_regions, "PIECE", 1))

    def test_a_folder_is_refused_before_anything_is_read(self):
        with commands.reads() as read:
            self.assert_fails("cannot rename a folder.*gs://", "run", "--last=2")
        self.assertEmpty(read)

    def test_an_output_inside_the_run_is_refused(self):
        self.assert_fails("overlaps", "run", "--last=2", "--output=run/x.safetensors")

    def test_a_file_is_opened_for_writing_only_once(self):
        real_open = open
        written = []

        def counting_open(path, mode="r", **options):
            if "w" in mode:
                written.append(path)
            return real_open(path, mode, **options)

        with mock.patch("builtins.open", counting_open):
            self.succeeds("average", "run", "--last=2", "--output=x.safetensors")
        self.assertLen(written, 1)
        np.testing.assert_equal(stored.read("x.safetensors"), stored.level(2))


if __name__ == "__main__":
    absltest.main()
