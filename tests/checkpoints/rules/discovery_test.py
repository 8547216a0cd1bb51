"""Which things in a folder are the run's checkpoints, and what their steps are."""

import json
import os
import pathlib
import shutil

import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.rules import _steps
from tests import bucket, commands, stored

P = pathlib.Path
SPELLINGS = (
    lambda n: f"{n}",
    lambda n: f"{n:07}",
    lambda n: f"{n:,}",
    lambda n: f"{n / 1000:g}",
    lambda n: f"{n / 1000:g}k",
    lambda n: f"{n / 1000:g}k" if n >= 1000 else f"{n}",
    lambda n: f"{n:.2e}",
    lambda n: f"{n:_}",
    lambda n: f"{n // 1000}-step{n % 1000}",
    lambda n: f"{n % 1000}-epoch{n // 1000}",
    lambda n: f"{n}-loss{1 + 100 / n:.3f}",
)


class StepsTest(commands.FolderTestCase):
    @parameterized.parameters(range(4))
    def test_names_give_the_true_order_or_are_refused(self, seed):
        rng, accepted = np.random.default_rng(seed), 0
        for _ in range(500):
            steps = (250 * np.cumsum(rng.integers(1, 9, rng.integers(2, 6)))).tolist()
            spell = rng.choice(SPELLINGS)
            start = rng.choice(
                ["", "step_", "ckpt-", "gpt2-", "llama3-8b_iter", "v1.5-step"]
            )
            end = rng.choice(["", "_fp16", "-seed3"])
            found = _steps.of([f"{start}{spell(n)}{end}" for n in steps])
            if found and len(set(found)) == len(found):  # Equal ones fail later.
                accepted += 1
                self.assertEqual(found, sorted(found), [start, *map(spell, steps)])
            if spell in SPELLINGS[:2]:
                self.assertEqual(found, steps)
        self.assertGreater(accepted, 100)

    @parameterized.parameters(
        ("checkpoint_1.25", "checkpoint_1.5"),
        ("step_9,000", "step_10,000"),
        ("step_500", "step_1k"),
        ("epoch0-step800", "epoch1-step200"),
        ("1e5", "1e6"),
        ("loss-0.5", "loss-0.25"),
    )
    def test_a_number_that_is_no_step(self, *names):
        for name in names:
            stored.hugging_face(P("run", name), stored.level(1))
        self.assert_fails("steps .* are unclear", "run", "--last=1")

    @parameterized.parameters(
        "final_run_{}", "best_{}", "m-{}.SAFETENSORS", "last-{}.safetensors",
        "w.npz-{:09}", "epoch1-step{}-loss0.5", "gpt2_{:08}",
    )  # fmt: skip
    def test_names_that_are_steps(self, name):
        write = (
            stored.npz
            if "npz" in name
            else stored.file
            if "s" in name.lower()[-1]
            else stored.orbax
        )
        for step in (100, 200):
            write(P.cwd() / "run" / name.format(step), stored.level(step))
        np.testing.assert_equal(
            oe.posthoc.load("run").reconstruct(last=2), stored.level(150)
        )

    def test_numbered_samples_beside_a_run_are_not_checkpoints(self):
        stored.trainer_run()
        stored.npz(P("run/samples_1.npz"), stored.level(9))
        stored.npz(P("run/eval_3/images.npz"), stored.level(9))
        np.testing.assert_equal(
            self.average(P("run").resolve().as_uri(), "--last=3"), stored.level(3)
        )

    def test_a_score_after_the_step_may_fall(self):
        self.assertEqual(_steps.of(["step100-acc91", "step200-acc89"]), [100, 200])

    @parameterized.parameters("npz", "msgpack")
    def test_an_export_beside_a_run_of_files_is_ignored(self, kind):
        stored.run(P("run"), kind, {n: stored.level(n) for n in (1, 2)})
        stored.file(P("run/final.safetensors"), stored.level(9))
        self.assertEqual(oe.posthoc.load("run").steps, [1, 2])

    def test_a_list_out_of_order(self):
        paths = stored.run(
            P("run"), "safetensors", {n: stored.level(n) for n in (500, 1000)}
        )
        run = oe.posthoc.load(sorted(paths))
        self.assertWarnsRegex(
            UserWarning, r"out of order.*\[1000, 500\]", run.fit, last=1
        )
        np.testing.assert_equal(run.reconstruct(), stored.level(750))


