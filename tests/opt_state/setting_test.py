"""Bringing an average in, carrying it into a changed model, and watching it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features, models
from tests.common import half, with_sgd
from tests.features import nnx

OLD = {"body": jnp.zeros(2), "head": {"w": jnp.zeros(2), "b": jnp.zeros(1)}}
FIELDS = "step", "decay", "distance", "nonfinite"
VALUES = jnp.float32(np.random.default_rng(0).normal(size=(13, 3)))


def groups(a, b):
    return optax.multi_transform({"body": a, "head": b}, oe.label_tree(OLD))


def old_state():
    """Its average is 1.25 everywhere."""
    return common.climb(with_sgd(half()), OLD, 2)[0]


class ImportTest(common.TestCase):
    @parameterized.product(
        make=[oe.dynamic_ema, oe.power_ema, oe.swa, half], step=[0, 3, 4], every=[1, 3]
    )
    def test_the_run_goes_on_as_if_it_had_never_moved(self, make, step, every):
        if step % every and make is not half:
            step -= 1  # Between two samples, only a constant decay is exact.
        tx = make(every=every)
        expected = jnp.vstack([VALUES[0], common.follow(tx, VALUES)])
        state = oe.set_ema(tx.init(VALUES[-1]), np.asarray(expected[step]), step=step)
        for n in range(step + 1, len(VALUES)):
            state = jax.jit(tx.update)(None, state, VALUES[n])[1]
            np.testing.assert_allclose(oe.get_ema(state), expected[n], atol=1e-6)

    @parameterized.parameters(0, 1000)
    def test_debiasing_takes_it_as_complete(self, step):
        tx, zero = oe.ema_params(0.9), jnp.zeros(())
        state = jax.jit(oe.set_ema)(tx.init(zero), zero + 5, step=step)
        state = tx.update(None, state, zero)[1]
        np.testing.assert_allclose(oe.get_ema(state), 4.5, rtol=1e-6)
        self.assertEqual(oe.ema_info(state).step, step + 1)

    def test_the_state_keeps_its_types(self):
        tx = with_sgd(half(mask="head", accumulator_dtype=jnp.bfloat16))
        before = tx.init(OLD)
        after = oe.set_ema(before, common.full_like(OLD, 3), step=7)
        self.assertEqual(jax.eval_shape(lambda: after), jax.eval_shape(lambda: before))

    def test_the_state_shares_no_buffer_with_its_source(self):
        tx = with_sgd(half(mask="head", accumulator_dtype=jnp.bfloat16))
        source = common.full_like(OLD, 3)
        state = oe.set_ema(tx.init(OLD), source, step=7)
        for array in jax.tree.leaves(source):
            array.delete()
        np.testing.assert_array_equal(oe.get_ema(state)["head"]["w"], 3)

    @parameterized.parameters("module", "state", "checkpoint")
    def test_from_an_nnx_model_in_place(self, form):
        features.require(features.NNX)
        model, source = models.MLP(), models.MLP(seed=1)
        optimizer = nnx.Optimizer(model, with_sgd(half()), wrt=nnx.Param)
        given = {
            "module": lambda: source,
            "state": lambda: nnx.state(source),
            "checkpoint": lambda: self.through_orbax(nnx.state(source, nnx.Param)),
        }[form]()
        self.assertIs(oe.set_ema(optimizer, given, step=9), optimizer)
        found = oe.get_ema(optimizer, model)
        np.testing.assert_equal(models.arrays(found), models.arrays(source))
        models.nnx_step(model, optimizer)
        self.assertEqual(oe.ema_info(optimizer).step, 10)

    @common.named(
        no_step=(lambda x: oe.set_ema(x, OLD), "pass step="),
        bad_step=(lambda x: oe.set_ema(x, OLD, step=-1), "`step` must be an integer"),
        state_and_step=(lambda x: oe.set_ema(x, x, step=1), "Leave `step` out"),
        swapped=(lambda x: oe.set_ema(oe.swap_ema(x, OLD)[0], x), "swapped in"),
        tracker=(
            lambda x: oe.set_ema(oe.posthoc.track().init(OLD), x, name="power_0.1"),
            "post-hoc tracker",
        ),
        abstract=(
            lambda x: oe.set_ema(x, jax.eval_shape(lambda: OLD), step=1),
            "'body' is a ShapeDtypeStruct",
        ),
        nothing=(
            lambda x: oe.set_ema(x, {"params": OLD}, step=1, strict=False),
            "No leaf matches.*'params/body'.*rename=",
        ),
        twice=(lambda x: oe.set_ema(x, x, rename={"body": "head/w"}), "Both 'body'"),
        target_typo=(
            lambda x: oe.set_ema(x, x, rename={"head": "hed"}, strict=False),
            "the target has no 'hed'",
        ),
        typo=(lambda x: oe.set_ema(x, x, rename={"haed": None}), "Did you mean 'head'"),
    )
    def test_refusals(self, call, message):
        self.assertRaisesRegex((ValueError, TypeError), message, call, old_state())


class StackedTest(common.TestCase):
    """States that vmap has stacked over three seeds, whose weights are 1, 2 and 4."""

    def setUp(self):
        super().setUp()
        self.weights = {"w": jnp.float32([[1, 1], [2, 2], [4, 4]])}
        self.state = jax.vmap(half().init)(common.full_like(self.weights, 0))

    @parameterized.parameters((5, [6, 6, 6]), (np.int32([5, 6, 7]), [6, 7, 8]))
    def test_counters_keep_their_shape(self, step, expected):
        state = oe.set_ema(self.state, self.weights, step=step)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, self.state)
        zeros = common.full_like(self.weights, 0)
        state = jax.vmap(half().update)(None, state, zeros)[1]
        np.testing.assert_array_equal(oe.get_ema(state)["w"][:, 0], [0.5, 1, 2])
        np.testing.assert_array_equal(oe.ema_info(state).step, expected)

    def test_steps_of_another_shape_are_refused(self):
        with self.assertRaisesRegex(TypeError, r"`step` must .* the shape \(2,\)"):
            oe.set_ema(self.state, self.weights, step=np.int32([5, 6]))

    def test_every_metric_is_for_each_seed(self):
        average = {"w": jnp.float32([[2, 2], [2, 2], [2, np.inf]])}
        state = jax.vmap(half().init)(average)
        expected = {
            "ema/step": [0, 0, 0],
            "ema/decay": [0, 0, 0],
            "ema/distance": [1, 0, np.inf],
            "ema/nonfinite": [0, 0, 1],
        }
        for read in (oe.ema_metrics, jax.jit(oe.ema_metrics), jax.vmap(oe.ema_metrics)):
            found = read(state, self.weights)
            self.assertEqual({k: x.tolist() for k, x in found.items()}, expected)


class CarryTest(common.TestCase):
    @common.named(
        chain=with_sgd(oe.ema_params(oe.schedules.ramp(0.9), every=2)),
        groups=with_sgd(groups(oe.ema_params(0.9, every=2), oe.swa())),
        empty_group=with_sgd(groups(half(mask="head"), oe.swa())),
        accumulated=optax.MultiSteps(with_sgd(half(mask="head")), 1),
        injected=with_sgd(optax.inject_hyperparams(oe.ema_params)(0.9)),
    )
    def test_into_the_same_model_no_bit_changes(self, tx):
        state = common.climb(tx, OLD, 3)[0]
        blank = oe.reset_ema(state, OLD)
        common.assert_same_bits(oe.set_ema(blank, state), state)
        common.assert_same_bits(jax.jit(oe.set_ema)(blank, state), state)
        if features.has(features.ORBAX):
            restored = self.through_orbax(state)
            common.assert_same_bits(oe.set_ema(blank, restored), state)

    def test_a_changed_model(self):
        new = {"trunk": jnp.ones(2), "head": {"w": jnp.ones(5)}, "lora": jnp.ones(1)}
        state, rename = half(name="new").init(new), {"body": "trunk"}
        message = (
            r"source has 'head/b'.*target has 'lora'.*'head/w' is \(2,\), not \(5,\)"
        )
        with self.assertRaisesRegex(ValueError, message):
            oe.set_ema(state, old_state(), rename=rename)
        for how in (rename, rename.get):
            found = oe.set_ema(state, old_state(), rename=how, strict=False)
            expected = new | {"trunk": jnp.full(2, 1.25)}
            chex.assert_trees_all_equal(oe.get_ema(found), expected)
            self.assertEqual(oe.ema_info(found), (2, 0.5))

    @parameterized.parameters(({"lora": jnp.ones(1)},), ({"body": jnp.ones(3)},))
    def test_errors_point_to_set_ema(self, change):
        tx, state, new = with_sgd(half()), old_state(), OLD | change
        uses = [oe.reset_ema, lambda *x: tx.update(new, *x)]
        for use in uses + [oe.get_ema] * ("body" in change):
            with self.assertRaisesRegex(ValueError, f"'{min(change)}'.*set_ema"):
                use(state, new)

    def test_reset_sees_a_new_param_and_no_other_variable(self):
        features.require(features.NNX)
        model = models.MLP()
        states = [
            nnx.Optimizer(model, half(), wrt=nnx.Param),
            half().init(nnx.state(model, nnx.Param)),
        ]
        for state in states:
            oe.reset_ema(state, model)
        model.extra = nnx.Param(jnp.ones(2))
        for state in states:
            self.assertRaisesRegex(ValueError, "'extra'", oe.reset_ema, state, model)

    def test_assign_a_backbone_alone_or_under_a_prefix(self):
        features.require(features.NNX)
        source = models.MLP(seed=1)
        ema, model = oe.ModelEMA(source), nnx.Dict(backbone=models.MLP())
        oe.assign_ema(ema, model, rename=lambda path: f"backbone/{path}")
        np.testing.assert_equal(models.arrays(model.backbone), models.arrays(source))
        model = models.MLP()
        model.linear2 = nnx.Linear(4, 9, rngs=nnx.Rngs(0))
        head = models.arrays(model.linear2)
        with self.assertRaisesRegex(ValueError, "'linear2/bias' is.*strict=False"):
            oe.assign_ema(ema, model)
        oe.assign_ema(ema, model, strict=False)
        np.testing.assert_equal(models.arrays(model.linear2), head)
        np.testing.assert_equal(*(models.arrays(x.linear1) for x in (model, source)))


class MetricsTest(common.TestCase):
    @parameterized.parameters(False, True)
    def test_every_average_at_once(self, jit):
        tx = with_sgd(half(mask="head"), oe.swa(name="mean"), oe.posthoc.track([0.1]))
        state, params = common.climb(tx, OLD, 2)
        read = jax.jit(oe.ema_metrics) if jit else oe.ema_metrics
        decay = 0.5 ** (oe.schedules.sigma_rel_to_gamma(0.1) + 1)
        rows = {
            "ema": (0.5, 0.375),
            "mean": (0.5, 0.25),
            "power_0.1": (decay, decay / 2),
        }
        expected = {
            f"{name}/{field}": value
            for name, (d, x) in rows.items()
            for field, value in zip(FIELDS, (2, d, x, 0), strict=True)
        }
        for arguments in ((state, params), oe.swap_ema(state, params)):
            chex.assert_trees_all_close(read(*arguments), expected, atol=1e-6)

    def test_non_finite_elements(self):
        params = jnp.float32([-np.inf, 2])
        found = oe.ema_metrics(half().init(jnp.float32([-np.inf, 1])), params)
        self.assertEqual((found["ema/nonfinite"], found["ema/distance"]), (1, 0.5))
        found = oe.ema_metrics(half().init(params * np.nan), params)
        self.assertEqual(found["ema/nonfinite"], 2)
        self.assertEqual(oe.ema_metrics(half().init(OLD), OLD)["ema/distance"], 0)

    def test_a_state_with_no_averager(self):
        self.assertRaisesRegex(ValueError, "no averager", oe.ema_metrics, (), OLD)


if __name__ == "__main__":
    absltest.main()
