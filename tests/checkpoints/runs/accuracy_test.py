"""Rebuilt averages against averages that were really tracked."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import nnx

import optax_ema_ext as oe
from tests import common, features, models
from tests.checkpoints.runs.walk import (
    COOLDOWN,
    TIMES,
    WALK,
    online,
    recorded,
    relative_error,
)


class AccuracyTest(common.TestCase):
    def assert_rebuilds(self, run, exact, bound, step=TIMES[-1], **target):
        """Near the true average, and about as near as `fit` says."""
        error = relative_error(run.reconstruct(step=step, **target), exact, step)
        self.assertLess(error, bound)
        self.assertBetween(run.fit(step=step, **target).error / error, 0.6, 1.6)

    @parameterized.product(every=[1, 4], sigma_rel=[0.03, 0.07, 0.15, 0.25])
    def test_power_widths(self, every, sigma_rel):
        exact = online(oe.power_ema(sigma_rel, every=every))
        self.assert_rebuilds(recorded(every)[0], exact, 0.08, sigma_rel=sigma_rel)

    @parameterized.product(every=[1, 4], decay=[0.97, 0.999, oe.schedules.ramp(0.98)])
    def test_decays_and_schedules(self, every, decay):
        exact = online(oe.ema_params(decay, every=every))
        self.assert_rebuilds(recorded(every)[0], exact, 0.08, decay=decay)

    def test_a_schedule_for_scalars_only(self):
        def decay(count):
            return jax.lax.cond(count < 100, lambda: 0.0, lambda: 0.99)

        self.assert_rebuilds(
            recorded()[0], online(oe.ema_params(decay)), 0.03, decay=decay
        )

    def test_explicit_weights(self):
        exact = np.average(WALK[1:], axis=0, weights=COOLDOWN)
        self.assert_rebuilds(recorded()[0], exact, 0.01, weights=7 * COOLDOWN)

    def test_an_earlier_step(self):
        exact = online(oe.power_ema(0.13, every=4), 301)
        self.assert_rebuilds(recorded(4)[0], exact, 0.03, step=301, sigma_rel=0.13)
        self.assertEqual(recorded(4)[0].fit(0.13, step=301).coefficients.shape, (4, 3))

    @parameterized.parameters((jnp.float16, 0.03), (jnp.bfloat16, 0.08))
    def test_narrow_snapshots(self, dtype, bound):
        exact = online(oe.power_ema(0.15))
        self.assert_rebuilds(recorded(1, dtype)[0], exact, bound, sigma_rel=0.15)

    @parameterized.parameters(1, 4)
    def test_what_was_stored_comes_back(self, every):
        run, exact = recorded(every)[0], online(oe.power_ema(0.1, every=every))
        self.assertLess(relative_error(run.reconstruct(0.1), exact), 1e-5)
        live = run.reconstruct(weights=np.arange(515) == 514)
        np.testing.assert_array_equal(live["w"], WALK[-1])

    def test_snapshots_before_the_first_sample(self):
        run = recorded(4, None, (2, 3, 8))[0]
        np.testing.assert_allclose(
            run.reconstruct(0.2, step=3)["w"], WALK[0], atol=1e-5
        )
        np.testing.assert_allclose(run.reconstruct(decay=1.0)["w"], WALK[0], atol=1e-5)

    def test_warns_when_the_fit_is_rough(self):
        run = recorded()[0]
        with self.assertWarnsRegex(UserWarning, r"estimated error of 0\.") as caught:
            run.reconstruct(weights=np.arange(515) == 502)
        self.assertEqual(caught.filename, __file__)
        with warnings.catch_warnings(action="error"):
            run.reconstruct(0.15)

    def test_sweep(self):
        run, exact = recorded()[0], online(oe.power_ema(0.15))
        widths = np.array([0.05, 0.15, 0.25])
        found = run.sweep(lambda tree: relative_error(tree, exact), widths)
        self.assertEqual((found.sigma_rels, found.best), (list(widths), 0.15))
        self.assertEqual(found.scores[0], relative_error(run.reconstruct(0.05), exact))
        scores = iter([np.nan, 1, 2])
        self.assertEqual(
            run.sweep(lambda _: next(scores), widths, mode="max").best, 0.25
        )

    @parameterized.parameters(
        (lambda run: run.fit(0.5), r"\(0, 0.288675\]; got 0.5"),
        (lambda run: run.fit(decay=1.5), r"`decay` must be in \[0, 1\]"),
        (lambda run: run.fit(), "exactly one of"),
        (lambda run: run.fit(0.1, decay=0.9), r"got \['sigma_rel', 'decay'\]"),
        (lambda run: run.fit(0.1, step=91), r"Step 91 has no snapshot.*\[90, 170,"),
        (lambda run: run.fit(weights=[1, 2]), "each of the 515 updates"),
        (lambda run: run.fit(weights=0 * COOLDOWN), "sum above 0"),
        (lambda run: run.reconstruct(0.1, like={"v": WALK[0]}), "'w' with shape.*'v'"),
        (lambda run: run.sweep(None, [0.1, 0.9]), "got 0.9"),
        (lambda run: run.sweep(None, [0.1], mode="low"), "'min' or 'max'"),
        (lambda run: oe.posthoc.track((0.1, 0.1)), "different widths"),
        (lambda run: oe.posthoc.track(0.1), "sequence"),
    )
    def test_bad_arguments(self, call, message):
        self.assertRaisesRegex(ValueError, message, call, recorded()[0])


class ModelsTest(common.TestCase):
    def test_nnx_in_bfloat16_with_a_mask_and_groups(self):
        model, folder = models.MLP(dtype=jnp.bfloat16), self.folder()
        group = optax.chain(optax.adam(0.03), oe.posthoc.track(mask="linear*"))
        tx = optax.chain(
            optax.multi_transform(
                dict.fromkeys(("bn", "linear1", "linear2"), group), oe.label_tree(model)
            ),
            oe.power_ema(0.2, mask="linear*"),
        )
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        with oe.posthoc.SnapshotWriter(folder) as writer:
            for n in range(1, 7):
                models.nnx_step(model, optimizer)
                if n % 2 == 0:  # So close together that any average is exact.
                    writer.save(optimizer, model)
            with (
                oe.use_ema(optimizer, model),
                self.assertRaisesRegex(ValueError, "swapped"),
            ):
                writer.save(optimizer, model)
        run = oe.posthoc.load(folder)
        found, expected = run.reconstruct(0.2), nnx.to_pure_dict(oe.get_ema(optimizer))
        chex.assert_trees_all_close(found, expected, atol=2e-6)
        with self.assertWarnsRegex(
            oe.UnfilledWarning, "4 of .*: 'bn/bias', 'bn/mean', 'bn/scale', 'bn/var'\\."
        ):
            rebuilt = run.reconstruct(0.2, like=model)
        self.assertEqual(rebuilt.linear1.kernel.dtype, jnp.bfloat16)
        common.assert_same_bits(nnx.state(rebuilt.bn), nnx.state(model.bn))

    @parameterized.parameters(False, True)
    def test_sharded_odd_and_offloaded_leaves(self, offload):
        mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
        rows, folder = jax.NamedSharding(mesh, jax.P("x")), self.folder()
        if offload and not features.has(features.OFFLOAD):
            self.skipTest("This jax has no pinned host memory on CPU.")
        tx = oe.posthoc.track(offload=offload)

        def at(n):
            tree = {
                "a/b.c": [jnp.full(8, float(n)), np.zeros(0, "f")],
                "complex": jnp.complex64(1j * n),
                "frozen": jnp.float32([-np.inf, 1.3]),
                "count": jnp.int32(n),
            }
            tree = jax.device_put(tree, jax.NamedSharding(mesh, jax.P()))
            tree["a/b.c"][0] = jax.device_put(tree["a/b.c"][0], rows)
            return tree

        state = tx.init(at(0))
        with oe.posthoc.SnapshotWriter(folder) as writer:
            for n in range(1, 5):
                state = jax.jit(tx.update)(None, state, at(n))[1]
                if n % 2 == 0:
                    writer.save(state, at(n))
        found = oe.posthoc.load(folder).reconstruct(weights=np.ones(4), like=at(4))
        chex.assert_trees_all_close(found, at(2.5) | {"count": 4}, atol=1e-5)
        common.assert_same_bits(found["frozen"], at(0)["frozen"])
        self.assertEqual(found["a/b.c"][0].sharding, rows)

    def test_huge_frozen_weights_do_not_change_the_fit(self):
        def coefficients(frozen):
            folder, tx = self.folder(), oe.posthoc.track()
            state = tx.init([WALK[0], frozen])
            with oe.posthoc.SnapshotWriter(folder) as writer:
                for n in range(1, 41):
                    state = jax.jit(tx.update)(None, state, [WALK[n], frozen])[1]
                    if n % 20 == 0:
                        writer.save(state, [WALK[n], frozen])
            return oe.posthoc.load(folder).fit(0.15).coefficients

        huge = np.float32([-1e9, np.finfo(np.float32).min])
        np.testing.assert_array_equal(coefficients(huge), coefficients(0 * huge))


if __name__ == "__main__":
    absltest.main()
