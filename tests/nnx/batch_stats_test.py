"""recompute_batch_stats against NumPy's mean and variance of all the data."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features, models
from tests.features import nnx

features.require(features.NNX)


def batches(*shapes, offset=0.0):
    rng = np.random.default_rng(0)
    return [np.float32(rng.normal(offset + n, n + 1, s)) for n, s in enumerate(shapes)]


def norm(**options):
    return nnx.BatchNorm(3, rngs=nnx.Rngs(0), **options)


def assert_pooled(mean, var, seen):
    rows = np.concatenate([np.reshape(x, (-1, x.shape[-1])) for x in seen], dtype=float)
    np.testing.assert_allclose(mean[...], rows.mean(0), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(var[...], rows.var(0), rtol=1e-4)


class BatchStatsTest(common.TestCase):
    @parameterized.parameters([None], [nnx.jit(lambda model, x: model(x))])
    def test_unequal_batches_and_nothing_else_changes(self, forward):
        model, data = models.MLP(), batches((7, 3), (1, 3), (20, 3))
        model.eval()
        oe.recompute_batch_stats(model, iter(data), forward)
        hidden = [np.tanh(model.linear1(x)) for x in data]
        assert_pooled(model.bn.mean, model.bn.var, hidden)
        self.assertTrue(model.bn.use_running_average)
        self.assertEqual((type(model.bn), model.bn.momentum), (nnx.BatchNorm, 0.5))

    def test_rng_state_stays(self):
        model = models.MLP()
        before = jax.tree.map(lambda x: x, nnx.state(model, nnx.Not(nnx.BatchStat)))
        oe.recompute_batch_stats(model, batches((4, 3)))
        common.assert_same_bits(nnx.state(model, nnx.Not(nnx.BatchStat)), before)

    def test_images_of_several_sizes_far_from_zero(self):
        model, data = norm(), batches((2, 4, 4, 3), (2, 9, 5, 3), offset=1000.0)
        models.assign(model.mean, jnp.full(3, jnp.nan))
        oe.recompute_batch_stats(
            model, data, lambda m, x: m(x, use_running_average=True)
        )
        assert_pooled(model.mean, model.var, data)

    def test_masks(self):
        model, data = norm(), batches((6, 3), (6, 3), (6, 3))
        keep = [np.arange(6) < n for n in (0, 2, 5)]
        oe.recompute_batch_stats(
            model,
            zip(data, keep, strict=True),
            lambda m, b: m(b[0], mask=b[1][:, None]),
        )
        assert_pooled(model.mean, model.var, [data[1][:2], data[2][:5]])

    def test_shared_subclassed_and_unused_layers(self):
        class Doubling(nnx.BatchNorm):
            def __call__(self, x):
                return super().__call__(2 * x)

        model = nnx.Dict(used=Doubling(3, rngs=nnx.Rngs(0)), unused=norm())
        (x,) = batches((5, 3))
        oe.recompute_batch_stats(
            model, [x], lambda m, x: (m.used(x), m.used(x[:2] + 1))
        )
        assert_pooled(model.used.mean, model.used.var, [2 * x, 2 * x[:2] + 2])
        np.testing.assert_array_equal(model.unused.var[...], 1)

    def test_scanned_layers(self):
        model, data = nnx.vmap(lambda _: norm())(jnp.arange(2)), batches((4, 3), (9, 3))

        @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        def forward(layer, x):
            return 3 * layer(x) + 1

        oe.recompute_batch_stats(model, data, forward)
        assert_pooled(model.mean[0], model.var[0], data)
        second = [3 * (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) + 1 for x in data]
        assert_pooled(model.mean[1], model.var[1], second)

    def test_keeps_no_batch(self):
        alive = weakref.WeakValueDictionary()

        def stream():
            for n in range(20):
                self.assertLessEqual(len(alive), 1)
                alive[n] = batch = jnp.full((2, 3), float(n))
                yield batch

        model = norm()
        oe.recompute_batch_stats(model, stream())
        assert_pooled(model.mean, model.var, [np.arange(20.0).repeat(3).reshape(20, 3)])

    def test_doing_nothing_is_not_silent(self):
        model, data = norm(use_running_average=True), batches((4, 3))
        with self.assertRaisesRegex(ValueError, "No BatchNorm saw any data"):
            oe.recompute_batch_stats(model, data, lambda _, x: model(x))
        with self.assertWarnsRegex(UserWarning, "no nnx.BatchNorm"):
            oe.recompute_batch_stats(nnx.Dict(own=nnx.BatchStat(jnp.ones(1))), data)

    def test_errors_leave_the_model_as_it_was(self):
        model = norm()
        self.assertRaisesRegex(ValueError, "empty", oe.recompute_batch_stats, model, [])
        with self.assertRaises((TypeError, ValueError)):
            oe.recompute_batch_stats(model, batches((4, 3), (4, 5)))
        np.testing.assert_array_equal([model.mean[...], model.var[...] - 1], 0)

    def test_masked_statistics_are_pooled_over_a_named_axis(self):
        rng = np.random.default_rng(0)
        x = np.float32(rng.normal(np.arange(2)[:, None, None], size=(3, 2, 6, 4)))
        mask = np.arange(6)[:, None] < np.array([2, 5])[:, None, None]
        model = nnx.BatchNorm(4, axis_name="i", rngs=nnx.Rngs(0))

        @nnx.vmap(in_axes=(None, 0), axis_name="i")
        def forward(model, batch):
            return model(batch[0], mask=batch[1])

        oe.recompute_batch_stats(model, [(batch, mask) for batch in x], forward)
        kept = x[:, mask[..., 0]].reshape(-1, 4)
        np.testing.assert_allclose(model.mean[...], kept.mean(0), rtol=1e-5)
        np.testing.assert_allclose(model.var[...], kept.var(0), rtol=1e-5)


if __name__ == "__main__":
    absltest.main()
