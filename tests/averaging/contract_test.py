"""What every averager must do, under every JAX transformation."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common

STEPS = 12


def ramp(k):
    return (1 + k) / (10 + k)


def warm(k):
    return 1 - (1 + k) ** (-2 / 3)


def by_ema_pytorch(count):
    return 1.0 if count % 3 else min(warm(max(count - 2, 0)), 0.9)


# Each: the transform, the reference's decay, and the reference's options.
each_averager = common.named(
    ema_params=(oe.ema_params(0.9), 0.9, {"debias": True}),
    ema_params_options=(
        oe.ema_params(0.8, debias=False, start_step=3, every=2),
        0.8,
        {"start_step": 3, "every": 2},
    ),
    ema_params_schedule=(
        oe.ema_params(optax.linear_schedule(0.5, 1.0, 8)),
        lambda count: 0.5 + min(count, 8) / 16,
        {"debias": True},
    ),
    dynamic_ema=(oe.dynamic_ema(0.5), lambda count: min(0.5, ramp(count + 1)), {}),
    masked_ema=(oe.masked_ema(0.9, "w"), 0.9, {"debias": True}),
    power_ema=(oe.power_ema(0.1), lambda c: (c / (c + 1)) ** 7.937204, {}),
    swa=(
        oe.swa(start_step=2, every=3),
        lambda c: c / (c + 1),
        {"start_step": 2, "every": 3},
    ),
    objax=(oe.compat.objax(0.9), 0.9, {"zero": True}),
    model_garden=(oe.compat.model_garden(0.9, 3), ramp, {"start_step": 3}),
    polyak=(oe.compat.polyak(0.7), 0.7, {"zero": True}),
    timm=(oe.compat.timm(0.7, use_warmup=True), lambda c: min(warm(c), 0.7), {}),
    diffusers=(oe.compat.diffusers(), lambda c: ramp(c) if c else 0.0, {}),
    ema_pytorch=(oe.compat.ema_pytorch(0.9, 2, 3), by_ema_pytorch, {}),
)


def problem():
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(2, 3)), "b": rng.normal(size=3)}
    grads = {k: rng.normal(size=(STEPS, *v.shape)) for k, v in params.items()}
    thetas = params["w"] - np.cumsum([0 * params["w"], *grads["w"]], axis=0)
    return *jax.tree.map(np.float32, (params, grads)), thetas


def step(tx, carry, grad):
    state, params = carry
    updates, state = tx.update(grad, state, params, unknown_extra=1)
    params = optax.apply_updates(params, updates)
    return (state, params), oe.get_ema(state, params)["w"]


def scan(tx, params, grads, state=None):
    state = tx.init(params) if state is None else state
    return jax.lax.scan(functools.partial(step, tx), (state, params), grads)


class ContractTest(common.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.numpy_dtype_promotion("strict"))
        self.enter_context(jax.numpy_rank_promotion("raise"))

    @chex.variants(with_jit=True, without_jit=True, with_device=True, with_pmap=True)
    @each_averager
    def test_matches_reference(self, averager, decay, options):
        params, grads, thetas = problem()
        tx = common.with_sgd(averager)
        carry = self.variant(tx.init)(params), params
        advance = self.variant(functools.partial(step, tx))
        for n, expected in enumerate(common.reference(thetas, decay, **options)):
            carry, average = advance(carry, {k: v[n] for k, v in grads.items()})
            np.testing.assert_allclose(average, expected, atol=3e-6)

    @each_averager
    def test_vmap_and_scan(self, averager, decay, options):
        params, grads, thetas = problem()
        both = jax.tree.map(lambda x: np.stack([x, -2 * x]), (params, grads))
        run = functools.partial(scan, common.with_sgd(averager))
        expected = common.reference(thetas, decay, **options)
        np.testing.assert_allclose(
            jax.vmap(run)(*both)[1], [expected, -2 * expected], atol=6e-6
        )

    @each_averager
    def test_replicas_agree(self, averager, decay, options):
        params, grads, thetas = problem()
        shares = np.float32([0.5, 1.5, -1, 3])

        @functools.partial(jax.pmap, axis_name="d")
        def run(share):
            mean = jax.tree.map(lambda g: jax.lax.pmean(g * share, "d"), grads)
            return scan(common.with_sgd(averager), params, mean)[1]

        result = run(shares)
        self.assertLen(result.sharding.device_set, common.DEVICES)
        result = np.asarray(result)
        np.testing.assert_array_equal(result, [result[0]] * common.DEVICES)
        expected = common.reference(thetas, decay, **options)
        np.testing.assert_allclose(result[0], expected, atol=3e-6)

    @each_averager
    def test_passes_updates_through(self, averager, *_):
        params, _, _ = problem()
        self.assertIsInstance(averager, optax.GradientTransformationExtraArgs)
        self.assertIs(averager.update(params, averager.init(params), params)[0], params)

    @each_averager
    def test_resumes_exactly(self, averager, *_):
        params, grads, _ = problem()
        run = jax.jit(functools.partial(scan, common.with_sgd(averager)))
        parts = [{k: v[s] for k, v in grads.items()} for s in (np.s_[:5], np.s_[5:])]
        state, middle = jax.device_get(run(params, parts[0])[0])
        common.assert_same_bits(run(middle, parts[1], state)[0], run(params, grads)[0])

    @each_averager
    def test_types_are_final_at_init(self, averager, *_):
        params = {"w": jnp.ones(2, jnp.bfloat16), "weak": jnp.asarray(1.0)}
        before = jax.eval_shape(averager.init, params)
        after = jax.eval_shape(averager.update, params, before, params)[1]
        self.assertEqual(*(jax.tree.flatten(x) for x in (before, after)))
        state = averager.update(params, averager.init(params), params)[1]
        self.assertFalse(any(x.weak_type for x in jax.tree.leaves(state)))


class WorkedExampleTest(common.TestCase):
    @parameterized.parameters(
        ({}, [1, 5 / 3, 17 / 7, 49 / 15]),
        ({"every": 2}, [0, 2, 2, 3.6]),
        ({"debias": False}, [0.5, 1.25, 2.125, 3.0625]),
        ({"debias": False, "start_step": 3}, [1, 2, 2.5, 3.25]),
        ({"debias": False, "every": 2}, [0, 1.5, 1.5, 3.375]),
        ({"start_step": 3, "every": 2}, [1, 2, 2, 4]),
    )
    def test_decay_one_half(self, options, expected):
        averages = common.follow(oe.ema_params(0.5, **options), jnp.arange(5.0))
        np.testing.assert_allclose(averages, expected, rtol=3e-7)

    @parameterized.parameters((0, 2 / 11), (1, 1 / 10))
    def test_dynamic_ema_tells_start_step_0_from_1(self, start_step, decay):
        averages = common.follow(oe.dynamic_ema(start_step=start_step), jnp.arange(2.0))
        np.testing.assert_allclose(averages, [1 - decay], rtol=3e-7)

    @parameterized.product(dtype=[jnp.float32, jnp.bfloat16], every=[1, 3])
    def test_training_is_unchanged_bit_for_bit(self, dtype, every):
        params, grads = jax.tree.map(
            lambda x: jnp.asarray(np.repeat(x, 100, -1), dtype), problem()[:2]
        )

        def run(*averagers):
            tx = optax.chain(optax.adamw(0.01), *averagers)
            one = jax.jit(lambda s, p, g: common.train(tx, p, [g], s))
            state, p = tx.init(params), params
            for n in range(STEPS):
                state, p = one(state, p, {k: v[n] for k, v in grads.items()})
            return state[0], p

        common.assert_same_bits(run(oe.ema_params(every=every)), run())


class PropertyTest(common.TestCase):
    @parameterized.parameters(range(24))
    def test_random_options_dtypes_and_trees(self, seed):
        rng = np.random.default_rng(seed)

        def pick(*choices):
            return choices[rng.integers(len(choices))]

        def draw(depth):
            if depth == 0 or rng.random() < 0.3:
                shape = (STEPS + 1, *rng.integers(1, 4, rng.integers(3)))
                dtype = pick(jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64, int)
                values = rng.normal(size=shape)
                if dtype is jnp.complex64:
                    values = values + 1j * rng.normal(size=shape)
                return jnp.asarray(values.astype(dtype))
            parts = [draw(depth - 1) for _ in range(rng.integers(1, 3))]
            return pick(list, tuple, lambda x: dict(zip("ab", x, strict=False)))(parts)

        values = {"always": jnp.float32(rng.normal(size=STEPS + 1)), "rest": draw(2)}
        mask = jax.tree.map(lambda _: rng.random() < 0.7, values) | {"always": True}
        table = rng.choice([0, 1, 0.5, 0.9, 0.99], STEPS)
        decay, exact = pick(
            (0.9, 0.9), (0, 0), (1, 1), (lambda c: jnp.float32(table)[c], table.item)
        )
        options = {
            "debias": pick(True, False),
            "start_step": pick(0, 1, 2, 7),
            "every": pick(1, 1, 2, 5),
        }
        storage = pick(None, None, jnp.bfloat16, jnp.float16)
        tx = oe.ema_params(decay, mask=mask, accumulator_dtype=storage, **options)

        def one(state, value):
            state = tx.update(None, state, value)[1]
            return state, oe.get_ema(state)

        start = tx.init(jax.tree.map(lambda x: x[0], values))
        found = jax.lax.scan(one, start, jax.tree.map(lambda x: x[1:], values))[1]

        def check(value, selected, average):
            if not selected or value.dtype == jnp.int32:
                return self.assertIsNone(average)
            is_complex = value.dtype == jnp.complex64
            dtype = value.dtype if is_complex else storage or jnp.float32
            self.assertEqual(average.dtype, dtype)
            np.testing.assert_allclose(
                np.asarray(average).astype(complex),
                common.reference(value, exact, **options),
                atol=max(2e-6, 4 * float(jnp.finfo(dtype).eps)),
            )

        jax.tree.map(check, values, mask, found)


if __name__ == "__main__":
    absltest.main()
