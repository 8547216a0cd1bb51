"""Each schedule against its published formula, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common

S = oe.schedules
LONG = 10_010_000

each_schedule = common.named(
    half_life=(S.half_life(5e6), lambda n: 0.5 ** (1 / 5e6)),
    half_life_ramp=(S.half_life(4e5, 0.05), lambda n: 0.5 ** (1 / min(4e5, 0.05 * n))),
    ramp=(S.ramp(0.99), lambda n: min(0.99, (1 + n) / (10 + n))),
    ramp_uncapped=(S.ramp(1), lambda n: (1 + n) / (10 + n)),
    inverse_power=(S.inverse_power(0.9999), lambda n: min(0.9999, 1 - n ** (-2 / 3))),
    inverse_power_options=(
        S.inverse_power(1.0, 3.0, 0.9),
        lambda n: 1 - (1 + (n - 1) / 3) ** -0.9,
    ),
    cosine=(
        S.cosine(0.99, LONG),
        lambda n: 1 - 0.01 * (1 + np.cos(np.pi * (n - 1) / LONG)) / 2,
    ),
    cosine_held=(
        S.cosine(0.5, 100, 0.9999),
        lambda n: 0.9999 - 0.4999 * (1 + np.cos(np.pi * min(n - 1, 100) / 100)) / 2,
    ),
    power=(S.power(0.05), lambda n: (1 - 1 / n) ** 17.972199),
    polynomial=(S.polynomial(), lambda n: 1 - 9 / (n + 8)),
    uniform=(S.uniform(), lambda n: 1 - 1 / n),
)


class SchedulesTest(common.TestCase):
    @each_schedule
    def test_is_a_plain_optax_schedule(self, schedule, formula):
        counts = [0, 1, 2, 9, 50, 999, 10**7]
        expected = [formula(count + 1) for count in counts]
        np.testing.assert_allclose(list(map(schedule, counts)), expected, atol=2e-7)
        found = jax.jit(schedule)(jnp.asarray(counts))
        np.testing.assert_allclose(found, expected, atol=2e-7)

    @each_schedule
    def test_the_rate_is_accurate_at_step_ten_million(self, schedule, formula):
        tx = oe.ema_params(schedule, debias=False)
        state = tx.init(jnp.zeros(()))._replace(ema_step=jnp.uint32(10**7 - 1))
        rate = oe.get_ema(jax.jit(tx.update)(None, state, jnp.ones(()))[1])
        np.testing.assert_allclose(rate, 1 - formula(10**7), rtol=1e-5)

    @parameterized.parameters((0.05, 16.972199), (0.1, 6.937204), (12**-0.5, 0))
    def test_published_exponents(self, sigma_rel, gamma):
        self.assertAlmostEqual(S.sigma_rel_to_gamma(sigma_rel), gamma, 6)
        self.assertAlmostEqual(S.gamma_to_sigma_rel(gamma), sigma_rel, 7)

    def test_width_and_exponent_are_inverses(self):
        for width in np.geomspace(1e-5, 0.288675, 30):
            found = S.gamma_to_sigma_rel(S.sigma_rel_to_gamma(width))
            np.testing.assert_allclose(found, width, rtol=1e-12)

    @parameterized.parameters(1, 10)
    def test_power_ema_has_the_width_it_is_asked_for(self, every):
        t = np.arange(2001) / 2000
        values = jnp.float32(np.stack([t - 1, (t - 1) ** 2], axis=1))
        mean, square = common.follow(oe.power_ema(0.05, every=every), values)[-1]
        np.testing.assert_allclose(np.sqrt(square - mean**2), 0.05, rtol=2e-3)

    def test_rescaling_keeps_the_window_in_examples(self):
        self.assertAlmostEqual(S.rescale_decay(0.99, 4) ** 25, 0.99**100, 12)


if __name__ == "__main__":
    absltest.main()
