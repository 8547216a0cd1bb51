"""get_ema, swap_ema, reset_ema and ema_info on plain trees."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features
from tests.common import half, with_sgd
from tests.features import nnx, ocp


def zeros(**dtypes):
    return {name: jnp.zeros((), dtype) for name, dtype in dtypes.items()}


class ReadingTest(common.TestCase):
    def trained_in_two_dtypes(self):
        params = zeros(a=jnp.bfloat16, b=jnp.float32)
        return common.climb(with_sgd(half()), params, 2)

    def test_the_result_has_the_dtypes_of_params(self):
        state, params = self.trained_in_two_dtypes()
        found = oe.get_ema(state, params)
        chex.assert_trees_all_equal_dtypes(found, params)
        self.assertEqual(found, {"a": 1.25, "b": 1.25})

    def test_without_params_the_result_has_the_accumulators_dtype(self):
        state, _ = self.trained_in_two_dtypes()
        self.assertEqual(oe.get_ema(state)["a"].dtype, jnp.float32)

    def test_numpy_params_give_numpy_arrays(self):
        state, params = self.trained_in_two_dtypes()
        on_host = oe.get_ema(state, jax.device_get(params))
        self.assertIsInstance(on_host["a"], np.ndarray)
        common.assert_same_bits(on_host, oe.get_ema(state, params))

    def test_abstract_params_give_the_same_result(self):
        state, params = self.trained_in_two_dtypes()
        abstract = jax.eval_shape(lambda: params)
        common.assert_same_bits(oe.get_ema(state, abstract), oe.get_ema(state, params))

    def test_no_gradient_flows(self):
        def total(params):
            return sum(oe.get_ema(half(mask="a").init(params), params).values())

        self.assertEqual(jax.grad(total)(zeros(a=float, b=float)), {"a": 0, "b": 0})

    def test_names(self):
        params = jnp.zeros(())
        only = common.climb(with_sgd(half(name="slow")), params, 2)[0]
        self.assertEqual(oe.get_ema(only), 1.25)
        state = common.climb(with_sgd(oe.swa(name="mean"), half()), params, 2)[0]
        self.assertEqual(
            (oe.get_ema(state), oe.get_ema(state, name="mean")), (1.25, 1.5)
        )
        state = with_sgd(half(name="fast"), half(name="slow")).init(params)
        for name in (None, "slwo"):
            with self.assertRaisesRegex(ValueError, r"one of \['fast', 'slow'\]"):
                oe.get_ema(state, name=name)

    def test_one_name_twice_on_a_leaf(self):
        params = zeros(a=float, b=float)
        state = with_sgd(half(), oe.swa(mask="b")).init(params)
        for read in (oe.get_ema, oe.swap_ema, oe.reset_ema):
            with self.assertRaisesRegex(ValueError, "both hold 'b'.*own name"):
                read(state, params)

    def test_a_name_with_no_leaf(self):
        with self.assertRaisesRegex(ValueError, "'ema' holds no leaf.*Python numbers"):
            oe.get_ema(half().init({"w": 1.0, "n": jnp.arange(2)}))

    def test_groups_export_as_one_tree(self):
        params = {
            "a": zeros(x=float, y=float),
            "b": [jnp.zeros(())],
            "c": jnp.zeros(()),
        }
        txs = {"a": half(mask="a/x"), "b": oe.swa(), "c": optax.identity()}
        tx = with_sgd(optax.multi_transform(txs, {"a": "a", "b": "b", "c": "c"}))
        state = common.climb(tx, params, 2)[0]
        expected = {"a": {"x": 1.25, "y": None}, "b": [1.5], "c": None}
        self.assertEqual(oe.get_ema(state), expected)

    @parameterized.product(
        dtype=[jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64],
        storage=[None, jnp.bfloat16],
    )
    def test_swapping_twice_changes_no_bit(self, dtype, storage):
        rng = np.random.default_rng(0)
        params, *grads = (
            {k: jnp.asarray(rng.normal(size=50), dtype) for k in "ab"} for _ in range(4)
        )
        tx = with_sgd(oe.ema_params(0.9, mask="a", accumulator_dtype=storage))
        state, params = common.train(tx, params, grads)
        swapped, averaged = oe.swap_ema(state, params)
        common.assert_same_bits(averaged, oe.get_ema(state, params))
        common.assert_same_bits(averaged, oe.get_ema(swapped, params))
        common.assert_same_bits(oe.swap_ema(swapped, averaged), (state, params))
        with self.assertRaisesRegex(ValueError, "swap_ema again"):
            tx.update(grads[0], swapped, averaged)
        with self.assertRaisesRegex(ValueError, "swap_ema again"):
            oe.reset_ema(swapped, averaged)

    def test_two_swaps_cannot_lose_the_live_weights(self):
        params = zeros(a=float, b=float)
        tx = with_sgd(half(mask="a"), half(mask="b", name="b"), oe.swa(name="mean"))
        carry = trained = common.climb(tx, params, 2)
        for name in ("ema", "b", "ema", "b"):  # On different leaves, any order works.
            carry = oe.swap_ema(*carry, name=name)
        common.assert_same_bits(carry, trained)
        with self.assertRaisesRegex(ValueError, "'ema' is swapped in.*Swap it back"):
            oe.swap_ema(*oe.swap_ema(*trained), name="mean")

    def test_reset_restarts_one_averager_only(self):
        averager = oe.dynamic_ema(start_step=2, every=2)
        tx = optax.chain(optax.adam(0.1), averager, oe.swa(name="mean"))
        state, params = common.climb(tx, zeros(a=jnp.bfloat16), 4)
        expected = state[0], averager.init(params), state[2]
        common.assert_same_bits(oe.reset_ema(state, params), expected)

    def test_info(self):
        tx = oe.ema_params(lambda count: (count + 1) / 8, start_step=3, every=2)
        state, seen = tx.init(jnp.zeros(())), []
        for _ in range(5):
            seen.append(tuple(map(float, oe.ema_info(state))))
            state = tx.update(None, state, jnp.zeros(()))[1]
        self.assertEqual(seen, [(0, 0), (1, 0), (2, 0), (3, 1 / 8), (4, 2 / 8)])

    @common.named(jit=jax.jit, vmap=jax.vmap, pmap=jax.pmap)
    def test_under_transformations(self, transform):
        def read(state, params):
            swapped = oe.swap_ema(state, params)
            restarted = oe.reset_ema(state, params)
            return (
                oe.get_ema(state, params),
                swapped[1],
                oe.swap_ema(*swapped)[1],
                oe.get_ema(restarted),
                oe.ema_info(state).step,
                oe.ema_info(restarted).step,
            )

        start = jnp.arange(4.0)
        trained = transform(lambda p: common.climb(with_sgd(half()), p, 2))(start)
        expected = start + 1.25, start + 1.25, start + 2, start + 2, 2, 0
        for found in (transform(read)(*trained), read(*trained)):
            jax.tree.map(np.testing.assert_array_equal, found, expected)


class AbstractMeshTest(common.TestCase):
    def setUp(self):
        super().setUp()
        features.require(features.SET_MESH)

    @parameterized.parameters("Auto", "Explicit")
    def test_a_model_from_eval_shape_is_filled_on_the_active_mesh(self, kind):
        def build():
            init = nnx.with_partitioning(nnx.initializers.ones, ("x", None))
            return nnx.Linear(8, 2, kernel_init=init, rngs=nnx.Rngs(0))

        mesh = common.mesh_of((common.DEVICES,), ("x",), kind)
        with jax.set_mesh(mesh):
            model, abstract = build(), nnx.eval_shape(build)
            optimizer = nnx.Optimizer(model, oe.ema_params(), wrt=nnx.Param)
            both = nnx.state({"model": model, "optimizer": optimizer})
            path = self.folder() / "a"
            ocp.PyTreeCheckpointer().save(path, both)
            results = (
                oe.get_ema(optimizer, abstract),
                oe.load_ema(path, abstract),
                oe.posthoc.load(path, root="model").reconstruct(last=1, like=abstract),
            )
        for found in results:
            np.testing.assert_array_equal(found.kernel[...], 1)
            self.assertEqual(found.kernel[...].sharding.shard_shape((8, 2)), (2, 2))

    def test_the_mesh_must_still_be_active(self):
        mesh = jax.sharding.AbstractMesh((4,), ("x",))
        like = jax.ShapeDtypeStruct(
            (8,),
            "f",
            sharding=jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x")),
        )
        with self.assertRaisesRegex(ValueError, "not active.*jax.set_mesh"):
            oe.get_ema(oe.ema_params().init(jnp.ones(8)), like)


if __name__ == "__main__":
    absltest.main()
