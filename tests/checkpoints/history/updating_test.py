"""A history gives true means of checkpoints that the trainer has deleted."""

import contextlib
import errno
import os
import pathlib
import shutil
import warnings
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.history import _manifest, _means
from optax_ema_ext._checkpoints.outputs import _writing
from optax_ema_ext._checkpoints.storage import _storage
from tests import bucket, commands, common, stored
from tests.checkpoints.history.runs import (
    assert_true_means,
    grow,
    means,
    save,
    update,
    weights,
    windows,
)

P = pathlib.Path


class HistoryTest(commands.FolderTestCase):
    def test_a_thousand_steps_in_bfloat16(self):
        sizes = []
        for start in range(0, 1000, 100):
            for step in range(start + 1, start + 101):
                save(step, keep=101)
            self.assertLen(update(), 100)
            files = commands.files(P("history"))
            self.assertLess(len(files.pop(P("history/history.json"))), 50_000)
            sizes.append(sum(map(len, files.values())))
        shutil.rmtree("run")
        run = assert_true_means(weights)
        self.assertEqual((run.steps, len(means())), (list(range(1, 1001)), 8))
        self.assertLess(max(np.diff(np.log(windows(run)))), np.log(4))
        self.assertLess(sizes[-1], 1.1 * sizes[0])

    @parameterized.product(kind=list(stored.FORMATS), where=["local", *bucket.SCHEMES])
    def test_every_format(self, kind, where):
        def arrays(n, w):
            state = {"opt_state.0.mu.w": np.float32([n]), "step": np.array(n)}
            return {"params.w": np.full(1, w, jnp.bfloat16), **state}

        run, history = "run", "history"
        paths = stored.run(
            P.cwd() / "run", kind, {n: arrays(n, n) for n in (2, 4, 6, 12)}
        )
        if where != "local":
            server, url = bucket.fresh(where)
            run, history = server.upload(P("run"), f"{url}/run"), f"{url}/history"
        self.assertEqual(oe.posthoc.update_history(run, history, keep=2), [2, 4, 6, 12])
        for path in paths[:-1]:
            _storage.remove(_storage.locate(f"{run}/{path.name}"))
        flags = run, f"--history={history}", "--last=4"
        self.succeeds("average", *flags, "--drop_in", "--output=full")
        common.assert_same_bits(stored.read(P("full", paths[-1].name)), arrays(12, 6))
        _storage.remove(_storage.locate(run))
        expected = {k: x for k, x in arrays(12, 6).items() if "opt" not in k}
        common.assert_same_bits(self.average(*flags), expected)
        self.assert_fails("step 12 is left only in the history", *flags, "--drop_in")

    @parameterized.parameters(list(stored.FORMATS))
    def test_a_step_that_is_being_deleted_is_no_rollback(self, kind):
        steps = {n: {"params.w": weights(n), "params.b": weights(n)} for n in (1, 2, 3)}
        paths = stored.run(P.cwd() / "run", kind, steps)
        update()
        for path, order in zip(paths[:2], (1, -1), strict=True):
            for file in sorted(x for x in path.rglob("*") if x.is_file())[::order]:
                file.unlink()
                self.assertEqual(update(), [])
                run = oe.posthoc.load("run", history="history")
                self.assertEqual(run.steps, [1, 2, 3])

    def test_other_windows_and_targets_are_refused_with_the_list(self):
        grow(*range(1, 21), keep=3)
        run = assert_true_means(weights)
        self.assertContainsSubset({1, 2, 3, 20}, windows(run))
        for flag in ("--last=19", "--sigma_rel=0.2"):
            message = f"cannot give {flag[2:]}.*one of .{str(windows(run))[1:-1]}"
            self.assert_fails(message, "run", "--history=history", flag)

    def test_a_history_is_refused_in_the_place_of_its_run(self):
        grow(1, 2)
        self.assert_fails("is a history. Name the run", "history", "--last=2")

    def test_a_search_tries_only_the_windows_that_the_history_has(self):
        grow(*range(1, 21), keep=3)
        run = oe.posthoc.load("run", history="history")
        found = run.search(lambda x: abs(x["w"].astype(float) - np.arange(1, 25)).sum())
        self.assertContainsSubset(found.scores, [f"last={k}" for k in windows(run)])
        self.assertEqual(found.name, "last=20")

    def test_a_reader_uses_a_step_that_the_follower_has_not_taken_in(self):
        grow(*range(1, 21), keep=3)
        save(21)
        self.assertEqual(assert_true_means(weights).steps[-1], 21)

    def test_the_history_keeps_its_root_and_globs(self):
        def tree(n):
            params = {"w": np.float32([n]), "head": np.float32([n])}
            return {
                "params": params,
                "opt": optax.adam(1).init(params),
                "other": np.ones(2),
            }

        stored.manager(P("run").resolve(), {n: tree(n) for n in (1, 3)})
        update(root="params", exclude="**/head")
        shutil.rmtree("run/1")
        found = oe.posthoc.load("run", history="history").reconstruct(last=2)
        np.testing.assert_equal(found, {"w": 2, "head": 3})
        self.assertRaisesRegex(
            ValueError, "was made with root='params'", update, root="other"
        )

    @parameterized.parameters(True, False)
    def test_a_trainer_that_goes_back(self, deletes_later_steps):
        for step in range(1, 11):
            save(step, keep=4)
            update()
        if deletes_later_steps:
            os.remove("run/9.safetensors")
            os.remove("run/10.safetensors")
            self.assertEqual(assert_true_means(weights).steps[-1], 10)

        def branch(step):
            return np.full(24, 7) if step >= 9 else weights(step)

        save(9, 7, keep=4)
        self.assertEqual(assert_true_means(branch).steps[-1], 9)
        with self.assertWarnsRegex(
            UserWarning, "9 now has other weights.*sets aside .* to 10"
        ):
            self.assertEqual(update()[-1], 9)
        self.assertEqual(update(), [])
        save(10, 7, keep=4)
        self.assertEqual(update(), [10])
        self.assertEqual(assert_true_means(branch).steps, list(range(1, 11)))

    @parameterized.parameters(
        ("other", "history", "is of another run: .*/run"),
        ("run", "run/history", "overlaps the run"),
        ("run", "other", "other things than a history"),
    )
    def test_a_folder_that_is_refused_changes_nothing(self, run, history, message):
        grow(1, 2)
        stored.run(P("other"), "safetensors", {n: {"w": weights(n, 1)} for n in (2, 3)})
        before = commands.files(P())
        with self.assertRaisesRegex(ValueError, message):
            oe.posthoc.update_history(run, history)
        self.assertEqual(commands.files(P()), before)

    def test_a_run_that_was_moved_is_still_the_same(self):
        grow(1, 2)
        os.rename("run", "moved")
        self.assertEqual(assert_true_means(weights, run="moved").steps, [1, 2])

    @parameterized.parameters(False, True)
    def test_a_search_outlives_the_means_and_the_checkpoint_it_began_with(
        self, drop_in
    ):
        grow(*range(1, 13), keep=4)
        run, later = oe.posthoc.load("run", history="history"), iter(range(13, 99, 4))

        def evaluate(path):
            grow(*range(step := next(later), step + 4), keep=4)
            w = stored.read(P(path, "12.safetensors") if drop_in else path)["w"]
            means = [[weights(12 - n) for n in range(k)] for k in range(1, 13)]
            errors = [abs(np.mean(x, 0, float) - w).max() for x in means]
            self.assertLess(min(errors), 1e-5)
            return -1.0 - np.argmin(errors)

        with warnings.catch_warnings(action="ignore"):  # Some windows need live steps.
            found = run.search_files(evaluate, "out", drop_in=drop_in, dtype="float32")
        self.assertEqual((found.name, found.score), ("last=12", -12))
        update()
        self.assertLen(means(), 4)

    @parameterized.parameters(range(12))
    def test_a_disk_that_fills_at_any_write_loses_nothing(self, count):
        grow(*range(1, 6), keep=3)
        save(6)
        left = iter(range(count, -99, -1))

        def failing(real):
            def call(*arguments, **options):
                if next(left) <= 0:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return real(*arguments, **options)

            return call

        with (
            mock.patch.object(_storage, "write", failing(_storage.write)),
            mock.patch.object(_storage, "swap", failing(_storage.swap)),
            mock.patch.object(_writing, "write", failing(_writing.write)),
            contextlib.suppress(OSError),
        ):
            update(keep=3)
        P("history/follower.lease").unlink(missing_ok=True)  # Its process has ended.
        update(keep=3)
        self.assertEqual(assert_true_means(weights).steps, list(range(1, 7)))
        self.assertLen(means(), 3)

    def test_recent_means_are_short(self):
        history = _manifest.Manifest("run", None)
        for step in range(64):
            means = {**history.means, str(step): [step]}
            if len(means) > 8:
                older, newer = _means.to_merge(history.replace(means=means))
                means[older] = means[older] + means.pop(newer)
            history = history.replace(means=means)
        found = np.array(history.windows)
        self.assertEqual((found[0], found[-1]), (1, 64))
        self.assertLessEqual(max(found[1:] / found[:-1]), 2.5)


