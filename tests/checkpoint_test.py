"""Saving and restoring, with Orbax and with flax.serialization."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax.sharding import PartitionSpec as P

import optax_ema_ext as oe
from tests import common, features, models
from tests.common import half, with_sgd
from tests.features import flax, nnx
from tests.models import arrays

PARAMS = {
    "layers": [jnp.zeros(2), jnp.zeros(3, jnp.bfloat16)],
    "mlp/~/linear": {"value": jnp.zeros(2)},
    "frozen": jnp.zeros(2),
}
MASK = ("layers", "mlp")


class CheckpointTest(common.TestCase):
    def round_trip(self, how, tree, target=None):
        if how == "orbax":
            return self.through_orbax(tree, target)
        features.require(features.FLAX)
        data = flax.serialization.to_bytes(tree)
        if target is None:
            return flax.serialization.msgpack_restore(data)
        return flax.serialization.from_bytes(target, data)

    @parameterized.parameters("orbax", "flax")
    def test_resuming_under_a_ramp_changes_no_bit(self, how):
        ramp = oe.ema_params(oe.schedules.ramp(0.99), every=3, start_step=2, mask=MASK)
        narrow = oe.power_ema(accumulator_dtype=jnp.bfloat16, name="power")
        tx = optax.chain(optax.adam(0.1), ramp, narrow)
        run = jax.jit(lambda state, params: common.climb(tx, params, 5, state))
        saved = run(tx.init(PARAMS), PARAMS)
        restored = self.round_trip(how, saved, (tx.init(PARAMS), PARAMS))
        common.assert_same_bits(run(*restored), run(*saved))

    @parameterized.parameters("orbax", "flax")
    def test_a_state_restored_without_a_target_reads_the_same(self, how):
        txs = {k: half(mask=MASK) for k in PARAMS}
        tx = with_sgd(
            optax.multi_transform(txs, oe.label_tree(PARAMS)), oe.swa(name="a.b/c")
        )
        state, params = common.climb(tx, PARAMS, 2)
        raw = self.round_trip(how, state)
        for name in (None, "a.b/c"):
            expected = oe.get_ema(state, params, name=name)
            common.assert_same_bits(oe.get_ema(raw, params, name=name), expected)
        self.assertEqual(oe.ema_info(raw), (2, 0.5))
        found = np.concatenate(jax.tree.leaves(oe.get_ema(raw)))
        np.testing.assert_array_equal(found, [1.25] * 7)
        common.assert_same_bits(oe.swap_ema(*oe.swap_ema(raw, params))[1], params)
        common.assert_same_bits(oe.get_ema(oe.reset_ema(raw, params), params), params)

    @parameterized.parameters("orbax", "flax")
    def test_one_name_does_not_restore_as_another(self, how):
        saved, target = (half(name=name).init(PARAMS) for name in ("slow", "fast"))
        with self.assertRaisesRegex(ValueError, "named_(fast|slow)"):
            self.round_trip(how, saved, target)

    def test_a_widened_mask_names_the_new_leaf(self):
        tx = half()
        state = self.through_orbax(half(mask=MASK).init(PARAMS), tx.init(PARAMS))
        for use in (oe.get_ema, lambda *x: tx.update(None, *x)):
            with self.assertRaisesRegex(ValueError, "no average for 'frozen'.*mask"):
                use(state, PARAMS)

    @parameterized.parameters("optimizer", "model_ema")
    def test_nnx(self, kind):
        features.require(features.NNX)

        def build():
            model = nnx.Sequential(
                models.MLP(),
                nnx.MultiHeadAttention(1, 2, decode=False, rngs=nnx.Rngs(0)),
            )
            txs = {"a": half(mask="**/kernel"), "b": half(), "c": half(mask="none")}
            labels = oe.label_tree(model, {"**/bn": "c", "layers/0": "a"}, default="b")
            tx = optax.multi_transform(txs, labels)
            if kind == "model_ema":
                return model, oe.ModelEMA(model, tx, wrt=nnx.Param)
            return model, nnx.Optimizer(model, with_sgd(tx), wrt=nnx.Param)

        model, optimizer = build()
        ones = jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param))
        if kind == "model_ema":
            nnx.update(model, ones)
            optimizer.update(model)
        else:
            models.update(optimizer, model, ones)
        expected = arrays(oe.get_ema(optimizer, model))
        self.assertFalse(
            np.allclose(*(x["layers/1/value/bias"] for x in (expected, arrays(model))))
        )

        state, fresh = models.own_state(optimizer), build()[1]
        nnx.update(fresh, self.through_orbax(state, models.own_state(fresh)))
        raw = self.through_orbax(state)
        for source in (
            fresh,
            state,
            raw,
            self.round_trip("flax", models.pure(state)),
        ):
            chex.assert_trees_all_equal(arrays(oe.get_ema(source, model)), expected)
            self.assertEqual(oe.ema_info(source), (1, 0.5))
        for source in (state, raw):
            layers = list(oe.get_ema(source)["layers"].values())
            found = next(x["value"]["bias"] for x in layers if "value" in x)
            np.testing.assert_array_equal(found, expected["layers/1/value/bias"])

    def test_restores_onto_another_mesh(self):
        def place(shape, spec):
            mesh = common.mesh_of(shape, ("x", "y"))
            params = jax.device_put(
                jnp.zeros((4, 4)), jax.sharding.NamedSharding(mesh, spec)
            )
            return jax.jit(tx.init)(params), params

        tx = with_sgd(half())
        run = jax.jit(lambda state, params: common.climb(tx, params, 2, state))
        target = place((1, 2), P(None, "y"))
        state, params = run(
            *self.through_orbax(run(*place((2, 2), P("x", "y"))), target)
        )
        self.assertEqual(oe.get_ema(state).sharding, target[1].sharding)
        np.testing.assert_array_equal(oe.get_ema(state, params), 3.0625)


if __name__ == "__main__":
    absltest.main()
