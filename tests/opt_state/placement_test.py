"""Averagers inside and around optax's wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features, models
from tests.common import half, with_sgd
from tests.features import nnx

SGD = optax.sgd(1.0)
PARAMS = {"a": jnp.zeros(()), "b": jnp.zeros(())}
ONLY_A, ONLY_B = {"a": True, "b": False}, {"a": False, "b": True}


def groups(a, b):
    return optax.multi_transform({"a": a, "b": b}, {"a": "a", "b": "b"})


def accumulate(tx):
    return optax.MultiSteps(tx, 2).gradient_transformation()


# Each wrapper that sees the whole tree, and the updates among four that are real steps.
ALL, EVEN = [1, 2, 3, 4], [2, 4]
WRAPPERS = {
    "MultiSteps": (accumulate, EVEN),
    "apply_if_finite": (lambda tx: optax.apply_if_finite(tx, 9), [1, 3, 4]),
    "conditionally_mask": (
        lambda tx: optax.conditionally_mask(tx, lambda n: n % 2),
        EVEN,
    ),
    "conditionally_transform": (
        lambda tx: optax.conditionally_transform(tx, lambda n: n % 2),
        ALL,
    ),
    "masked": (lambda tx: optax.masked(tx, True), ALL),
    "multi_transform": (lambda tx: groups(tx, SGD), ALL),
    "selective_transform": (
        lambda tx: optax.selective_transform(tx, freeze_mask=ONLY_B),
        ALL,
    ),
    "inject_hyperparams": (lambda tx: optax.inject_hyperparams(lambda _: tx)(1.0), ALL),
    "with_extra_args_support": (optax.with_extra_args_support, ALL),
    "mechanize": (optax.contrib.mechanize, ALL),
    "sam": (lambda tx: optax.contrib.sam(tx, optax.sgd(0.3)), EVEN),
    "schedule_free": (lambda tx: optax.contrib.schedule_free(tx, 1.0), ALL),
    "split_real_and_imaginary": (optax.contrib.split_real_and_imaginary, ALL),
}
NEEDS = {
    "conditionally_mask": [features.CONDITIONALLY],
    "conditionally_transform": [features.CONDITIONALLY],
    "selective_transform": [features.FREEZE],
    "schedule_free": [features.SCHEDULE_FREE],
}


class PlacementTest(common.TestCase):
    @parameterized.product(name=list(WRAPPERS), inside=[True, False])
    def test_it_warns_just_when_the_average_is_wrong(self, name, inside):
        features.require(*NEEDS.get(name, ()))
        wrap, real = WRAPPERS[name]
        tx = wrap(with_sgd(half())) if inside else optax.chain(wrap(SGD), half())
        state, params, seen = tx.init(PARAMS), PARAMS, [0]
        step = jax.jit(lambda s, p, g: common.train(tx, p, [dict.fromkeys(p, g)], s))
        for n in ALL:
            skipped = name == "apply_if_finite" and n not in real
            state, params = step(state, params, jnp.nan if skipped else -1.0 * n)
            seen += [params["a"]] * (n in real)
        with common.caught_warnings() as caught:
            found = oe.get_ema(state, params)["a"]
        is_right = np.isclose(found, common.reference(seen, 0.5)[-1], 1e-5, atol=0)
        self.assertEqual(
            [x.category for x in caught], [oe.PlacementWarning][int(is_right) :]
        )

    def test_an_averager_after_an_opaque_sam_does_not_warn(self):
        tx = optax.chain(optax.contrib.sam(SGD, SGD, opaque_mode=True), half())
        self.assertEqual(oe.get_ema(tx.init(PARAMS)), PARAMS)

    def test_an_averager_in_sams_adversary_warns(self):
        tx = optax.contrib.sam(SGD, with_sgd(half()), opaque_mode=True)
        with self.assertWarnsRegex(oe.PlacementWarning, "adversary"):
            oe.get_ema(tx.init(PARAMS))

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
        masked_adam_on_other_leaves=optax.chain(
            optax.masked(with_sgd(half()), ONLY_A),
            optax.masked(optax.adam(1.0), ONLY_B),
        ),
        injected=optax.inject_hyperparams(lambda lr: with_sgd(half()))(1.0),
        before_other_averagers=with_sgd(
            half(),
            oe.swa(name="mean"),
            optax.inject_hyperparams(oe.ema_params)(name="slow"),
            groups(oe.swa(name="part"), optax.identity()),
        ),
    )
    def test_right_placements_are_read_silently(self, tx):
        self.assert_is_read_silently(tx)

    def test_after_conditionally_transform(self):
        features.require(features.CONDITIONALLY)
        clip = optax.conditionally_transform(optax.clip(9.0), lambda n: n > 0)
        self.assert_is_read_silently(with_sgd(clip, half()))

    def assert_is_read_silently(self, tx):
        state, params = common.climb(tx, PARAMS, 2)
        self.assertEqual(oe.get_ema(state, params)["a"], 1.25)
        self.assertEqual(oe.ema_info(state), (2, 0.5))
        if features.has(features.ORBAX):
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
        mixed_groups=optax.chain(half(), groups(SGD, oe.swa(name="mean"))),
        masked_alone=optax.chain(
            optax.masked(half(), ONLY_A), optax.masked(SGD, ONLY_A)
        ),
        masked_on_the_same_leaves=with_sgd(
            optax.masked(half(), ONLY_A), optax.masked(optax.adam(1.0), ONLY_A)
        ),
        masked_on_all_leaves=with_sgd(
            optax.masked(half(), True), optax.masked(SGD, ONLY_A)
        ),
        freeze=optax.chain(
            optax.masked(with_sgd(half()), ONLY_A),
            optax.masked(optax.set_to_zero(), ONLY_A),  # What optax.freeze returns.
        ),
    )
    def test_too_early(self, tx):
        if "named_chain" in self.id():
            features.require(features.NAMED_CHAIN)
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
        if "conditionally_mask" in self.id():
            features.require(features.CONDITIONALLY)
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

    def test_inside_lookahead(self):
        synced = optax.LookaheadParams.init_synced(PARAMS)
        state = optax.lookahead(with_sgd(half()), 2, 0.5).init(synced)
        with self.assertWarnsRegex(oe.PlacementWarning, "Put it after"):
            oe.get_ema(state, PARAMS)

    def test_inside_schedule_free(self):
        features.require(features.SCHEDULE_FREE)
        state = optax.contrib.schedule_free(with_sgd(half()), 1.0).init(PARAMS)
        with self.assertWarnsRegex(oe.PlacementWarning, "Put it after"):
            oe.get_ema(state, PARAMS)

    def test_inside_flatten(self):
        state, params = common.climb(optax.flatten(with_sgd(half())), PARAMS, 1)
        with self.assertRaisesRegex(ValueError, "optax.flatten, move it after"):
            oe.get_ema(state, params)

    def test_warns_for_nnx_and_under_jit(self):
        features.require(features.NNX)
        model = models.MLP()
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
