"""Module types as selectors, and frozen weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features, models
from tests.features import nnx, ocp
from tests.labels.transformer import Block, Transformer, chosen, tree_mode, weights
from tests.models import flat


class ModuleTypeTest(common.TestCase):
    def test_it_selects_all_inside_and_tied_weights_too(self):
        features.require(features.NNX)
        model = Transformer(axis=0)
        self.assertEqual(
            chosen(oe.mask_tree(model, (nnx.LayerNorm, nnx.Embed, nnx.LoRA))),
            {"a_head/kernel", "blocks/norm/bias", "blocks/norm/scale"}
            | {"blocks/mlp/lora/lora_a", "blocks/mlp/lora/lora_b"},
        )
        for kind, glob in (Block, "blocks"), (Transformer, "**"):
            self.assertEqual(oe.mask_tree(model, kind), oe.mask_tree(model, glob))

    def test_equinox(self):
        layers = eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.LayerNorm(2)
        model = eqx.nn.Sequential(layers)
        labels = oe.label_fn(model, {eqx.nn.LayerNorm: "norm"}, default="rest")(model)
        self.assertEqual(jax.tree.leaves(labels), ["rest", "rest", "norm", "norm"])

    def test_a_state_is_refused_as_it_has_no_layer_types(self):
        features.require(features.NNX)
        state = weights(Transformer())
        with self.assertRaisesRegex(TypeError, "A State has no layer types"):
            oe.mask_tree(state, nnx.Embed)
        with self.assertRaisesRegex(TypeError, r"mask_tree\(model, Embed\)"):
            oe.masked_ema(0.9, nnx.Embed).init(state)

    def test_an_excluded_type_that_the_model_lacks_warns(self):
        features.require(features.NNX)
        with self.assertWarnsRegex(UserWarning, "RMSNorm'> matches no leaf"):
            oe.mask_tree(Transformer(), exclude=(nnx.RMSNorm, "**/bias"))


class MutableVariableTest(common.TestCase):
    @parameterized.parameters("ref", "hijax")
    def test_it_gets_a_label_like_any_other(self, option):
        features.require(features.HIJAX)
        odd = nnx.Param(jnp.ones(2), **{option: True})
        model = nnx.Dict(odd=odd, plain=nnx.Param(jnp.ones(2)))
        self.assertEqual(flat(oe.label_tree(model)), {"odd": "odd", "plain": "plain"})
        with self.assertRaisesRegex(ValueError, "No rule labels 'odd'"):
            oe.label_tree(model, {"plain": "a"})

    def test_a_model_of_hijax_variables(self):
        features.require(features.HIJAX)
        with nnx.var_defaults(hijax=True):
            model = nnx.Dict(head=nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        labels = oe.label_tree(model, {nnx.Param: "trained"})
        self.assertEqual(
            flat(labels), {"head/bias": "trained", "head/kernel": "trained"}
        )
        self.assertEqual(chosen(oe.muon_dimensions(model)), {"head/kernel"})


class FreezingTest(common.TestCase):
    def setUp(self):
        super().setUp()
        features.require(features.NNX)

    @parameterized.parameters(False, True)
    def test_frozen_weights_have_no_state_and_a_run_resumes(self, is_tree):
        if is_tree:
            features.require(features.TREE_MODE)
            self.enter_context(tree_mode())
        traces = []

        def start():
            model = Transformer(tied=not is_tree)
            wrt = oe.wrt_filter(model, "blocks", exclude=("blocks/0", "blocks/1"))
            return model, nnx.Optimizer(model, tx or make(model, wrt), wrt=wrt)

        def make(model, wrt):
            optimizer = optax.adam(0.1)
            if features.has(features.MUON):
                axes = oe.muon_dimensions(model, exclude="a_head", wrt=wrt)
                optimizer = optax.contrib.muon(0.1, muon_weight_dimension_numbers=axes)
            return optax.chain(
                optimizer,
                oe.layerwise_decay(model, 0.5, layers="blocks", before="embed"),
                oe.ema_params(0.9),
            )

        def loss(model):
            return (model(jnp.arange(3)) ** 2).mean()

        @nnx.jit
        def step(model, optimizer):
            traces.append(1)
            if is_tree:  # This mode has no DiffState.
                graph, trained, rest = nnx.split(model, optimizer.wrt, ...)
                grads = jax.grad(lambda x: loss(nnx.merge(graph, x, rest)))(trained)
            else:
                grads = nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt))(model)
            models.update(optimizer, model, grads)

        tx = None
        model, optimizer = run = start()
        tx, before = optimizer.tx, flat(weights(model))
        step(*run)
        step(*run)
        trained = {k for k in before if k.startswith("blocks/2/")}
        moved = {k for k, x in flat(weights(model)).items() if (x != before[k]).any()}
        self.assertBetween(len(moved), len(trained) - 1, len(trained))
        self.assertContainsSubset(moved, trained)
        self.assertEqual(flat(oe.get_ema(optimizer)).keys(), trained)
        stored = [
            k for k in flat(models.own_state(optimizer)) if "blocks" in k or "head" in k
        ]
        self.assertEqual({k[k.index("blocks/") :] for k in stored}, trained)

        resumed, path = start(), self.folder() / "saved"
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, [nnx.state(x) for x in run])
            checkpointer.wait_until_finished()
            states = checkpointer.restore(path, [nnx.state(x) for x in resumed])
        for target, state in zip(resumed, states, strict=True):
            nnx.update(target, state)
        self.assertLen(traces, 1)
        fresh = start()  # Its filter is equal, and so needs no compilation.
        step(*fresh)
        self.assertLen(traces, 1)
        step(*run)
        step(*resumed)
        common.assert_same_bits(*(weights(oe.get_ema(o, m)) for m, o in (run, resumed)))

    def test_an_exclude_that_matches_nothing_is_an_error(self):
        with self.assertRaisesRegex(ValueError, "'block/0' matches no leaf"):
            oe.wrt_filter(Transformer(), exclude=("embed", "block/0"))


if __name__ == "__main__":
    absltest.main()