class UnfinishedTest(commands.FolderTestCase):
    def test_a_local_step_counts_if_orbax_recorded_its_commit(self):
        """Step 3 is as an Orbax before 0.12.3 saves it, and 4 is still under way."""
        trees = {n: stored.level(n) for n in (1, 2, 3, 4)}
        folder = stored.manager(P("run").resolve(), trees)
        for step in (3, 4):
            (folder / f"{step}/commit_success.txt").unlink()
        (folder / "4/_CHECKPOINT_METADATA").write_text('{"init_timestamp_nsecs": 1}')
        with self.assertWarnsRegex(
            UserWarning, r"unfinished: \S*run/4, as it has neither"
        ):
            self.assertEqual(oe.posthoc.load(folder).steps, [1, 2, 3])

    @parameterized.parameters("manifest.ocdbt", "state/manifest.ocdbt", "state/d/0")
    def test_a_save_that_has_just_begun_in_a_bucket(self, name):
        server, url = bucket.fresh()
        stored.manager(P("run").resolve(), {n: stored.level(n) for n in (1, 3)})
        run = server.upload(P("run"), f"{url}/run")
        server.put(f"{run[5:]}/4/{name}", b"")
        found = self.average(
            run, "--last=2", warning="unfinished: .*run/4, as it has no"
        )
        np.testing.assert_equal(found, stored.level(2))

    def test_a_levanter_step_without_its_metadata(self):
        *_, last = stored.run(
            P.cwd() / "run", "levanter", {n: stored.level(n) for n in (1, 2)}
        )
        (last / "metadata.json").unlink()
        found = self.average("run", "--last=1", warning="step-2, as it has no metadata")
        np.testing.assert_equal(found, stored.level(1))

    def test_a_first_step_that_is_being_written_in_place(self):
        step = stored.manager(P("run").resolve(), {1: stored.level(1)}) / "1"
        (step / "commit_success.txt").unlink()
        self.assertEqual(oe.posthoc.load("run").steps, [1])  # As in an early Orbax.
        (step / "_CHECKPOINT_METADATA").write_text(
            json.dumps({"init_timestamp_nsecs": 1})
        )
        self.assert_fails("no finished checkpoint", "run", "--last=1")
        self.assert_fails("has not been saved to the end", "run/1", "--last=1")

    def test_only_a_temporary_folder(self):
        stored.orbax(P.cwd() / "5", stored.level(1))
        os.renames("5", "run/5.orbax-checkpoint-tmp")
        self.assert_fails("no finished snapshot or checkpoint", "run", "--last=1")

    def test_half_deleted_and_half_written_steps_that_are_not_used(self):
        stored.manager(P("run").resolve(), {n: stored.level(n) for n in (1, 2, 3)})
        shutil.rmtree("run/1/default")
        os.mkdir("run/4")
        found = self.average("run", "--last=2", warning="run/4, as it is empty")
        np.testing.assert_equal(found, stored.level(2.5))
        P("run/4/notes.txt").touch()
        self.assertRegex(self.succeeds("info", "run"), "run/3: 8 weights")

    @parameterized.parameters(
        "tokenizer.json", "model.safetensors.index.json", "optimizer.pt"
    )
    def test_a_last_folder_that_lacks_a_file(self, name):
        stored.trainer_run()
        os.remove(f"run/checkpoint-3/{name}")
        flags = "run", "--last=1", "--drop_in"
        self.assert_fails(f"lacks {name}, which checkpoint-2 has.*--nostrict", *flags)
        self.succeeds("average", *flags, "--nostrict", "--output=a", warning="lacks")
        if name == "optimizer.pt":
            self.succeeds("average", *flags, "--nooptimizer", "--output=b")

    @parameterized.parameters(
        ("generation_config.json", b'{"a": {"b": 1}}', -1),
        ("trainer_state.json", b"{}", 0),
        ("optimizer.pt", b"PK\x03\x04 tensors PK\x05\x06", 9),
    )
    def test_a_file_that_the_last_save_cut_short(self, name, data, end):
        stored.trainer_run()
        P("run/checkpoint-2", name).write_bytes(data)
        P("run/checkpoint-3", name).write_bytes(data[:end])
        self.assert_fails(f"lacks the end of {name}", "run", "--last=1", "--drop_in")

    @parameterized.product(
        loss=["chunk", "data file", "item"], item=["optimizer", "default"]
    )
    def test_a_last_step_that_lacks_part_of_its_optimizer(self, loss, item):
        """The optimizer's own item is copied as files, and a shared one by chunks."""
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=loss == "data file")
        w = np.random.default_rng(0).random(9999, "f")
        for n in (1, 2):
            items = {"default": {"params": {"w": w}}, "optimizer": {"count": 0}}
            items[item]["opt_state"] = (
                optax.adam(0.1).init({"w": w})[0]._replace(mu={"w": w + 1})
            )
            for name, tree in items.items():
                ocp.Checkpointer(handler).save(P(f"run/{n}/{name}").resolve(), tree)
        message = "run/2 is damaged"
        if loss == "chunk":
            os.remove(f"run/2/{item}/opt_state.mu.w/0")
        elif loss == "data file":
            files = P(f"run/2/{item}").glob("*/d/*")
            os.remove(max(files, key=os.path.getsize))
        else:
            shutil.rmtree("run/2/optimizer")
            message = "run/2 lacks optimizer/"
        self.assert_fails(message, "run", "--last=2", "--drop_in")

    @parameterized.parameters(
        ("m-1.eqx", "an Equinox file"),
        ("1/model.weights.h5", "an HDF5 file"),
        ("step-1/__0_0.distcp", "a PyTorch distributed checkpoint"),
        ("model.gguf", "a GGUF file"),
        ("1/default/checkpoint", "an early Orbax"),
    )
    def test_other_formats_are_named(self, name, message):
        P("run", name).parent.mkdir(parents=True)
        P("run", name).write_text("weights")
        self.assert_fails(f"{message}, which is not supported", "run", "--last=1")

    def test_a_half_written_log_costs_only_its_metrics(self):
        stored.trainer_run()
        P("run/checkpoint-1/trainer_state.json").write_text('{"log_hi')
        self.succeeds("info", "run", warning="metrics of step 1 are left out")

    def test_an_npz_name_that_is_an_array_and_a_group(self):
        stored.npz(P("a.npz"), {"a.b": np.ones(2), "a": np.ones(2)})
        self.assert_fails("'a' both as an array and as a group", "a.npz", "--last=1")

    def test_a_trainers_work_folder(self):
        stored.orbax(P("work/checkpoints/1").resolve(), stored.level(1))
        self.assert_fails("Did you mean .*/work/checkpoints", "work", "--last=1")

    def test_an_npz_of_objects_is_not_unpickled(self):
        stored.npz(P("a.npz"), {"w": np.array([{}], object)})
        self.assert_fails("Nothing is unpickled", "a.npz", "--last=1")


if __name__ == "__main__":
    absltest.main()
