"""Coefficients, against closed forms and a dense least-squares solution."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.runs import _solver
from tests import common, stored


class SolverTest(common.TestCase):
    def run_at(self, *steps):
        path = stored.file(self.folder() / "model.safetensors", stored.level(1))
        return oe.posthoc.load(dict.fromkeys(steps, path))

    @parameterized.parameters(range(6))
    def test_the_sweep_equals_dense_least_squares(self, seed):
        rng = np.random.default_rng(seed)
        times = np.cumsum(rng.integers(8, 30, rng.integers(1, 7))).tolist()
        every, exponents = int(rng.choice([1, 3])), np.array([18.0, 7.9])
        variances, roundings = rng.uniform(0.1, 3, (2, len(times))) * [[1], [1e-3]]
        steps, target = np.arange(times[-1]), lambda s: (s / times[-1]) ** 3
        columns = [
            np.where(steps < t, (steps // every / (t // every)) ** x, 1)
            if x
            else steps >= t
            for t, x in itertools.product(times, [*exponents, None])
        ]
        scale = np.sqrt(variances[np.searchsorted(times, steps, side="right")])
        a = np.vstack(
            [np.array(columns).T * scale[:, None], np.diag(roundings.repeat(3) ** 0.5)]
        )
        b = np.append(target(steps) * scale, np.zeros(len(columns)))
        free = np.linalg.lstsq(a[:, :-1] - a[:, -1:], b - a[:, -1])[0]
        expected = np.append(free, 1 - free.sum())
        fit = _solver.solve(
            times,
            target,
            exponents=exponents,
            every=every,
            variances=variances,
            roundings=roundings,
        )
        np.testing.assert_allclose(fit.coefficients.ravel(), expected, atol=1e-9)
        error = np.linalg.norm(a @ expected - b) / np.linalg.norm(b)
        self.assertAlmostEqual(fit.error, error)

    def test_the_error_is_right_when_the_steps_shrink(self):
        """Under a constant step size, the estimate would be several times off."""
        sizes = np.where(np.arange(401) <= 300, 0.1, 0.001)[:, None]
        walk = np.random.default_rng(0).normal(0, sizes, (401, 1000)).cumsum(0)
        walk, folder, tx = np.float32(walk), self.folder(), oe.posthoc.track()
        state, update = tx.init(walk[0]), jax.jit(tx.update)
        with oe.posthoc.SnapshotWriter(folder) as writer:
            for n in range(1, 401):
                state = update(None, state, walk[n])[1]
                if n % 50 == 0:
                    writer.save(state, walk[n])
        run, exact = oe.posthoc.load(folder), walk[1:].mean(0, np.float64)
        missed = np.linalg.norm(run.reconstruct(weights=np.ones(400)) - exact)
        error = missed / np.linalg.norm(walk[-1] - exact)
        self.assertBetween(run.fit(weights=np.ones(400)).error / error, 0.9, 1.1)

    def test_anneal_interpolates_by_real_step(self):
        schedule = optax.linear_schedule(1, 0, 300, transition_begin=100)
        fit = self.run_at(100, 200, 400).fit(anneal=schedule)
        np.testing.assert_allclose(fit.coefficients.T, [[0.165, 0.5, 0.335]], 1e-6)

    def test_anneal_scales_each_update_when_every_step_is_saved(self):
        walk = np.random.default_rng(0).normal(size=(7, 3)).cumsum(0)
        files = {
            n: stored.file(self.folder() / "x.safetensors", {"w": x})
            for n, x in enumerate(walk)
        }
        found = oe.posthoc.load(files).reconstruct(anneal=lambda n: 1 - n / 8)["w"]
        expected = walk[0] + (1 - np.arange(6) / 8) @ np.diff(walk, axis=0)
        np.testing.assert_allclose(found, expected, rtol=1e-12)

    def test_last_ends_at_step(self):
        fit = self.run_at(1, 5, 6, 20).fit(last=2, step=6)
        self.assertEqual((fit.coefficients.T.tolist(), fit.error), ([[0, 0.5, 0.5]], 0))

    def test_warns_only_of_a_window_before_the_first_checkpoint(self):
        self.assertGreater(self.run_at(500, 1000).fit(0.05).error, 0.5)
        with self.assertWarnsRegex(UserWarning, "43% of this window lies before"):
            self.run_at(900, 1000).fit(0.1)

    def test_a_trillion_steps(self):
        run = self.run_at(5 * 10**11, 10**12)
        power = oe.schedules.sigma_rel_to_gamma(0.1) + 2
        expected = 2 * (1 - 0.5**power) / power
        self.assertAlmostEqual(run.fit(0.1).coefficients[0, 0], expected, 6)
        with self.assertRaisesRegex(ValueError, "limited to 100,000,000 steps"):
            run.fit(decay=oe.schedules.ramp(0.9))

    @parameterized.parameters(
        ({"last": 5}, "there are 3 checkpoints"),
        ({"last": 0}, "from 1 to 3"),
        ({"last": 1.5}, "whole number"),
        ({"anneal": 0.5}, "must be a schedule"),
        ({"anneal": lambda n: jnp.float32(n)}, r"in \[0, 1\]; got 9 at step 9"),
        ({"weights": [1, 2]}, "each of the 3 checkpoints"),
        ({"last": 1, "decay": 0.9}, "exactly one"),
    )
    def test_bad_targets(self, target, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            self.run_at(10, 20, 30).fit(**target)


if __name__ == "__main__":
    absltest.main()
