"""Averagers inside and around optax's wrappers."""

import jax
import jax.numpy as jnp
import optax
from absl.testing import absltest
from flax import nnx

import optax_ema_ext as oe
from tests import common
from tests.common import half, with_sgd

SGD = optax.sgd(1.0)
PARAMS = {"a": jnp.zeros(()), "b": jnp.zeros(())}
ONLY_A, ONLY_B = {"a": True, "b": False}, {"a": False, "b": True}


def groups(a, b):
    return optax.multi_transform({"a": a, "b": b}, {"a": "a", "b": "b"})


def accumulate(tx):
    return optax.MultiSteps(tx, 2).gradient_transformation()


class PlacementTest(common.TestCase):
    @common.named(
        chain=with_sgd(half()),
        nested=optax.chain(optax.clip(9.0), with_sgd(optax.chain(half()))),
        named_chain=optax.named_chain(("z", SGD), ("a", half())),
        after_groups=optax.chain(groups(SGD, SGD), half()),
        in_groups=groups(with_sgd(half()), with_sgd(half())),
        in_one_group=groups(with_sgd(half()), SGD),
        masked=with_sgd(optax.masked(half(), ONLY_A)),
        masked_chains=optax.chain(
            optax.masked(with_sgd(half()), ONLY_A), optax.masked(SGD, ONLY_B)
        ),
        injected=optax.inject_hyperparams(lambda lr: with_sgd(half()))(1.0),
        before_other_averagers=with_sgd(
            half(),
            oe.swa(name="mean"),
            optax.inject_hyperparams(oe.ema_params)(name="slow"),
            groups(oe.swa(name="part"), optax.identity()),
        ),
        after_conditionally_transform=with_sgd(
            optax.conditionally_transform(optax.clip(9.0), lambda n: n > 0), half()
        ),
    )
    def test_right_placements_are_read_silently(self, tx):
        state, params = common.climb(tx, PARAMS, 2)
        self.assertEqual(oe.get_ema(state, params)["a"], 1.25)
        self.assertEqual(oe.ema_info(state), (2, 0.5))
        self.assertEqual(oe.get_ema(self.through_orbax(state), params)["a"], 1.25)
        swapped, averaged = oe.swap_ema(state, params)
        self.assertEqual(averaged["a"], 1.25)
        common.assert_same_bits(oe.swap_ema(swapped, averaged), (state, params))
        self.assertEqual(oe.get_ema(oe.reset_ema(state, params))["a"], 2)

    @common.named(
        optimizer=optax.chain(half(), SGD),
        nested=optax.chain(optax.chain(half()), optax.adam(1.0)),
        named_chain=optax.named_chain(("z", half()), ("a", SGD)),
        plateau=with_sgd(half(), optax.contrib.reduce_on_plateau()),
        groups=optax.chain(half(), groups(SGD, SGD)),
        inside_group=groups(optax.chain(half(), SGD), SGD),
        other_averager=optax.chain(half(), with_sgd(oe.swa(name="mean"))),
    )
    def test_too_early(self, tx):
        with self.assertWarnsRegex(oe.PlacementWarning, "Put it last") as caught:
            oe.get_ema(tx.init(PARAMS), PARAMS)
        self.assertEqual(caught.filename, __file__)

    @common.named(
        MultiSteps=(accumulate, [-1] * 4),
        apply_if_finite=(lambda tx: optax.apply_if_finite(tx, 9), [-1, jnp.nan, -1]),
        conditionally_mask=(
            lambda tx: optax.conditionally_mask(tx, lambda n: n != 1),
            [-1, jnp.nan, -1],
        ),
    )
    def test_skipped_steps_count_only_outside(self, wrap, grads):
        grads, start = jnp.float32(grads), jnp.zeros(())
        inside = common.train(wrap(with_sgd(half())), start, grads)
        self.assertEqual(oe.get_ema(*inside), 1.25)
        outside = common.train(optax.chain(wrap(SGD), half()), start, grads)
        with self.assertWarnsRegex(oe.PlacementWarning, "Put it inside"):
            self.assertEqual(oe.get_ema(*outside), 1.375)

    def test_after_apply_every(self):
        state = with_sgd(optax.apply_every(2), half()).init(PARAMS)
        with self.assertWarnsRegex(oe.PlacementWarning, "Use optax.MultiSteps"):
            oe.get_ema(state)

    def test_inside_lookahead_and_schedule_free(self):
        synced = optax.LookaheadParams.init_synced(PARAMS)
        for state in (
            optax.lookahead(with_sgd(half()), 2, 0.5).init(synced),
            optax.contrib.schedule_free(with_sgd(half()), 1.0).init(PARAMS),
        ):
            with self.assertWarnsRegex(oe.PlacementWarning, "Put it after"):
                oe.get_ema(state, PARAMS)

    def test_inside_flatten(self):
        state, params = common.climb(optax.flatten(with_sgd(half())), PARAMS, 1)
        with self.assertRaisesRegex(ValueError, "optax.flatten, move it after"):
            oe.get_ema(state, params)

    def test_warns_for_nnx_and_under_jit(self):
        model = common.MLP()
        optimizer = nnx.Optimizer(model, optax.chain(half(), SGD), wrt=nnx.Param)
        for read in (oe.get_ema, oe.assign_ema, nnx.jit(lambda o, m: oe.get_ema(o, m))):
            with self.assertWarns(oe.PlacementWarning):
                read(optimizer, model)
        with self.assertWarns(oe.PlacementWarning), oe.use_ema(optimizer, model):
            pass

    def test_optax_ema_is_no_averager(self):
        state = jax.jit(with_sgd(optax.ema(0.9)).init)(PARAMS)
        with self.assertRaisesRegex(ValueError, "no averager.*optax.ema smooths"):
            oe.get_ema(state, PARAMS)


if __name__ == "__main__":
    absltest.main()
