"""get_ema, use_ema, assign_ema and ModelEMA on NNX Modules."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features, models
from tests.common import half
from tests.features import nnx
from tests.models import arrays

features.require(features.NNX)

BOTH = (nnx.Param, nnx.BatchStat)


def trained(model=None, wrt=nnx.Param, **options):
    """A model after two steps, its optimizer, and the average it should hold."""
    model = models.MLP() if model is None else model
    tx = optax.chain(optax.adam(0.1), half(**options))
    optimizer, history = nnx.Optimizer(model, tx, wrt=wrt), [arrays(model, wrt)]
    for _ in range(2):
        models.nnx_step(model, optimizer)
        history.append(arrays(model, wrt))
    expected = jax.tree.map(lambda *x: common.reference(x, 0.5)[-1], *history)
    return model, optimizer, expected


def count_of_draws(model):
    return int(sum(jax.tree.leaves(nnx.state(model, nnx.RngCount))))


def snapshot(node):
    return jax.tree.map(lambda x: x.copy(), nnx.state(node))


class GetEmaTest(common.TestCase):
    @parameterized.parameters(False, True)
    def test_returns_an_independent_module(self, jit):
        model, optimizer, expected = trained()
        model.counter = nnx.Variable(jnp.int32(20))
        model.bn.eval()
        before = snapshot(model)
        read = nnx.jit(lambda o, m: oe.get_ema(o, m)) if jit else oe.get_ema
        averaged = read(optimizer, model)
        chex.assert_trees_all_close(arrays(averaged), expected, atol=1e-6)
        rest = nnx.Not(nnx.Param)
        common.assert_same_bits(nnx.state(averaged, rest), nnx.state(model, rest))
        self.assertTrue(averaged.bn.use_running_average)
        self.assertFalse(averaged.dropout.deterministic)
        averaged.train()
        averaged(models.BATCH)
        common.assert_same_bits(nnx.state(model), before)
        for array in jax.tree.leaves((nnx.state(model), nnx.state(optimizer))):
            array.delete()  # What a donated step does.
        self.assertTrue(np.isfinite(averaged(models.BATCH)).all())

    def test_keeps_variable_types_and_dtypes(self):
        model, optimizer, _ = trained(models.MLP(dtype=jnp.bfloat16))
        averaged = oe.get_ema(optimizer, model)
        oe.assign_ema(optimizer, model)
        common.assert_same_bits(nnx.state(averaged), nnx.state(model))
        self.assertIs(type(averaged.linear1.kernel), nnx.Param)
        self.assertEqual(averaged.linear1.kernel.dtype, jnp.bfloat16)

    def test_ties_survive(self):
        model, optimizer, expected = trained(models.Tied())
        averaged = oe.get_ema(optimizer, model)
        self.assertIs(averaged.head.kernel, averaged.embed.kernel)
        np.testing.assert_allclose(
            averaged.head.kernel[...], expected["embed/kernel"], 1e-6
        )

    def test_lora_is_laid_over_the_whole_model(self):
        def build():
            return nnx.LoRALinear(3, 5, lora_rank=1, rngs=nnx.Rngs(0))

        model, optimizer, expected = trained(build(), wrt=nnx.LoRAParam)
        whole = arrays(oe.get_ema(optimizer, model))
        chex.assert_trees_all_close(whole, arrays(model) | expected, atol=1e-6)
        adapter, fresh = oe.get_ema(optimizer), build()
        self.assertEqual(common.size(adapter), 8)
        nnx.update(fresh, adapter)
        chex.assert_trees_all_equal(arrays(fresh), whole)

    def test_a_masked_export_updates_only_its_leaves(self):
        model, optimizer, expected = trained(mask="linear1/bias")
        expected = arrays(model) | {"linear1/bias": expected["linear1/bias"]}
        nnx.update(model, oe.get_ema(optimizer))
        chex.assert_trees_all_close(arrays(model), expected, atol=1e-6)

    def test_a_variable_that_holds_several_arrays(self):
        model = nnx.Dict(pair=nnx.Param({"a": jnp.zeros(()), "n": jnp.int32(0)}))
        tx = half()
        state = tx.init(nnx.state(model))
        values = {"pair": {"a": jnp.ones(()), "n": jnp.int32(1)}}
        found = oe.get_ema(tx.update(None, state, values)[1], model)
        self.assertEqual(jax.tree.leaves(nnx.state(found)), [0.5, 0])

    def test_reset_works_in_place(self):
        model, optimizer, _ = trained(mask="linear*")
        adam = snapshot(optimizer.opt_state[0])
        self.assertIs(oe.reset_ema(optimizer, model), optimizer)
        self.assertEqual(oe.ema_info(optimizer), (0, 0))
        chex.assert_trees_all_equal(arrays(oe.get_ema(optimizer, model)), arrays(model))
        common.assert_same_bits(nnx.state(optimizer.opt_state[0]), adam)
        models.nnx_step(model, optimizer)
        self.assertEqual(oe.ema_info(optimizer), (1, 0.5))

    @parameterized.parameters("ref", "hijax")
    def test_mutable_variables_are_refused_by_name(self, option):
        features.require(features.HIJAX)
        odd = nnx.Param(jnp.ones(2), **{option: True})
        model = nnx.Dict(odd=odd, plain=nnx.Param(jnp.ones(2)))
        with self.assertRaisesRegex(TypeError, f"'odd' is a .*{option}="):
            nnx.Optimizer(model, half(), wrt=nnx.Param)
        optimizer = nnx.Optimizer(model, half(mask="plain"), wrt=nnx.Param)
        self.assertEqual(list(oe.get_ema(optimizer)), ["plain"])

    def test_ties_when_trees_are_the_default(self):
        features.require(features.TREE_MODE)
        model, optimizer, expected = trained(models.Tied())
        with nnx.set_graph_mode(False):
            averaged, ema = oe.get_ema(optimizer, model), oe.ModelEMA(model)
            self.assertIs(averaged.head.kernel, averaged.embed.kernel)
            self.assertTrue(oe.mask_tree(model, "head")["embed"]["kernel"])
            ema.update(model)
            oe.set_ema(ema, optimizer)
            with oe.use_ema(ema, model):
                inside = model.head.kernel[...]
            oe.assign_ema(optimizer, model)
            oe.reset_ema(optimizer, model)
        for found in (inside, averaged.head.kernel[...], model.head.kernel[...]):
            np.testing.assert_allclose(found, expected["embed/kernel"], 1e-6)

    def test_swap_points_to_use_ema(self):
        model, optimizer, _ = trained()
        self.assertRaisesRegex(TypeError, "use_ema", oe.swap_ema, optimizer, model)


class UseEmaTest(common.TestCase):
    @parameterized.parameters(False, True)
    def test_restores_all_but_rng_state(self, fail):
        model, optimizer, expected = trained()
        live = arrays(model, BOTH)
        state = jax.tree.map(jnp.copy, models.own_state(optimizer))
        mean, draws = model.bn.mean[...], count_of_draws(model)
        try:
            with oe.use_ema(optimizer, model):
                chex.assert_trees_all_close(arrays(model), expected, atol=1e-6)
                self.assertIs(model.bn.mean[...], mean)
                model(models.BATCH)
                if fail:
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            self.assertTrue(fail)
        chex.assert_trees_all_equal(arrays(model, BOTH), live)
        common.assert_same_bits(models.own_state(optimizer), state)
        self.assertEqual(count_of_draws(model), draws + 1)
        models.nnx_step(model, optimizer)
        self.assertEqual(oe.ema_info(optimizer).step, 3)

    def test_a_checkpoint_from_inside_resumes(self):
        model, optimizer, _ = trained(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        with oe.use_ema(optimizer, model):
            saved = snapshot({"model": model, "optimizer": optimizer})
        other = trained(nnx.Linear(3, 2, rngs=nnx.Rngs(1)))
        fresh = {"model": other[0], "optimizer": other[1]}
        with oe.use_ema(fresh["optimizer"], fresh["model"]):
            target = nnx.state(fresh)
        found = self.through_orbax(saved, target)
        state, weights = oe.swap_ema(found["optimizer"], found["model"])
        nnx.update(fresh, {"model": weights, "optimizer": state})
        common.assert_same_bits(
            nnx.state(fresh), nnx.state({"model": model, "optimizer": optimizer})
        )

    def test_nests_and_survives_donation(self):
        model, optimizer, _ = trained()
        model.eval()
        live = arrays(model, BOTH)
        with oe.use_ema(optimizer, model), oe.use_ema(optimizer, model):
            nnx.jit(lambda m: m(models.BATCH), donate_argnums=0)(model)
        chex.assert_trees_all_equal(arrays(model, BOTH), live)

    @parameterized.parameters(False, True)
    def test_updating_inside_is_an_error(self, is_cached):
        model, optimizer, _ = trained()
        step = functools.partial(models.nnx_step, model, optimizer)
        if is_cached:
            features.require(features.CACHED)
            step = nnx.cached_partial(models.nnx_step, model, optimizer)
        with self.assertRaisesRegex(ValueError, "use_ema"):  # noqa: SIM117
            with oe.use_ema(optimizer, model):
                step()

    def test_inside_jit_is_an_error(self):
        @nnx.jit
        def run(model, optimizer):
            with oe.use_ema(optimizer, model):
                pass

        self.assertRaisesRegex(ValueError, "outside jit.*get_ema", run, *trained()[:2])


class ModelEmaTest(common.TestCase):
    @common.named(
        plain=lambda model: half(),
        chain=lambda model: optax.chain(half(), oe.swa(name="mean")),
        groups=lambda model: optax.multi_transform(
            {name: half() for name in ("bn", "linear1", "linear2")},
            oe.label_tree(model, wrt=BOTH),
        ),
    )
    def test_averages_weights_and_batch_stats(self, make):
        model = models.MLP()
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        ema, history = oe.ModelEMA(model, make(model)), [arrays(model, BOTH)]
        for update in (oe.ModelEMA.update, nnx.jit(oe.ModelEMA.update)):
            models.nnx_step(model, optimizer)
            update(ema, model)
            history.append(arrays(model, BOTH))
            ema = nnx.merge(*nnx.split(ema))
        expected = jax.tree.map(lambda *x: common.reference(x, 0.5)[-1], *history)
        with oe.use_ema(ema, model):
            chex.assert_trees_all_close(arrays(model, BOTH), expected, atol=1e-6)
            self.assertRaisesRegex(ValueError, "use_ema", ema.update, model)
        self.assertEqual((oe.ema_info(ema).step, ema.step[...]), (2, 2))

    def test_keys_and_counters_stay_live(self):
        model = models.MLP()
        model.counter = nnx.Variable(jnp.int32(0))
        ema = oe.ModelEMA(model, wrt=...)
        models.assign(model.counter, jnp.int32(20))
        model(models.BATCH)
        ema.update(model)
        common.assert_same_bits(nnx.state(oe.get_ema(ema, model)), nnx.state(model))
        self.assertAlmostEqual(float(oe.ema_info(ema).decay), 0.999)

    def test_needs_averagers_and_nothing_else(self):
        for tx in (optax.ema(0.9), optax.chain(optax.adamw(0.1), half())):
            with self.assertRaisesRegex(ValueError, "ema_params"):
                oe.ModelEMA(models.MLP(), tx)

    def test_a_decay_in_the_place_of_the_averager_is_refused(self):
        with self.assertRaisesRegex(TypeError, "ema_params"):
            oe.ModelEMA(models.MLP(), 0.999)


if __name__ == "__main__":
    absltest.main()
