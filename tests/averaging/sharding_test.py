"""The average is sharded as the weights are, on device or in host memory."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax.sharding import PartitionSpec as P

import optax_ema_ext as oe
from tests import common, features, models
from tests.common import half, with_sgd
from tests.features import nnx

if hasattr(jax, "shard_map"):
    from jax import shard_map
else:
    from jax.experimental.shard_map import shard_map

SPECS = {"both": P("x", "y"), "rows": P("y", None), "whole": P(None, None)}
COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|reduce-scatter|collective-")
AXES = ["Auto", "Explicit"]
AFTER_FOUR = {1: 3.0625, 2: 3.375}  # By `every`.


def mesh_of(axis_type="Auto"):
    return common.mesh_of((2, 2), ("x", "y"), axis_type)


def sharded(mesh):
    """Their shapes differ, or an old XLA shares a constant and so mixes their specs."""
    shapes = {"both": (4, 8), "rows": (4, 6), "whole": (4, 2)}
    return {
        k: jax.device_put(
            np.zeros(shapes[k], np.float32), jax.sharding.NamedSharding(mesh, v)
        )
        for k, v in SPECS.items()
    }


def stepper(tx):
    def step(state, params):
        return common.train(
            tx, params, [jax.tree.map(lambda p: 0 * p - 1, params)], state
        )

    return step


def stored(state):
    return [x for x in jax.tree.leaves(state) if x.ndim == 2]


def assert_all_equal(tree, expected):
    for leaf in jax.tree.leaves(tree):
        np.testing.assert_array_equal(leaf, expected)


class ShardingTest(common.TestCase):
    def assert_sharded_like(self, arrays, params):
        for a, p in zip(jax.tree.leaves(arrays), jax.tree.leaves(params), strict=True):
            self.assertEqual(
                a.sharding.devices_indices_map(a.shape),
                p.sharding.devices_indices_map(p.shape),
            )

    def run_four(self, step, state, params):
        step = jax.jit(step, donate_argnums=(0, 1))
        self.assertNotRegex(step.lower(state, params).compile().as_text(), COLLECTIVE)
        for _ in range(4):
            state, params = step(state, params)
        return state, params

    @parameterized.product(axis_type=AXES, every=[1, 2], jit_init=[False, True])
    def test_named_sharding(self, axis_type, every, jit_init):
        mesh, tx = mesh_of(axis_type), with_sgd(half(every=every))
        self.enter_context(common.set_mesh(mesh))
        params = sharded(mesh)
        state = (jax.jit(tx.init) if jit_init else tx.init)(params)
        self.assert_sharded_like(stored(state), params)
        state, params = self.run_four(stepper(tx), state, params)
        found = oe.get_ema(state, params)
        for arrays in (stored(state), found, stored(oe.reset_ema(state, params))):
            self.assert_sharded_like(arrays, sharded(mesh))
        assert_all_equal(found, AFTER_FOUR[every])

    @parameterized.parameters(AXES)
    def test_a_start_from_zeros_is_sharded_too(self, axis_type):
        params = sharded(mesh_of(axis_type))
        self.assert_sharded_like(
            stored(jax.jit(oe.compat.polyak().init)(params)), params
        )

    @parameterized.parameters(1, 2)
    def test_shard_map(self, every):
        mesh, tx = mesh_of(), with_sgd(half(every=every))
        params = sharded(mesh)
        specs = optax.tree_map_params(
            tx,
            lambda _, s: s,
            tx.init(params),
            SPECS,
            transform_non_params=lambda _: P(),
        )
        state = shard_map(tx.init, mesh=mesh, in_specs=(SPECS,), out_specs=specs)(
            params
        )
        both = specs, SPECS
        options = {"mesh": mesh, "in_specs": both, "out_specs": both}
        if every > 1 and jax.__version_info__ < (0, 5):  # It has no rule for lax.cond.
            options["check_rep"] = False
        step = shard_map(stepper(tx), **options)
        state, params = self.run_four(step, state, params)
        self.assert_sharded_like(stored(state), params)
        assert_all_equal(stored(state), AFTER_FOUR[every])

    def test_pmap_adds_no_collective(self):
        tx, params = with_sgd(half(every=2)), jnp.zeros((common.DEVICES, 3))
        lowered = jax.pmap(stepper(tx)).lower(jax.pmap(tx.init)(params), params)
        self.assertNotRegex(lowered.compile().as_text(), COLLECTIVE)

    def test_the_pattern_would_notice_a_collective(self):
        lowered = jax.jit(jnp.sum).lower(sharded(mesh_of())["both"])
        self.assertRegex(lowered.compile().as_text(), COLLECTIVE)

    def test_rounding_does_not_depend_on_sharding(self):
        values = np.random.default_rng(0).normal(size=(50, 4, 8)).astype(np.float32)
        run = functools.partial(common.follow, oe.swa(accumulator_dtype=jnp.bfloat16))
        split = jax.device_put(
            values, jax.sharding.NamedSharding(mesh_of(), P(None, "x", "y"))
        )
        common.assert_same_bits(jax.jit(run)(split), jax.jit(run)(values))

    @parameterized.product(axis_type=AXES, every=[1, 2])
    def test_replicated_weights_with_a_sharded_state(self, axis_type, every):
        mesh, tx = mesh_of(axis_type), with_sgd(half(every=every))
        self.enter_context(common.set_mesh(mesh))
        split = sharded(mesh)["both"]
        params = jax.device_put(split, jax.sharding.NamedSharding(mesh, P()))
        state = jax.jit(tx.init)(split)
        out = jax.tree.map(lambda x: x.sharding, state), params.sharding
        step = jax.jit(stepper(tx), out_shardings=out)
        for _ in range(4):
            state, params = step(state, params)
        np.testing.assert_array_equal(oe.get_ema(state, params), AFTER_FOUR[every])
        wrap = jax.jit if axis_type == "Explicit" else lambda fn: fn
        self.assert_sharded_like(wrap(oe.get_ema)(state, params), params)
        self.assertGreater(wrap(oe.ema_metrics)(state, params)["ema/distance"], 0)
        for change in (oe.reset_ema, functools.partial(oe.set_ema, step=1)):
            self.assert_sharded_like(stored(wrap(change)(state, params)), split)

    def test_reading_takes_the_sharding_of_params(self):
        params = sharded(mesh_of())
        state = half().init(jax.device_get(params))
        self.assert_sharded_like(oe.get_ema(state, params), params)
        single = jax.tree.map(jnp.asarray, jax.device_get(params))
        self.assert_sharded_like(oe.get_ema(half().init(params), single), single)

    @parameterized.parameters(AXES)
    def test_nnx_sharding_metadata_is_kept(self, axis_type):
        features.require(features.NNX)
        mesh = mesh_of(axis_type)
        self.enter_context(common.set_mesh(mesh))
        kernel = sharded(mesh)["both"]
        init = nnx.with_partitioning(lambda *_: kernel, ("x", "y"))
        model = nnx.Linear(4, 8, kernel_init=init, rngs=nnx.Rngs(0))
        ema = oe.ModelEMA(model, half(mask="kernel"))
        nnx.jit(oe.ModelEMA.update)(ema, model)
        self.assert_sharded_like(stored(nnx.state(ema)), kernel)
        specs = nnx.get_partition_spec(nnx.state(ema))
        self.assertIn(P("x", "y"), jax.tree.leaves(specs))
        averaged = oe.get_ema(ema, model)
        self.assertEqual(averaged.kernel.get_metadata(), model.kernel.get_metadata())
        self.assert_sharded_like(averaged.kernel[...], kernel)


class OffloadTest(common.TestCase):
    def setUp(self):
        super().setUp()
        if not features.has(features.OFFLOAD):
            with self.assertRaisesRegex(
                ValueError, "pinned host.*jax 0.*offload=False"
            ):
                half(offload=True).init(jnp.ones(2))
            features.require(features.OFFLOAD)

    def assert_in(self, kind, arrays):
        self.assertEqual({x.sharding.memory_kind for x in arrays}, {kind})

    @parameterized.product(axis_type=AXES, every=[1, 2], jit=[False, True])
    def test_stays_in_host_memory(self, axis_type, every, jit):
        wrap = jax.jit if jit else lambda fn: fn
        mesh, tx = mesh_of(axis_type), with_sgd(half(every=every, offload=True))
        self.enter_context(common.set_mesh(mesh))
        params, step = sharded(mesh), wrap(stepper(tx))
        state = wrap(tx.init)(params)
        for _ in range(4):
            self.assert_in("pinned_host", stored(state))
            state, params = step(state, params)
        self.assert_in("pinned_host", stored(wrap(oe.reset_ema)(state, params)))
        brought = wrap(lambda x: oe.set_ema(x, sharded(mesh), step=1))(state)
        self.assert_in("pinned_host", stored(brought))
        self.assertEqual(wrap(oe.ema_metrics)(brought, params)["ema/distance"], 1)
        state = self.through_orbax(state, state)
        self.assert_in("pinned_host", stored(state))
        self.assertEqual(stored(state)[0].addressable_shards[0].data.shape, (2, 4))
        found = list(wrap(oe.get_ema)(state, params).values())
        self.assert_in("device", found)
        assert_all_equal(found, AFTER_FOUR[every])

    @parameterized.parameters(1, 2)
    def test_a_state_restored_to_the_other_memory_moves_back(self, every):
        params = jnp.zeros((2, 2))
        on, off = (half(every=every, offload=x) for x in (True, False))
        self.assert_in(
            "pinned_host", stored(on.update(None, off.init(params), params)[1])
        )
        self.assert_in("device", stored(off.update(None, on.init(params), params)[1]))

    @parameterized.product(every=[1, 2], offload=[True, False])
    def test_a_donated_state_in_the_other_memory_stays_there(self, every, offload):
        params = jnp.ones((2, 2))
        tx, other = (half(every=every, offload=x) for x in (offload, not offload))
        kinds = {True: "pinned_host", False: "device"}
        update = jax.jit(tx.update, donate_argnums=1)
        with self.assertWarnsRegex(UserWarning, "stays there.*set_ema"):
            state = update(None, other.init(params), params)[1]
        self.assert_in(kinds[not offload], stored(state))
        state = update(None, oe.set_ema(tx.init(params), state), params)[1]
        self.assert_in(kinds[offload], stored(state))

    def test_data_moves_only_on_sampled_steps(self):
        def moves(jaxpr, branch):
            for equation in jaxpr.eqns:
                if equation.primitive.name == "device_put":
                    yield branch
                for index, inner in enumerate(equation.params.get("branches", ())):
                    yield from moves(inner, index)
                if "jaxpr" in equation.params:
                    yield from moves(equation.params["jaxpr"], branch)

        tx, params = half(every=8, offload=True), jnp.zeros(2)
        program = jax.make_jaxpr(tx.update)(params, tx.init(params), params)
        # In and out, in the branch that blends: of the CPU's form, then of the others'.
        self.assertEqual(list(moves(program, None)), [1, 1, 0, 0])

    def test_inside_wrappers_and_nnx(self):
        model = models.MLP()
        optimizers = []
        for offload in (False, True):
            tx = optax.MultiSteps(with_sgd(half(offload=offload)), 2)
            twin = oe.get_ema(oe.ModelEMA(model), model)
            optimizer = nnx.Optimizer(twin, optax.apply_if_finite(tx, 3), wrt=nnx.Param)
            for _ in range(4):
                models.nnx_step(twin, optimizer)
            with oe.use_ema(optimizer, twin):
                optimizers.append(models.arrays(twin))
        np.testing.assert_equal(*optimizers)
        averages = optax.tree_utils.tree_get(optimizer.opt_state, "ema_average")
        self.assert_in("pinned_host", jax.tree.leaves(averages))


class MemoryTest(common.TestCase):
    def test_the_scalar_logic_is_compiled_once_for_all_leaves(self):
        def operations(leaves):
            tx, params = oe.ema_params(), [jnp.zeros(n + 2) for n in range(leaves)]
            lowered = jax.jit(tx.update).lower(None, tx.init(params), params)
            return lowered.compile().as_text().count(" = ")

        self.assertLess((operations(12) - operations(2)) / 10, 40)

    @parameterized.product(dtype=[jnp.float32, jnp.bfloat16], every=[1, 16])
    def test_the_step_needs_no_temporary_copy(self, dtype, every):
        if dtype == jnp.bfloat16 and jax.__version_info__ < (0, 10):
            self.skipTest("Older XLA on CPU makes float32 copies of bfloat16 weights.")
        params = [jax.ShapeDtypeStruct((1024, 1024), dtype)] * 3

        def temporary(*averagers):
            tx = optax.chain(optax.adam(1e-3), *averagers)
            step = jax.jit(
                lambda s, p, g: common.train(tx, p, [g], s), donate_argnums=(0, 1)
            )
            compiled = step.lower(
                jax.eval_shape(tx.init, params), params, params
            ).compile()
            return compiled.memory_analysis().temp_size_in_bytes

        self.assertLess(temporary(oe.ema_params(every=every)) - temporary(), 2**20)


if __name__ == "__main__":
    absltest.main()