class CannotEnterTest(commands.FolderTestCase):
    """A step that cannot enter the history is named. Steps 1 and 2 have entered."""

    def setUp(self):
        super().setUp()
        grow(1, 2)

    def assert_steps(self, steps):
        self.assertEqual(assert_true_means(weights).steps, steps)

    def test_a_step_with_nan_is_left_out(self):
        save(3, np.nan)
        with self.assertWarnsRegex(UserWarning, "Step 3 is left out.*NaN"):
            self.assertEqual(update(), [])
        grow(4)
        self.assert_steps([1, 2, 4])

    def test_a_half_written_newest_step_waits(self):
        P("run/3.safetensors").write_bytes(b"half")
        with self.assertWarnsRegex(UserWarning, "Step 3 waits"):
            self.assertEqual(update(), [])
        grow(3)
        self.assert_steps([1, 2, 3])

    def test_a_half_written_step_before_a_whole_one_is_left_out(self):
        P("run/3.safetensors").write_bytes(b"half")
        with self.assertWarnsRegex(UserWarning, "Step 3 is left out.*damaged"):
            grow(4)
        self.assert_steps([1, 2, 4])

    def test_steps_that_were_deleted_between_two_looks_make_a_break(self):
        for step in range(3, 10):
            save(step)
        with self.assertWarnsRegex(UserWarning, "break after step 2.*keep up"):
            self.assertEqual(update(), [7, 8, 9])
        self.assert_steps([1, 2, 7, 8, 9])

    def test_a_step_that_is_deleted_while_it_is_read_is_left_out(self):
        save(3)
        save(4)
        commands.after_summing(lambda: os.remove("run/4.safetensors"))
        with self.assertWarnsRegex(
            UserWarning, "Step 4 is left out: the trainer deleted"
        ):
            self.assertEqual(update(), [3])
        self.assert_steps([1, 2, 3])

    def test_a_step_of_another_model_is_refused(self):
        stored.file(P("run/3.safetensors"), {"w": np.ones(2)})
        self.assertRaisesRegex(ValueError, "checkpoints differ", update)


if __name__ == "__main__":
    absltest.main()
