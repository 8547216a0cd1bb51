"""The follower ends with the best model of the whole run, and harms nothing else."""

import json
import math
import os
import pathlib
import shutil
import threading
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.search import _lines
from tests import bucket, commands, common, stored
from tests.checkpoints.following import runs
from tests.checkpoints.following.runs import follow, info, rows, save, train, weight

P = pathlib.Path


class KeepingTest(commands.FolderTestCase):
    @parameterized.parameters("best", "a b/best.safetensors", "best.msgpack", None)
    def test_a_run_that_overfits(self, output):
        train(*range(1, 13), output=output)
        path = P(output or "history/best").resolve()
        best = min(rows(), key=lambda x: x["score"])
        self.assertEqual((weight(path), best["step"], best["score"]), (5, 5, 0.25))
        self.assertIn(
            f"at {path}. It is last=1 at step 5, with the val loss 0.25.", info()
        )
        names = {x.name for x in path.parent.glob("best*")} - {"best.json"}
        self.assertEqual(names, {path.name})

    def test_the_highest_score(self):
        train(1, 2, 3, output="best", mode="max")
        self.assertEqual(weight("best"), 1)

    def test_nan_is_never_kept(self):
        save(1)
        with self.assertRaisesRegex(ValueError, "NaN for every average"):
            follow(output="best", evaluate=lambda _: math.nan)
        self.assertCountEqual(os.listdir(), ["run", "history"])

    def test_it_is_in_the_form_that_was_scored(self):
        def evaluate(path):
            P(path, "samples.txt").touch()
            return runs.evaluate(path)

        train(1, 2, output="best", dtype="bfloat16", evaluate=evaluate)
        self.assertEqual(os.listdir("best"), ["model.safetensors"])
        self.assertEqual(stored.read("best")["w"].dtype, jnp.bfloat16)

    @parameterized.product(scheme=bucket.SCHEMES, suffix=["", ".npz"])
    def test_in_a_bucket_each_best_has_a_name_of_its_own(self, scheme, suffix):
        server, url = bucket.fresh(scheme)
        train(4, 5, 9, output=f"{url}/out/best{suffix}", budget=2)
        (name,) = {x.partition("/")[0] for x in server.under(f"{url}/out")}
        self.assertRegex(name, rf"\Abest-5-\w{{8}}{suffix}\Z")
        self.assertIn(f"is at {url}/out/{name}.", info())
        self.assertEqual(weight(f"{url}/out/{name}"), 5)

    def test_the_best_of_an_abandoned_branch_stays_until_it_is_beaten(self):
        train(3, 4, 5, output="best")
        os.remove("run/5.safetensors")
        save(5, 20)
        with self.assertWarnsRegex(UserWarning, "sets aside step 5"):
            follow(output="best")
        self.assertEqual(weight("best"), 5)
        self.assertIn("a branch that the trainer has abandoned", info())
        save(6, runs.IDEAL)
        follow(output="best")
        self.assertEqual(weight("best"), runs.IDEAL)
        self.assertNotIn("abandoned", info())

    def test_a_search_says_where_a_better_model_is(self):
        train(5, 12, 19, output="best")
        run = oe.posthoc.load("run", history="history")
        message = rf"better val loss at step 5: 0.25 .* is at {P('best').resolve()}"
        with self.assertWarnsRegex(UserWarning, message):
            run.search_files(
                runs.evaluate, score="val loss", record="history/scores.jsonl"
            )

    @parameterized.parameters("best", "best.safetensors")
    def test_an_output_that_it_did_not_write_is_refused(self, output):
        save(1)
        self.succeeds("average", "run", "--last=1", f"--output={output}")
        with self.assertRaisesRegex(FileExistsError, "Move it away"):
            follow(output=output)
        self.assertEqual((weight(output), rows()), (1, []))

    def test_a_file_that_the_user_adds_is_never_deleted(self):
        train(1, output="best")
        P("best/README.md").write_text("Mine")
        for step in 2, 3:
            with self.assertWarnsRegex(UserWarning, "is not replaced"):
                train(step, output="best", budget=1)
        (beside,) = P().glob("best-*")
        self.assertEqual((weight("best"), weight(beside)), (1, 3))
        self.assertIn(f"{beside}. It is last=1 at step 3", info())
        os.remove("best/README.md")
        follow(output="best", budget=1)
        self.assertEqual((weight("best"), beside.exists()), (3, False))

    def test_a_model_that_the_user_puts_there_meanwhile_is_never_deleted(self):
        def on_score(step, *_):
            if step == 1:
                shutil.rmtree("best")
                stored.hugging_face(P("best"), {"w": np.float32([77])})
                save(2)

        save(1)
        with common.caught_warnings():
            follow(output="best", once=False, until=2, poll=0.01, on_score=on_score)
        self.assertEqual((weight("best"), weight(*P().glob("best-2-*"))), (77, 2))

    def test_a_best_that_is_moved_away_is_written_again_from_the_record(self):
        train(4, 5, output="best")
        os.rename("best", "release")
        self.assertIn("has since been changed or removed", info())
        with self.assertWarnsRegex(UserWarning, "was changed or removed"):
            follow(output="best", evaluate=self.fail)
        self.assertEqual((weight("best"), weight("release")), (5, 5))

    def test_a_new_output_gets_the_best_so_far(self):
        train(5, 12, 19, 26)
        follow(output="first")
        follow(output="second")
        self.assertEqual((weight("first"), weight("second")), (5, 5))
        self.assertFalse(P("history/best").exists())

    @parameterized.parameters({"record": "other.jsonl"}, {"mode": "max"})
    def test_scores_of_another_search_are_not_compared(self, **change):
        train(5, output="best")
        save(12)
        with self.assertRaisesRegex(ValueError, "cannot be compared"):
            follow(output="best", **change)
        with common.caught_warnings():
            follow(output="other", budget=1, **change)
        self.assertEqual((weight("best"), weight("other")), (5, 12))

    def test_a_copy_of_the_experiment_leaves_the_original_alone(self):
        os.mkdir("a")
        os.chdir("a")
        train(3, 4, output="best")
        shutil.copytree(".", "../b")
        os.chdir("../b")
        train(5, output="best")
        self.assertEqual((weight("best"), weight("../a/best")), (5, 4))

    def test_the_output_may_be_left_out_for_a_while_or_become_a_link(self):
        train(4, output="best")
        follow()
        follow(output="best")
        self.assertFalse(P("history/best").exists())
        os.rename("best", "far")
        os.symlink("far", "best")
        train(5, output="best")
        self.assertEqual((weight("far"), os.readlink("best")), (5, "far"))

    def test_a_broken_link_in_the_output_is_the_users(self):
        train(4, output="best")
        os.symlink("/nowhere", "best/data")
        with self.assertWarnsRegex(UserWarning, "is not replaced"):
            train(5, output="best")
        self.assertTrue(P("best/data").is_symlink())

    def test_a_score_that_could_not_be_recorded_does_not_hide_another(self):
        real = _lines.Lines.add
        other_has_started = threading.Event()
        has_failed = threading.Event()

        def add(lines, line):
            if json.loads(line)["name"] == "last=1":
                has_failed.set()
                raise OSError("The disk is full.")
            real(lines, line)

        def evaluate(path):
            if weight(path) == 5:
                other_has_started.wait(60)  # After the failure, none would start.
            else:
                other_has_started.set()
                has_failed.wait(60)
            return runs.evaluate(path)

        save(4)
        save(5)
        with mock.patch.object(_lines.Lines, "add", add), self.assertRaises(OSError):
            follow(output="best", evaluate=evaluate, jobs=2)
        self.assertEqual((weight("best"), [x["w"] for x in rows()]), (4.5, [4.5]))

    def test_the_whole_experiment_may_be_moved(self):
        os.mkdir("a")
        os.chdir("a")
        train(3, 4, output="best")
        os.chdir("..")
        os.rename("a", "b")
        os.chdir("b")
        train(5, output="best")
        self.assertEqual(weight("best"), 5)
        self.assertCountEqual(os.listdir(), ["run", "history", "best"])
        self.assertEqual(os.listdir(".."), ["b"])

    @parameterized.parameters(False, True)
    def test_stored_averages_outlast_the_trainers_checkpoint(self, drop_in):
        def evaluate(path):
            shutil.rmtree("run/3", ignore_errors=True)
            return abs(float(oe.load_weights(path, root="params")["w"][0]) - 2)

        tx = common.with_sgd(oe.ema_params(0.5, name="fast"), oe.swa(name="mean"))
        with ocp.CheckpointManager(P("run").resolve()) as manager:
            opt_state, params = common.climb(tx, {"w": jnp.zeros(2)}, 3)
            state = {"params": params, "opt_state": opt_state}
            manager.save(3, args=ocp.args.StandardSave(state))
        follow(output="best", evaluate=evaluate, drop_in=drop_in)
        scores = {x["name"]: x["score"] for x in rows()}
        expected = {"last=1": 1, "ema=fast": 17 / 7 - 2, "ema=mean": 0}
        self.assertSequenceAlmostEqual(
            [scores[k] for k in expected], [*expected.values()], 6
        )
        self.assertEqual(oe.load_weights("best", root="params")["w"][0], 2)
        with self.assertRaisesRegex(ValueError, "trainer has deleted step 3"):
            oe.posthoc.load("run", history="history").fit(ema="mean", step=3)

    def follow_an_orbax_run(self, **options):
        """Follows steps 1 and 3, whose mean is best, and returns the last state."""
        for step in (1, 3):
            params = {"w": jnp.full(2, step, jnp.float32)}
            opt_state = optax.adam(1.0).init(params)
            state = {"params": params, "opt_state": opt_state, "step": step}
            with ocp.CheckpointManager(P("run").resolve()) as manager:
                manager.save(step, args=ocp.args.StandardSave(state))
        root = None if "root" in options else "params"

        def evaluate(path):
            return abs(oe.load_weights(path, root=root)["w"][0] - 2)

        follow(output="best", evaluate=evaluate, **options)
        return state

    def test_orbax_restores_the_best_of_a_subtree_into_that_subtree(self):
        params = self.follow_an_orbax_run(root="params")["params"]
        restored = ocp.StandardCheckpointer().restore(P("best").resolve(), params)
        np.testing.assert_array_equal(restored["w"], [2, 2])

    def test_a_manager_restores_the_best_drop_in(self):
        state = self.follow_an_orbax_run(drop_in=True)
        with ocp.CheckpointManager(P("best").resolve()) as manager:
            restored = manager.restore(None, args=ocp.args.StandardRestore(state))
        np.testing.assert_array_equal(restored["params"]["w"], [2, 2])
        self.assertEqual(restored["step"], 3)

    def test_the_stored_sample_of_format_1(self):
        """It followed steps 4, 5 and 12. Its run's path is written as RUN."""
        shutil.unpack_archive(common.DATA / "best_v1.zip")
        for path in P("history/history.json"), P("history/scores.jsonl"):
            path.write_text(path.read_text().replace("RUN", str(P("run").resolve())))
        self.assertIn("history/best. It is last=1 at step 5, with the val loss", info())
        train(19)
        self.assertEqual(weight("history/best"), 5)
        save(26, runs.IDEAL)
        follow()
        self.assertEqual(weight("history/best"), runs.IDEAL)


if __name__ == "__main__":
    absltest.main()
