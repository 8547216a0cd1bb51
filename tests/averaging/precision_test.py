"""The average is exact, and never stalls."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common


def chase(tx, start, target, steps):
    """The stored average after `steps` samples of a constant `target`."""

    def body(_, state):
        return tx.update(None, state, target)[1]

    state = jax.lax.fori_loop(0, steps, body, tx.init(start))
    return np.asarray(oe.get_ema(state))


def plain(decay, **options):
    return oe.ema_params(decay, debias=False, **options)


class PrecisionTest(common.OptimizedTestCase):
    @parameterized.parameters(jnp.bfloat16, jnp.float16)
    def test_narrow_weights_get_a_float32_average(self, dtype):
        one = jnp.ones((), dtype)
        average = chase(plain(0.999), one, 2 * one, 1000)
        self.assertEqual(average.dtype, jnp.float32)
        np.testing.assert_allclose(average, 2 - 0.999**1000, rtol=2e-6)

    @parameterized.parameters(np.float64, np.complex128)
    def test_wide_leaves_keep_their_width(self, dtype):
        self.enable_x64()
        values = np.random.default_rng(0).normal(size=(40, 6)).view(dtype)
        averages = common.follow(oe.ema_params(0.9, every=2), jnp.asarray(values))
        self.assertEqual(averages.dtype, dtype)
        expected = common.reference(values, 0.9, debias=True, every=2)
        np.testing.assert_allclose(averages, expected, atol=1e-14, rtol=0)

    def test_float32_state_stays_float32_in_64_bit_mode(self):
        self.enable_x64()
        averages = common.follow(oe.swa(), jnp.arange(4, dtype=jnp.float32))
        self.assertEqual(averages.dtype, jnp.float32)
        np.testing.assert_allclose(averages, [1, 1.5, 2], rtol=2e-7)

    @parameterized.parameters(jnp.bfloat16, jnp.float16, jnp.float32)
    def test_averages_the_weights_as_stored_under_jit(self, dtype):
        params, grad = jnp.asarray(
            np.random.default_rng(0).normal(size=(2, 999)), dtype
        )
        tx = optax.chain(optax.adam(0.01, eps=1e-3), plain(0.0))
        state, params = jax.jit(lambda p, g: common.train(tx, p, [g]))(params, grad)
        np.testing.assert_array_equal(oe.get_ema(state), params.astype(jnp.float32))

    @parameterized.parameters(jnp.float32, jnp.bfloat16, jnp.float16)
    def test_a_constant_reads_back_bit_for_bit(self, dtype):
        weights = jnp.asarray([1.3, 1.0, -2.0, 0.0, -0.0, 3e-7, -np.inf, np.inf], dtype)
        tx = oe.ema_params(0.9999, accumulator_dtype=dtype)
        common.assert_same_bits(chase(tx, weights, weights, 50_000), weights)

    @common.named(
        decay=(plain(0.9999), lambda n: 1e-4 * 0.9999 ** np.arange(n)[::-1], 0.003),
        mean=(oe.swa(), lambda n: np.full(n, 1 / n), 0.002),
    )
    def test_a_long_window_follows_a_slow_walk(self, tx, profile, bound):
        steps = np.random.default_rng(0).normal(size=(300_000, 16))
        walk = np.float32(1.3 + 1e-5 * np.cumsum(steps, axis=0))
        exact = profile(len(walk) - 1) @ walk[1:].astype(np.float64)
        error = np.asarray(common.follow(tx, jnp.asarray(walk))[-1]) - exact
        self.assertLess(np.linalg.norm(error) / np.linalg.norm(walk[-1] - exact), bound)

    @parameterized.product(
        dtype=[jnp.float32, jnp.bfloat16, jnp.float16], rate=[1e-3, 1e-6]
    )
    def test_steps_far_below_an_ulp_add_up_and_cross_powers_of_two(self, dtype, rate):
        ulp = float(jnp.finfo(dtype).eps)
        start = 1 + ulp * np.array([-2, 0, 0, 2, 40])
        target = 1 + ulp * np.array([8, 8, -8, -8, 44])
        start, target = np.r_[start, -start], np.r_[target, -target]
        tx = plain(1 - rate, accumulator_dtype=dtype)
        found = chase(
            tx, jnp.asarray(start, dtype), jnp.asarray(target, dtype), int(1 / rate)
        )
        expected = target + (start - target) / np.e
        np.testing.assert_allclose(np.float64(found), expected, atol=1.5 * ulp, rtol=0)

    def test_float16_subnormals_move(self):
        tx = plain(0.999, accumulator_dtype=jnp.float16)
        target = jnp.float16([100, -100]) * 2.0**-24
        found = chase(tx, jnp.zeros_like(target), target, 1000)
        np.testing.assert_allclose(np.float64(found) * 2**24, [63.2, -63.2], atol=2)

    @parameterized.parameters(jnp.float32, jnp.bfloat16, jnp.float16)
    def test_nan_weights_show_in_the_average(self, dtype):
        nans = np.uint32([0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
        tx = plain(0.5, accumulator_dtype=dtype)
        self.assertTrue(np.isnan(np.float32(chase(tx, jnp.ones(3), nans, 3))).all())

    @parameterized.product(
        bad=[np.inf, -np.inf, np.nan], dtype=[jnp.float32, jnp.bfloat16, jnp.float16]
    )
    def test_the_average_restarts_after_a_non_finite_weight(self, bad, dtype):
        values = jnp.float32([1, 1, bad, bad, 2, 4])
        found = common.follow(plain(0.75, accumulator_dtype=dtype), values)
        np.testing.assert_array_equal(np.float32(found), [1, bad, bad, 2, 2.5])

    def test_float16_storage_recovers_from_an_overflow(self):
        tx = oe.ema_params(0.9, accumulator_dtype=jnp.float16)
        found = common.follow(tx, jnp.float32([1, 7e4, 7e4, 7e4, 1, 1]))
        np.testing.assert_array_equal(found, [np.inf] * 3 + [1, 1])

    @parameterized.parameters(jnp.bfloat16, jnp.float16)
    def test_half_width_storage_uses_every_sample(self, dtype):
        noise = np.random.default_rng(0).standard_normal((50_001, 512), np.float32)
        tx = oe.swa(accumulator_dtype=dtype)
        state, _ = jax.lax.scan(  # Not `follow`: XLA stacks bfloat16 in quadratic time.
            lambda state, x: tx.update(None, state, x)[::-1],
            tx.init(noise[0]),
            noise[1:],
        )
        left = np.linalg.norm(np.float64(oe.get_ema(state)))
        self.assertLess(left / np.linalg.norm(noise[1:].mean(0, np.float64)), 1.2)

    @parameterized.parameters(10_000, 5001)
    def test_resuming_with_a_later_start_debiases_afresh(self, start):
        def run(tx, state, first, last):
            def body(n, state):
                return tx.update(None, state, jnp.float32(n))[1]

            return jax.lax.fori_loop(first, last + 1, body, state)

        early, late = (oe.ema_params(0.999, start_step=x) for x in (0, start))
        state = run(early, early.init(jnp.zeros(())), 1, 5000)
        steps = np.arange(start, start + 1001)
        expected = np.average(steps, weights=0.999 ** (steps[-1] - steps))
        found = oe.get_ema(run(late, state, 5001, steps[-1]))
        np.testing.assert_allclose(found, expected, rtol=2e-6)

    def test_eager_updates_raise_no_false_alarm(self):
        for tx in (
            oe.ema_params(0.0, start_step=2),
            oe.power_ema(every=2),
            oe.swa(),
            oe.compat.objax(0.0, debias=True),
            oe.compat.ema_pytorch(),
        ):
            with jax.debug_infs(True), jax.debug_nans(True):
                state = common.climb(tx, jnp.zeros(2), 2)[0]
            self.assertEqual(oe.ema_info(state).step, 2)

    def test_rate_one_copies_exactly(self):
        start, target = jnp.float32([1e8, np.nan, np.inf]), jnp.ones(3)
        np.testing.assert_array_equal(chase(plain(0.0), start, target, 1), target)
        np.testing.assert_array_equal(chase(oe.ema_params(), start, target, 1), target)

    @parameterized.product(
        debias=[True, False], every=[1, 2], dtype=[jnp.float32, jnp.bfloat16]
    )
    def test_decay_one_holds(self, debias, every, dtype):
        start = jnp.asarray([1.0, -0.5, 1.3, 2.0], dtype)
        target = jnp.asarray([0.0, 3.0, np.nan, np.inf], dtype)
        tx = oe.ema_params(1.0, debias=debias, every=every, accumulator_dtype=dtype)
        common.assert_same_bits(chase(tx, start, target, 100), start)

    @parameterized.parameters(10**6, 10**7)
    def test_the_rate_keeps_its_digits_late_in_a_run(self, n):
        tx = oe.power_ema(0.1)
        state = tx.init(jnp.zeros(()))._replace(ema_step=jnp.uint32(n - 1))
        average = oe.get_ema(tx.update(None, state, jnp.ones(()))[1])
        np.testing.assert_allclose(average, 1 - (1 - 1 / n) ** 7.937204, rtol=2e-6)

    @parameterized.parameters((0.9999, 200_000), (0.999999, 1_000_000))
    def test_the_debias_weight_does_not_drift(self, decay, n):
        tx, zero = oe.ema_params(decay), jnp.zeros(())
        state = jax.lax.fori_loop(
            1, n, lambda _, s: tx.update(None, s, zero)[1], tx.init(zero)
        )
        newest = oe.get_ema(tx.update(None, state, zero + 1)[1])
        np.testing.assert_allclose(newest, (1 - decay) / (1 - decay**n), rtol=2e-6)


class InjectTest(common.OptimizedTestCase):
    def test_a_bfloat16_decay_is_refused(self):
        params = jnp.zeros((), jnp.bfloat16)
        for init in (lambda tx: tx.init, lambda tx: jax.jit(tx.init)):
            with self.assertRaisesRegex(ValueError, r"hyperparam_dtype=jnp\.float32"):
                init(optax.inject_hyperparams(oe.ema_params)(0.999))(params)
        inject = optax.inject_hyperparams(oe.ema_params, hyperparam_dtype=jnp.float32)
        average = chase(inject(0.999, debias=False), params + 1, params + 2, 1000)
        np.testing.assert_allclose(average, 1.6323, atol=1e-4)

    @common.named(
        ema_params=(oe.ema_params, {"decay": 0.5, "start_step": 2, "every": 2}),
        dynamic_ema=(oe.dynamic_ema, {"start_step": 1}),
        masked_ema=(oe.masked_ema, {"decay": 0.5, "mask": "**"}),
        power_ema=(oe.power_ema, {"sigma_rel": 0.2, "every": 2}),
        swa=(oe.swa, {"start_step": 3}),
        objax=(oe.compat.objax, {"momentum": 0.5, "debias": True}),
        model_garden=(oe.compat.model_garden, {"start_step": 2}),
        polyak=(oe.compat.polyak, {"polyak": 0.5}),
        timm=(oe.compat.timm, {"use_warmup": True}),
        diffusers=(oe.compat.diffusers, {"update_after_step": 2}),
        ema_pytorch=(
            oe.compat.ema_pytorch,
            {"update_after_step": 1, "update_every": 2},
        ),
    )
    def test_traced_arguments_give_the_same_average(self, factory, arguments):
        injected = optax.inject_hyperparams(factory)(**arguments)
        found, expected = (
            common.follow(tx, jnp.arange(9.0))
            for tx in (injected, factory(**arguments))
        )
        np.testing.assert_allclose(found, expected, rtol=1e-5)

    def test_the_decay_can_change_mid_run(self):
        tx = common.with_sgd(optax.inject_hyperparams(oe.ema_params)(0.5, debias=False))
        state, params = common.climb(tx, jnp.zeros(()), 2)
        state[1].hyperparams["decay"] = jnp.float32(0.75)
        state, params = common.climb(tx, params, 1, state)
        self.assertEqual(oe.get_ema(state), 0.75 * 1.25 + 0.25 * 3)

    def test_an_injected_schedule_counts_from_step_0(self):
        tx = optax.inject_hyperparams(oe.ema_params)(lambda c: c / 10, start_step=3)
        state, _ = common.climb(tx, jnp.zeros(()), 3)
        np.testing.assert_allclose(oe.ema_info(state).decay, 0.2, atol=1e-6)

    @parameterized.parameters(
        {"accumulator_dtype": jnp.bfloat16}, {"mask": lambda params: params >= 0}
    )
    def test_callables_go_in_static_args(self, **option):
        params = jnp.zeros(())
        static = optax.inject_hyperparams(oe.ema_params, static_args=tuple(option))
        self.assertEqual(chase(static(**option), params, params + 1, 1), 1)
        if "accumulator_dtype" in option:
            with self.assertRaisesRegex(TypeError, "static_args"):
                optax.inject_hyperparams(oe.ema_params)(**option).init(params)


if __name__ == "__main__":
    absltest.main()
