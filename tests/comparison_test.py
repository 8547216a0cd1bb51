"""The cells of the README's table that no benchmark measures."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import nnx

import optax_ema_ext as oe
from tests import common

DECAY, STEPS = 0.999, 1000


def repeat(step, state):
    step = jax.jit(step)
    for _ in range(STEPS):
        state = step(state)
    return state


# Each starts an average at `start`, and then shows it `live` on every step.


def ours(start, live):
    tx = oe.ema_params(DECAY)
    state = repeat(lambda state: tx.update(None, state, live)[1], tx.init(start))
    return oe.get_ema(state, live)


def in_a_field(start, live):
    def step(state):
        count, average = state
        return count + 1, oe.update_ema(average, live, DECAY, step=count + 1)

    return repeat(step, (0, start))[1]


def by_hand(start, live):
    average = start.astype(jnp.float32)
    return repeat(lambda a: a + (1 - DECAY) * (live - a), average)


def incremental_update(start, live):
    return repeat(lambda a: optax.incremental_update(live, a, 1 - DECAY), start)


def nnx_ema(start, live):
    ema = nnx.EMA(nnx.Dict(w=nnx.Param(start)), DECAY)
    model = nnx.Dict(w=nnx.Param(live))
    for _ in range(STEPS):
        ema.update(model)
    return ema.apply_to(model).w[...]


class ComparisonTest(common.TestCase):
    @parameterized.parameters(
        (ours, 2), (by_hand, 2 - DECAY**STEPS), (incremental_update, 1), (nnx_ema, 1)
    )
    def test_bfloat16_weights(self, average, expected):
        result = average(jnp.bfloat16([1]), jnp.bfloat16([2]))
        np.testing.assert_allclose(np.float32(result), expected, rtol=1e-4)

    @parameterized.parameters(incremental_update, nnx_ema)
    def test_a_float32_average_of_bfloat16_weights_moves(self, average):
        result = average(jnp.float32([1]), jnp.bfloat16([2]))
        np.testing.assert_allclose(result, 2 - DECAY**STEPS, rtol=5e-3)

    @parameterized.parameters(
        (ours, 0),
        (in_a_field, 0.37),
        (by_hand, 0.37),
        (incremental_update, 0.37),
        (nnx_ema, 0.37),
    )
    def test_the_share_of_the_initial_weights(self, average, expected):
        result = average(jnp.float32([1]), jnp.float32([0]))
        np.testing.assert_allclose(result, expected, atol=0.005)

    @parameterized.parameters(by_hand, incremental_update)
    def test_an_integer_becomes_a_float(self, average):
        self.assertEqual(average(jnp.int32([1]), jnp.int32([2])).dtype, jnp.float32)

    def test_we_keep_an_integer(self):
        live = {"count": jnp.int32(2), "w": jnp.ones(1)}
        common.assert_same_bits(ours(live | {"count": jnp.int32(1)}, live), live)

    def test_nnx_ema_needs_a_filter_for_an_integer(self):
        def count_after_an_update(**options):
            model = nnx.Dict(w=nnx.Param(jnp.ones(1)), count=nnx.Variable(jnp.int32(1)))
            ema = nnx.EMA(model, DECAY, **options)
            model.count[...] = jnp.int32(2)
            with common.caught_warnings():
                ema.update(model)
            return ema.apply_to(model).count[...].item()

        self.assertNotEqual(count_after_an_update(), 2)
        self.assertEqual(count_after_an_update(only=nnx.Param), 2)


if __name__ == "__main__":
    absltest.main()
