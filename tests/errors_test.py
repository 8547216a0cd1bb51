"""Bad input names its cause and its fix."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common

PARAMS = {"encoder": {"kernel": jnp.ones((2, 3))}, "head": jnp.ones(2)}
S, C = oe.schedules, oe.compat


class ErrorsTest(common.TestCase):
    @parameterized.parameters(
        (lambda: oe.ema_params(1.5), r"`decay` must be in \[0, 1\]; got 1.5"),
        (lambda: oe.ema_params(float("nan")), "`decay`.*got nan"),
        (lambda: oe.ema_params(np.float32(-1)), "`decay`.*got -1"),
        (lambda: oe.dynamic_ema(jnp.float32(2)), "`decay`.*got 2"),
        (lambda: oe.ema_params(lambda c: 1.5).init(PARAMS), r"decay\(count\).*got 1.5"),
        (lambda: oe.swa(every=0), r"`every` must be an integer in \[1, .*got 0"),
        (lambda: oe.swa(start_step=-1), "`start_step`.*got -1"),
        (lambda: oe.swa(accumulator_dtype=jnp.int32), "float32 or float64; got int32"),
        (lambda: oe.swa(accumulator_dtype="float64"), "jax_enable_x64"),
        (lambda: oe.swa(name=""), "`name`.*non-empty"),
        (lambda: oe.masked_ema(0.9, None), "needs a mask"),
        (lambda: oe.power_ema(0.5), r"`sigma_rel` must be in \(0, 0.288675\]; got 0.5"),
        (lambda: S.power(0), r"`sigma_rel` must be in \(0,"),
        (lambda: S.half_life(-3), r"`steps` must be in \(0, inf\); got -3"),
        (lambda: S.half_life(3, ramp=0), r"`ramp` must be in \(0,"),
        (lambda: S.ramp(2), r"`decay` must be in \[0, 1\]"),
        (lambda: S.inverse_power(0.9, 0), r"`inv_gamma` must be in \(0,"),
        (lambda: S.inverse_power(0.9, 1, -1), r"`power` must be in \(0,"),
        (lambda: S.cosine(1.1, 10), r"`start` must be in \[0, 1\]"),
        (lambda: S.cosine(0.9, 0), r"`steps` must be in \(0,"),
        (lambda: S.cosine(0.9, 10, 2), r"`end` must be in \[0, 1\]"),
        (lambda: S.polynomial(-1), r"`eta` must be in \[0,"),
        (lambda: S.gamma_to_sigma_rel(-1), r"`gamma` must be in \[0,"),
        (lambda: S.rescale_decay(0.9, 0), r"`batch_ratio` must be in \(0,"),
        (lambda: C.objax(2), r"`momentum` must be in \[0, 1\]"),
        (lambda: C.model_garden(2), r"`average_decay` must be in \[0, 1\]"),
        (lambda: C.polyak(-0.1), r"`polyak` must be in \[0, 1\]"),
        (lambda: C.timm(warmup_gamma=0), r"`warmup_gamma` must be in \(0,"),
        (lambda: C.diffusers(min_decay=2), r"`min_decay` must be in \[0, 1\]"),
        (lambda: C.ema_pytorch(update_every=0), "`update_every`.*got 0"),
    )
    def test_out_of_range(self, call, message):
        self.assertRaisesRegex(ValueError, message, call)

    @parameterized.parameters(
        (lambda: oe.ema_params("0.999"), "must be a number.*got '0.999'"),
        (lambda: oe.ema_params(jnp.ones(2)), "must be a number"),
        (lambda: oe.swa(every=2.5), "`every` must be an integer.*got 2.5"),
        (lambda: oe.swa(mask=3).init(PARAMS), "A selector is a glob.*got 3"),
        (lambda: oe.swa(mask=lambda p: p).init(PARAMS), "one bool for each leaf"),
        (lambda: oe.swa().update(None, (), PARAMS), "averager's state; got a tuple"),
        (lambda: oe.label_tree(PARAMS, ["head"]), "`rules` must be a dict"),
        (lambda: oe.label_tree(PARAMS, {True: {"head": 1}}), "anything but a dict"),
    )
    def test_wrong_type(self, call, message):
        self.assertRaisesRegex(TypeError, message, call)

    @parameterized.parameters(
        ("encodre", "mask 'encodre' selects no.*Did you mean 'encoder'"),
        ("kernel", r"Did you mean '\*\*/kernel'"),
        ({"encoder": False, "head": False}, "selects no floating-point leaf"),
        ({"encoder": True}, "no entry for 'head'"),
        ({"encoder": True, "haed": True}, "entry 'haed'.*Did you mean 'head'"),
    )
    def test_bad_mask(self, mask, message):
        self.assertRaisesRegex(ValueError, message, oe.swa(mask=mask).init, PARAMS)

    def test_update_without_params(self):
        with self.assertRaisesRegex(ValueError, r"update\(updates, state, params\)"):
            oe.swa().update(PARAMS, oe.swa().init(PARAMS))

    @parameterized.parameters(
        (
            PARAMS | {"head": jnp.ones(3)},
            r"'head' with shape \(2,\).*'head' with \(3,\)",
        ),
        ({"params": PARAMS}, "'encoder/kernel' with.*'params/encoder/kernel' with"),
    )
    def test_mismatched_trees(self, params, message):
        tx = oe.swa()
        for use in (
            oe.get_ema,
            oe.swap_ema,
            oe.reset_ema,
            lambda *x: tx.update(None, *x),
        ):
            self.assertRaisesRegex(ValueError, message, use, tx.init(PARAMS), params)

    def test_update_with_other_leaves(self):
        tx, state = oe.swa(), oe.swa().init(PARAMS)
        with self.assertRaisesRegex(ValueError, "has 'new', which.*init"):
            tx.update(None, state, PARAMS | {"new": jnp.ones(1)})
        with self.assertRaisesRegex(
            ValueError, "`updates` has no leaf 'encoder/kernel'"
        ):
            tx.update({"head": jnp.ones(2)}, state, PARAMS)

    def test_update_with_another_averagers_state(self):
        with self.assertRaisesRegex(ValueError, "holds the average 'slow', not 'fast'"):
            oe.swa(name="fast").update(None, oe.swa(name="slow").init(PARAMS), PARAMS)


if __name__ == "__main__":
    absltest.main()
