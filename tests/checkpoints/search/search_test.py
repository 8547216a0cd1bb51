"""Metrics, selections and the search. The weights at step n are n, so the mean of the
last k of 64 is `64 - (k - 1) / 2`."""

import functools
import pathlib
import tempfile

import jax
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.search import _scores, _strategies, _trials
from tests import commands, common, stored
from tests.checkpoints.runs import walk

P = pathlib.Path


@functools.cache
def folder(count=64, broken=None):
    made = tempfile.TemporaryDirectory()
    trees = {n: stored.level(np.nan if n == broken else n) for n in range(1, count + 1)}
    stored.run(P(made.name), "safetensors", trees)
    return made


def window(tree, count=64):
    return 2 * (count - float(tree["b"][0])) + 1


class SearchTest(common.TestCase):
    @parameterized.product(count=[2, 5, 33, 64], jobs=[1, 4], budget=[6, 12])
    def test_it_finds_any_one_minimum_or_uses_its_whole_budget(
        self, count, jobs, budget
    ):
        rng, points = (
            np.random.default_rng(count),
            oe.posthoc.load(folder(count).name)._points,
        )
        misses = []
        for best in range(1, count + 1):
            rises = np.cumsum(rng.exponential(size=(2, count + 1)) ** 3, 1)

            def scorer(recipes, trials, best=best, rises=rises):
                for x in recipes:
                    k = len(x.terms)
                    trials.note(
                        x,
                        _scores.Score(
                            rises[int(k < best), abs(k - best)] * (k != best), "", {}
                        ),
                    )

            trials = _trials.Trials(points, scorer, "min", budget, jobs)
            _strategies.window(trials)
            tried = {int(x.removeprefix("last=")) for x in trials.ranked()}
            self.assertLessEqual(len(tried), budget)
            if trials.left:
                self.assertContainsSubset(
                    {max(best - 1, 1), best, min(best + 1, count)}, tried
                )
            misses.append(min(abs(np.log(k / best)) for k in tried))
        self.assertLess(max(misses), 0.2 if budget == 12 else 0.7)

    @parameterized.product(best=[1, 7, 12], mode=["min", "max"])
    def test_the_result_is_the_average_that_was_scored(self, best, mode):
        run, sign = oe.posthoc.load(folder().name), 1 if mode == "min" else -1
        found = run.search(lambda x: sign * abs(window(x) - best), mode=mode)
        self.assertEqual((found.name, found.score), (f"last={best}", 0))
        self.assertEqual(window(next(run.reconstruct_all([found.fit]))), best)

    def test_equal_scores_give_the_last_checkpoint_and_a_warning(self):
        with self.assertWarnsRegex(UserWarning, "All 3 scores are equal.*ignored"):
            found = oe.posthoc.load(folder().name).search(lambda _: {"x": 1}, score="x")
        self.assertRegex(str(found), r"average +x\nlast=1 +1  best\nlast=2 +1\nlast=4")

    @parameterized.parameters(
        (1, [1]), (2, [1, 2]), (3, [1, 2, 4]), (4, [1, 4, 16, 64])
    )
    def test_a_very_small_budget_tries_short_windows(self, budget, windows):
        run = oe.posthoc.load(folder().name)
        found = run.search(lambda x: -window(x), budget=budget)
        self.assertEqual(list(found.scores), [f"last={k}" for k in windows])

    @parameterized.parameters("search", "search_files")
    def test_a_window_whose_input_was_deleted_is_skipped(self, method):
        paths = stored.run(
            self.folder(), "safetensors", {n: stored.level(n) for n in range(1, 9)}
        )
        run = oe.posthoc.load(paths[0].parent)

        def evaluate(average):
            paths[2].unlink(missing_ok=True)
            return -window(average if method == "search" else stored.read(average), 8)

        with self.assertWarnsRegex(UserWarning, "skipped last=8, .*step-3.* removed"):
            self.assertEqual(getattr(run, method)(evaluate).name, "last=5")

    def test_a_stored_average_is_one_more_candidate(self):
        tx, state, params, trees = (
            common.with_sgd(common.half()),
            None,
            stored.level(0),
            {},
        )
        for n in (1, 2, 3):
            state, params = common.climb(tx, params, 1, state)
            trees[n] = {"params": params, "opt_state": state}
        run = oe.posthoc.load(stored.manager(self.folder(), trees), root="params")
        found = run.search(lambda x: abs(x["b"][0] - 2.125))
        self.assertEqual((found.name, found.score), ("ema=ema", 0))

    def fine_tunes(self, *values):
        top = self.folder()
        return [
            stored.file(top / x / "model.safetensors", stored.level(w))
            for x, w in zip("abcd", values, strict=False)
        ]

    def test_a_greedy_soup_keeps_what_helps(self):
        run = oe.posthoc.load(self.fine_tunes(-2, 1, 3, 9))
        found = run.search(lambda x: abs(x["b"][0]), strategy="soup")
        expected = {
            "weights=1,0,0,0": 2,
            "weights=0,1,0,0": 1,
            "weights=0,0,1,0": 3,
            "weights=0,0,0,1": 9,
            "weights=1,1,0,0": 0.5,
            "weights=1,1,1,0": 2 / 3,
            "weights=1,1,0,1": 8 / 3,
        }
        self.assertEqual(list(found.scores), list(expected))
        np.testing.assert_allclose([*found.scores.values()], [*expected.values()], 1e-6)
        self.assertEqual(found.name, "weights=1,1,0,0")

    def test_a_soup_is_advised_for_inputs_without_steps(self):
        run = oe.posthoc.load(self.fine_tunes(-2, 1, 3, 9))
        with self.assertWarnsRegex(UserWarning, "hold no steps.*--strategy=soup"):
            run.search(window)

    def test_a_soup_needs_a_budget_for_each_input(self):
        run = oe.posthoc.load(self.fine_tunes(-2, 1, 3, 9))
        with self.assertRaisesRegex(ValueError, "each of its 4 inputs"):
            run.search(window, strategy="soup", budget=3)

    @parameterized.parameters(
        (0, "1,0"), (7, "0.65,0.35"), (19, "0.05,0.95"), (30, "0,1")
    )
    def test_an_interpolation_finds_the_best_mix(self, best, name):
        run = oe.posthoc.load(self.fine_tunes(0, 20))
        found = run.search(lambda x: abs(x["b"][0] - best), strategy="interpolate")
        self.assertEqual(found.name, f"weights={name}")
        self.assertContainsSubset({"weights=1,0", "weights=0,1"}, found.scores)

    def test_windows_that_hold_nan_are_skipped(self):
        with self.assertWarnsRegex(UserWarning, "skipped last=16.*step-53.* has NaN"):
            found = oe.posthoc.load(folder(64, 53).name).search(lambda x: -window(x))
        self.assertEqual(found.name, "last=11")
        with self.assertRaisesRegex(ValueError, "step-5.* has NaN"):
            oe.posthoc.load(folder(5, 5).name).search(window)

    def test_own_candidates_come_after_the_last_checkpoint(self):
        run = oe.posthoc.load(folder().name)
        fits = {"wide": run.fit(last=9), "early": run.fit(last=2, step=4)}
        found = run.search(window, fits=fits, mode="max", at_once=2)
        self.assertEqual(found.scores, {"last=1": 1, "wide": 9, "early": 122})
        self.assertIs(found.fit, fits["early"])
        found = run.search(window, fits=fits | {"live": run.fit(last=1)})
        self.assertEqual(
            (found.name, list(found.scores)), ("live", ["live", "wide", "early"])
        )
        self.assertRaisesRegex(
            ValueError, "need 3 evaluations", run.search, window, fits=fits, budget=2
        )

    def test_with_a_tracker_it_searches_widths_into_a_sharded_like(self):
        run, exact = (
            walk.recorded()[0],
            walk.online(oe.power_ema(0.12)),
        )
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))

        def evaluate(tree):
            self.assertEqual(tree["v"].sharding, rows)
            return np.linalg.norm(tree["v"] - exact)

        like = {"v": jax.ShapeDtypeStruct((400,), "f", sharding=rows)}
        found = run.search(evaluate, like=like, rename={"w": "v"})
        self.assertEqual(found.name, "sigma_rel=0.12")
        self.assertLessEqual(len(found.scores), 12)

    def test_scores_that_mislead(self):
        run, widths = walk.recorded()[0], [0.05, 0.1, 0.2]
        for call in (run.search, lambda evaluate: run.sweep(evaluate, widths)):
            scores = iter([1.0])
            self.assertRaisesRegex(
                RuntimeError, "StopIteration", call, lambda _, x=scores: next(x)
            )
            self.assertRaisesRegex(ValueError, "NaN for every", call, lambda _: np.nan)
            self.assertRaisesRegex(TypeError, "one number", call, lambda _: None)
        scores = iter([np.nan, np.inf, np.inf])
        self.assertEqual(run.sweep(lambda _: next(scores), widths).best, 0.1)


