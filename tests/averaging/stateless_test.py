"""`update_ema`, against the chain and against float64."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema_ext as oe
from tests import common, features, models
from tests.features import nnx

STEPS = 24
TABLE = np.random.default_rng(0).choice([0, 1, 0.5, 0.9, 0.99], STEPS)
# Each: a decay, and the same as a float64 function of the count.
DECAYS = [
    (0.999, 0.999),
    (0.7, 0.7),
    (0, 0),
    (1, 1),
    (oe.schedules.ramp(0.6), lambda count: min(0.6, (2 + count) / (11 + count))),
    (oe.schedules.uniform(), lambda count: count / (count + 1)),
    (oe.schedules.half_life(3.0), 0.5 ** (1 / 3)),
    (lambda count: jnp.float32(TABLE)[count], TABLE.item),
]


# A driver runs `update(carry, weights, step)` over `weights[1:]`, and returns the last
# carry. The weights' second axis has one entry for each device.


def stepwise(transform, update, carry, weights, place=jnp.asarray):
    update = transform(update)
    for step in range(1, STEPS + 1):
        carry = update(
            carry, jax.tree.map(lambda x, n=step: place(x[n]), weights), step
        )
    return carry


def with_jit(update, start, weights):
    transform = functools.partial(jax.jit, donate_argnums=0)
    carry = start(jax.tree.map(lambda x: jnp.array(x[0]), weights))
    return stepwise(transform, update, carry, weights)


def with_vmap(update, start, weights):
    def transform(fn):  # Each lane has its own step, as in a state stacked over seeds.
        mapped = jax.jit(jax.vmap(fn), donate_argnums=0)
        return lambda carry, x, step: mapped(carry, x, jnp.full(common.DEVICES, step))

    carry = jax.vmap(start)(jax.tree.map(lambda x: jnp.array(x[0]), weights))
    return stepwise(transform, update, carry, weights)


def with_pmap(update, start, weights):
    transform = functools.partial(jax.pmap, in_axes=(0, 0, None), donate_argnums=0)
    carry = jax.pmap(start)(jax.tree.map(lambda x: x[0], weights))
    return stepwise(transform, update, carry, weights, place=np.asarray)


def with_scan(update, start, weights):
    carry = start(jax.tree.map(lambda x: jnp.array(x[0]), weights))
    inputs = jax.tree.map(lambda x: x[1:], weights), jnp.arange(1, STEPS + 1)
    return jax.lax.scan(lambda c, x: (update(c, *x), None), carry, inputs)[0]


def with_mesh(update, start, weights):
    sharding = NamedSharding(common.mesh_of((common.DEVICES,), ("x",)), P("x"))
    place = functools.partial(jax.device_put, device=sharding)
    transform = functools.partial(jax.jit, donate_argnums=0)
    carry = start(jax.tree.map(lambda x: place(x[0]), weights))
    carry = stepwise(transform, update, carry, weights, place)
    for leaf in jax.tree.leaves(carry):
        assert not leaf.ndim or leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    return carry


class PropertyTest(common.OptimizedTestCase):
    @parameterized.product(
        drive=[with_jit, with_vmap, with_pmap, with_scan, with_mesh],
        seed=list(range(8)),
    )
    def test_it_is_the_chain_bit_for_bit_and_near_float64(self, drive, seed):
        rng = np.random.default_rng([seed, *drive.__name__.encode()])
        decay, exact = DECAYS[seed]
        options = {
            "start_step": int(rng.choice([0, 1, 2, 7])),
            "every": int(rng.choice([1, 2, 5, 11])),
        }
        shape = STEPS + 1, common.DEVICES
        weights = {
            "w": rng.normal(size=(*shape, 50)).astype(np.float32),
            "narrow": [rng.normal(size=(*shape, 2, 3)).astype(jnp.bfloat16)],
            "masked": rng.normal(size=shape).astype(np.float32),
            "count": rng.integers(99, size=shape, dtype=np.int32),
        }
        mask = ("w", "narrow")
        tx = oe.ema_params(decay, debias=False, mask=mask, **options)

        def start(params):
            wide = [jnp.float32(params["narrow"][0])]
            return jax.tree.map(jnp.copy, params) | {"narrow": wide}

        def update(average, params, step):
            return oe.update_ema(
                average, params, decay, step=step, mask=mask, **options
            )

        found = drive(update, start, weights)
        state = drive(lambda s, x, _: tx.update(None, s, x)[1], tx.init, weights)
        chained = oe.get_ema(state)
        for name in mask:
            common.assert_same_bits(found[name], chained[name])
            (values,) = jax.tree.leaves(weights[name])
            expected = common.reference(np.float32(values), exact, **options)[-1]
            np.testing.assert_allclose(*jax.tree.leaves(found[name]), expected, 0, 3e-6)
        for name in ("masked", "count"):
            common.assert_same_bits(found[name], weights[name][-1])

    def test_a_long_gap_between_samples_changes_no_bit(self):
        values = jnp.float32(np.random.default_rng(0).normal(size=(3001, 64)))
        decay = oe.schedules.power(0.1)

        def update(average, step):
            return oe.update_ema(average, values[step], decay, step=step, every=500), ()

        found = jax.lax.scan(update, values[0], jnp.arange(1, 3001))[0]
        common.assert_same_bits(
            found, common.follow(oe.power_ema(every=500), values)[-1]
        )

    def test_a_bfloat16_field_keeps_moving(self):
        def update(step, average):
            return oe.update_ema(average, jnp.bfloat16(2), 0.999, step=step)

        found = jax.lax.fori_loop(1, 1001, update, jnp.bfloat16(1))
        self.assertEqual(found.dtype, jnp.bfloat16)
        self.assertAlmostEqual(float(found), 2 - 0.999**1000, delta=0.02)

    def test_float64(self):
        self.enable_x64()
        values = np.random.default_rng(0).normal(size=(9, 3))
        average = values[0]
        for step in range(1, 9):
            average = oe.update_ema(average, values[step], 0.9, step=step, every=2)
        expected = common.reference(values, 0.9, every=2)[-1]
        np.testing.assert_allclose(average, expected, rtol=0, atol=1e-14)


class UpdateTest(common.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, with_pmap=True)
    @parameterized.parameters(
        ({}, [0.5, 1.25, 2.125, 3.0625]),
        ({"start_step": 3}, [1, 2, 2.5, 3.25]),
        ({"every": 2}, [0, 1.5, 1.5, 3.375]),
    )
    def test_the_manuals_table(self, options, expected):
        self.enter_context(jax.numpy_dtype_promotion("strict"))
        update = self.variant(
            lambda a, p, n: oe.update_ema(a, p, 0.5, step=n, **options)
        )
        average = jnp.zeros(())
        for step, value in enumerate(expected, 1):
            average = update(average, jnp.float32(step), jnp.int32(step))
            np.testing.assert_allclose(average, value, rtol=3e-7)

    @parameterized.product(step=[0, -1], every=[1, 3])
    def test_a_step_before_the_first_is_a_copy(self, step, every):
        update = jax.jit(functools.partial(oe.update_ema, every=every))
        self.assertEqual(update(jnp.zeros(()), jnp.ones(()), step=step), 1)

    def test_options_may_be_traced(self):
        def update(decay, every):
            return oe.update_ema(
                jnp.zeros(()), jnp.ones(()), decay, step=6, every=every
            )

        found = jax.vmap(update)(jnp.float32([0.5, 0.5, 0.75]), jnp.int32([3, 4, 1]))
        np.testing.assert_allclose(found, [1 - 0.5**3, 0, 0.25], rtol=1e-6)

    def test_outside_jit_it_compiles_only_at_first(self):
        def run(steps):
            for step in steps:
                decay = oe.schedules.ramp(0.9)
                oe.update_ema(jnp.zeros(2), jnp.ones(2), decay, step=step, every=2)

        run([1, 2])
        with self.assertNoLogs("jax"), jax.log_compiles():
            run([3, 4, 5, 6])

    def test_other_leaves_are_copies_in_the_averages_dtypes(self):
        def tree(value, dtype):
            return {
                "w": jnp.full(2, value, dtype),
                "frozen": jnp.full(2, value, dtype),
                "key": jax.random.key(value),
                "count": jnp.int32(value),
                "flag": bool(value),
            }

        average, params = tree(0, jnp.float32), tree(2, jnp.bfloat16)
        found = oe.update_ema(average, params, 0.5, step=1, mask="w")
        for name in ("w", "frozen", "count"):
            params[name].delete()  # What a donated step does.
        self.assertIs(found.pop("flag"), False)
        expected = tree(2, jnp.float32) | {"w": jnp.ones(2)}
        del expected["flag"]
        common.assert_same_bits(found, expected)

    def test_it_keeps_the_averages_containers_and_gaps(self):
        average = {"lora": (np.zeros(2, np.float32),), "base": None}
        params = {"lora": [jnp.ones(2)], "base": {"w": jnp.ones(9)}}
        found = oe.update_ema(average, params, 0.5, step=1)
        common.assert_same_bits(found, {"lora": (jnp.full(2, 0.5),), "base": None})

    def test_an_equinox_teacher_keeps_its_mode(self):
        layers = eqx.nn.Linear(1, 1, key=jax.random.PRNGKey(0)), eqx.nn.Dropout(0.5)
        student = eqx.nn.Sequential(layers)
        teacher = oe.update_ema(eqx.nn.inference_mode(student), student, step=1)
        self.assertTrue(teacher.layers[1].inference)

    def test_an_average_on_a_device_of_its_own(self):
        everywhere = NamedSharding(common.mesh_of((common.DEVICES,), ("x",)), P())
        params, step = jax.device_put((np.ones(2, "f"), np.int32(1)), everywhere)
        average = jax.device_put(np.zeros(2, "f"), jax.devices()[1])
        found = oe.update_ema(average, params, 0.5, step=step)
        self.assertEqual(
            (found.tolist(), found.devices()), ([0.5] * 2, average.devices())
        )

    def test_a_model_with_no_statistics(self):
        self.assertEqual(oe.update_ema({}, {}, step=1), {})

    @parameterized.product(axis_type=["Auto", "Explicit"], specs=[(0, 1), (1, 0)])
    def test_the_result_is_sharded_as_the_average_is(self, axis_type, specs):
        mesh = common.mesh_of((common.DEVICES,), ("x",), axis_type)
        own, other = (NamedSharding(mesh, (P("x"), P())[n]) for n in specs)
        average = jax.device_put({"w": np.zeros(8, "f"), "n": np.zeros(8, "i")}, own)
        params = jax.device_put({"w": np.ones(8, "f"), "n": np.ones(8, "i")}, other)
        update = functools.partial(oe.update_ema, decay=0.5, step=1)
        with common.set_mesh(mesh):
            results = [update(average, params)]
            if axis_type == "Explicit":
                results.append(jax.jit(update)(average, params))
        for found in results:
            self.assertEqual(
                (found["w"].tolist(), found["n"].tolist()), ([0.5] * 8, [1] * 8)
            )
            for leaf in found.values():
                self.assertTrue(leaf.sharding.is_equivalent_to(own, 1))

    @parameterized.product(jit=[False, True], every=[1, 2])
    def test_an_average_in_host_memory_stays_there(self, jit, every):
        features.require(features.OFFLOAD)
        average = [jax.device_put(jnp.zeros(2), jax.memory.Space.Host), jnp.zeros(2)]
        update = functools.partial(oe.update_ema, decay=0.5, step=2, every=every)
        found = (jax.jit(update) if jit else update)(average, [jnp.ones(2)] * 2)
        kinds = [x.sharding.memory_kind for x in found]
        self.assertEqual(kinds, ["pinned_host", "device"])
        np.testing.assert_allclose(found, 1 - 0.5**every, rtol=1e-6)


class NnxTest(common.TestCase):
    def setUp(self):
        super().setUp()
        features.require(features.NNX)
        self.old, self.model = models.MLP(seed=0), models.MLP(seed=1)
        self.model(models.BATCH)  # This moves the statistics and the RNG's count.

    def halfway(self, wrt):
        both = (models.arrays(x, wrt) for x in (self.old, self.model))
        return jax.tree.map(lambda a, b: (a + b) / 2, *both)

    @parameterized.parameters(False, True)
    def test_a_module_gives_a_new_module(self, jit):
        def update(average, model, optimizer):
            return oe.update_ema(average, model, 0.5, step=optimizer.step)

        optimizer = nnx.Optimizer(self.model, optax.sgd(1.0), wrt=nnx.Param)
        models.assign(optimizer.step, jnp.uint32(1))
        expected = self.halfway((nnx.Param, nnx.BatchStat))
        found = (nnx.jit(update) if jit else update)(self.old, self.model, optimizer)
        self.assertIsInstance(found, models.MLP)
        averaged = models.arrays(found, (nnx.Param, nnx.BatchStat))
        chex.assert_trees_all_close(averaged, expected, atol=1e-7)
        common.assert_same_bits(
            *(nnx.state(x, nnx.RngState) for x in (found, self.model))
        )
        chex.assert_trees_all_equal(
            models.arrays(self.old), models.arrays(models.MLP())
        )

    def test_a_state_of_the_params_follows_the_whole_model(self):
        average = nnx.state(self.old, nnx.Param)
        for params in (
            self.model,
            nnx.state(self.model),
            nnx.state(self.model, nnx.Param),
        ):
            found = oe.update_ema(average, params, 0.5, step=1)
            self.assertEqual(jax.tree.structure(found), jax.tree.structure(average))
            expected = list(self.halfway(nnx.Param).values())
            chex.assert_trees_all_close(jax.tree.leaves(found), expected, atol=1e-7)

    def test_a_variable_type_as_the_mask(self):
        found = oe.update_ema(self.old, self.model, 0.5, step=1, mask=nnx.Param)
        chex.assert_trees_all_close(
            models.arrays(found), self.halfway(nnx.Param), atol=1e-7
        )
        np.testing.assert_array_equal(found.bn.mean[...], self.model.bn.mean[...])

    def test_a_module_inside_a_tuple_is_averaged(self):
        (found,) = oe.update_ema((self.old,), (self.model,), 0.5, step=1)
        expected = self.halfway(nnx.Param)
        chex.assert_trees_all_close(models.arrays(found), expected, atol=1e-7)

    @parameterized.parameters(False, True)
    def test_a_variable_inside_a_dict_keeps_its_type(self, is_beside_a_module):
        old = {"alpha": nnx.Param(jnp.zeros(()))}
        new = {"alpha": nnx.Param(jnp.ones(()))}
        if is_beside_a_module:
            old["critics"] = (self.old,)
            new["critics"] = (self.model,)
        found = oe.update_ema(old, new, 0.5, step=1)["alpha"]
        self.assertEqual((type(found), found[...]), (nnx.Param, 0.5))

    def test_plain_dicts_follow_a_module(self):
        average = models.pure(nnx.state(self.old, nnx.Param))
        found = oe.update_ema(average, self.model, 0.5, step=1)
        expected = list(self.halfway(nnx.Param).values())
        chex.assert_trees_all_close(jax.tree.leaves(found), expected, atol=1e-7)

    def test_a_step_of_0_gives_a_copy_that_can_be_donated(self):
        teacher = oe.update_ema(self.model, self.model, step=0)
        for array in jax.tree.leaves(nnx.state(teacher, nnx.Not(nnx.RngKey))):
            array.delete()
        self.assertTrue(np.isfinite(self.model(models.BATCH)).all())

    def test_ties_survive(self):
        found = oe.update_ema(models.Tied(), models.Tied(), step=1)
        self.assertIs(found.head.kernel, found.embed.kernel)


ONES = {"a": {"w": jnp.ones((2, 3))}, "n": jnp.int32(1)}


class ErrorsTest(common.TestCase):
    @parameterized.parameters(
        ({"step": -1}, r"`step` must be an integer in \[0, .*got -1"),
        ({"step": np.int32(-2)}, "`step`.*got -2"),
        ({"step": 1.0}, "`step` must be an integer.*got 1.0"),
        ({"step": None}, "`step` must be an integer.*got None"),
        ({"step": np.ones((9, 9), int)}, r"`step`.*the shape \(9, 9\)"),
        ({"decay": 1.5}, r"`decay` must be in \[0, 1\]; got 1.5"),
        ({"decay": ONES}, "`decay` must be a number"),
        ({"decay": lambda count: 2.0}, r"decay\(count\).*got 2"),
        ({"every": 0}, "`every`.*got 0"),
        ({"start_step": -1}, "`start_step`.*got -1"),
        ({"mask": "b"}, "mask 'b' selects no"),
        ({"average": None}, "`average` holds no array.*copy"),
        ({"average": {"t": 0.0}, "params": {"t": 1.0}}, "'t' is a Python float"),
        ({"params": None}, "Only `average` has 'a/w'"),
        (
            {"params": {"params": ONES}},
            "`average` has 'a/w'.*`params` has 'params/a/w'",
        ),
        ({"params": ONES | {"new": jnp.ones(1)}}, "Only `params` has 'new'"),
        ({"params": {"a": ONES["a"]}}, "Only `average` has 'n'"),
        ({"params": ONES | {"a": {"w": jnp.ones(3)}}}, r"'a/w' has .*\(2, 3\).*\(3,\)"),
        (
            {"params": ONES | {"n": jnp.ones(())}},
            "'n' is not a floating-point array in",
        ),
        ({"params": ONES | {"a": {"w": jnp.ones((2, 3), "F")}}}, "'a/w' is .* complex"),
        (
            {"average": ONES | {"a": {"w": jnp.ones((2, 3), jnp.float8_e5m2)}}},
            "'a/w' is float8_e5m2.*float32",
        ),
    )
    def test_one_line_names_the_path_or_the_value(self, change, message):
        arguments = {"average": ONES, "params": ONES, "step": 1} | change
        with self.assertRaisesRegex((TypeError, ValueError), rf"\A.*{message}.*\Z"):
            oe.update_ema(**arguments)


if __name__ == "__main__":
    absltest.main()