class SelectionTest(commands.FolderTestCase):
    @parameterized.parameters(
        ("10:20", 15),
        ("10:20:5", 15),
        ("10:20:6", 17),
        (":2", 1.5),
        ("63:", 63.5),
        ("1,4,7", 4),
    )
    def test_select(self, text, mean):
        self.assertEqual(self.average(folder().name, f"--select={text}")["b"][0], mean)

    def test_a_selection_keeps_its_real_steps(self):
        flags = "--select=1,4,7", "--anneal=linear", "--anneal_from=1"
        factors = 1 - np.arange(6) / 6
        self.assertAlmostEqual(
            self.average(folder().name, *flags)["b"][0], 1 + factors.sum(), 5
        )

    @parameterized.parameters(
        ("70:80", "matches no checkpoint.*from 1 to 64"),
        ("1,65", "Step 65 has no checkpoint"),
        ("1-5", "--select takes steps"),
    )
    def test_a_bad_selection_is_refused(self, text, message):
        self.assert_fails(message, folder().name, f"--select={text}")

    def test_a_fit_needs_a_target(self):
        self.assertRaisesRegex(
            ValueError, "exactly one of", oe.posthoc.load(folder().name).fit
        )


class InfoTest(commands.FolderTestCase):
    def test_info_stays_short_for_a_long_run_of_a_deep_model(self):
        arrays = {
            f"model.layers.{n}.{x}": np.ones(1, "f") for n in range(500) for x in "ab"
        }
        stored.run(
            P("run"),
            "safetensors",
            {n: arrays if n == 999 else stored.level(n) for n in range(1000)},
        )
        out = self.succeeds("info", "run")
        self.assertLess(out.count("\n"), 35)
        self.assertRegex(
            out, r"(?s)978 more.* 999  step-999.*500  model/layers/\*/a +weight"
        )


if __name__ == "__main__":
    absltest.main()
