"""Module types as selectors, Muon's axes, frozen weights and layer-wise rates."""

import contextlib

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features, models
from tests.features import nnx, ocp
from tests.models import flat

DEPTH, WIDTH = 3, 4
VARIANTS = {"with_jit": True, "without_jit": True, "with_pmap": True}


class Block(models.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.conv = nnx.Conv(WIDTH, WIDTH, 5, feature_group_count=2, rngs=rngs)
        self.mlp = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, rngs=rngs)

    def __call__(self, x):
        return x + self.mlp(self.conv(self.attn(self.norm(x))))


class Transformer(models.Module):
    """Its blocks are in a list, or else stacked along `axis`."""

    def __init__(self, axis=None, tied=True):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(WIDTH, WIDTH, rngs=rngs)
        if axis is None:
            self.blocks = models.listed([Block(rngs) for _ in range(DEPTH)])
        else:
            keys = jax.random.split(rngs(), DEPTH)
            make = nnx.scan(lambda key: Block(nnx.Rngs(key)), in_axes=0, out_axes=axis)
            self.blocks = make(keys)
        self.a_head = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        if tied:  # The State has it under the head's name, which sorts first.
            self.a_head.kernel = self.embed.embedding

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.a_head(x)


def chosen(mask):
    return {k for k, x in flat(mask).items() if x}


def weights(model):
    state = nnx.state(model, nnx.Param)
    return nnx.State(models.pure(state))


def tree_mode():
    return getattr(nnx, "set_graph_mode", contextlib.nullcontext)(False)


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

    def test_where_there_are_no_such_types_it_says_so(self):
        features.require(features.NNX)
        model = Transformer()
        with self.assertRaisesRegex(TypeError, "A State has no layer types"):
            oe.mask_tree(weights(model), nnx.Embed)
        with self.assertRaisesRegex(TypeError, r"mask_tree\(model, Embed\)"):
            oe.masked_ema(0.9, nnx.Embed).init(weights(model))
        with self.assertWarnsRegex(UserWarning, "RMSNorm'> matches no leaf"):
            oe.mask_tree(model, exclude=(nnx.RMSNorm, "**/bias"))


class MuonTest(common.TestCase):
    def setUp(self):
        super().setUp()
        features.require(features.MUON)

    @chex.variants(**VARIANTS)
    @parameterized.parameters(None, 0, 1)
    def test_the_updates_are_those_of_rules_by_hand(self, axis):
        def numbers(inputs, outputs):
            def moved(axes):
                return tuple(n + (axis is not None and n >= axis) for n in axes)

            return optax.contrib.MuonDimensionNumbers(moved(inputs), moved(outputs))

        model = Transformer(axis)
        rules = {
            "**/out/kernel": numbers((0, 1), (2,)),
            "**/attn/*/kernel": numbers((0,), (1, 2)),
            "**/conv/kernel": numbers((0, 1), (2,)),
            ("**/mlp/kernel", nnx.LoRAParam): numbers((0,), (1,)),
            "**": None,
        }
        by_hand, ours = oe.label_tree(model, rules), oe.muon_dimensions(model)
        self.assertEqual(ours, by_hand)
        abstract = nnx.eval_shape(lambda: Transformer(axis))
        self.assertEqual(oe.muon_dimensions(abstract), by_hand)
        params = weights(model)

        def updates(numbers, variant):
            tx = optax.contrib.muon(0.1, muon_weight_dimension_numbers=numbers)
            return variant(lambda x: tx.update(x, tx.init(x), x)[0])(params)

        found = updates(ours, self.variant)
        chex.assert_trees_all_close(found, updates(by_hand, jax.jit), atol=1e-4)

    def test_a_head_is_excluded_by_name_in_tree_mode_too(self):
        model = Transformer(0, tied=False)
        with tree_mode():
            every, rest = (
                oe.muon_dimensions(model, exclude=x) for x in (None, "a_head")
            )
        self.assertEqual(chosen(every) - chosen(rest), {"a_head/kernel"})

    def test_one_warning_names_the_unknown_matrices(self):
        model = Transformer()
        model.mix = nnx.Einsum("ab,bc->ac", (2, 3), rngs=nnx.Rngs(0))
        model.place, model.token = (nnx.Param(jnp.ones(x)) for x in ((2, 3), (1, 1, 3)))
        with self.assertWarnsRegex(UserWarning, "train 'mix/kernel', 'place', since"):
            self.assertIsNone(oe.muon_dimensions(model)["place"])
        oe.muon_dimensions(model, exclude=("mix", "place"))

    def test_bad_input(self):
        model = Transformer()
        for exclude, message in ("haed", "matches no leaf"), ("blocks", "No matrix"):
            with self.assertRaisesRegex(ValueError, message):
                oe.muon_dimensions(model, exclude=exclude)
        with self.assertRaisesRegex(TypeError, "needs an NNX Module"):
            oe.muon_dimensions(weights(model))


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
        step(*run), step(*run)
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
        step(*run), step(*resumed)
        common.assert_same_bits(*(weights(oe.get_ema(o, m)) for m, o in (run, resumed)))

    def test_an_exclude_that_matches_nothing_is_an_error(self):
        with self.assertRaisesRegex(ValueError, "'block/0' matches no leaf"):
            oe.wrt_filter(Transformer(), exclude=("embed", "block/0"))


def factors(tree, **options):
    tx = oe.layerwise_decay(tree, 0.5, **options)
    ones = jax.tree.map(jnp.ones_like, tree)
    return jax.tree.map(lambda x: x.tolist(), tx.update(ones, tx.init(tree))[0])


class LayerwiseDecayTest(common.TestCase):
    @chex.variants(**VARIANTS)
    @parameterized.product(axis=[None, 0, 1, -1], dtype=["float32", "bfloat16"])
    def test_the_closed_form(self, axis, dtype):
        features.require(features.NNX)
        model = Transformer(axis, tied=False)
        options = {"layers": "blocks", "before": nnx.Embed, "axis": axis or None}
        with tree_mode():
            abstract = nnx.eval_shape(lambda: model)
            tx = oe.layerwise_decay(abstract, 0.7, **options)
        ones = jax.tree.map(lambda x: jnp.ones(x.shape, dtype), weights(model))
        found = flat(self.variant(lambda x: tx.update(x, tx.init(x))[0])(ones))
        for name, x in found.items():
            part, index, *_ = name.split("/")
            if part != "blocks":
                expected = 0.7 ** (DEPTH + 1) if part == "embed" else 1
            elif axis is None:
                expected = 0.7 ** (DEPTH - int(index))
            else:
                x, expected = (
                    np.moveaxis(x, axis, -1),
                    0.7 ** (DEPTH - np.arange(DEPTH)),
                )
            self.assertEqual(x.dtype, dtype)
            self.assertTrue((x == np.asarray(expected, dtype)).all(), name)

    def test_other_ways_to_name_the_layers(self):
        one = jnp.ones(())
        named = {"layer_10": one, "layer_2": one, "head": one}
        expected = {"layer_2": 0.25, "layer_10": 0.5, "head": 1}
        for layers in "layer_*", ("layer_2", "layer_10"):
            self.assertEqual(factors(named, layers=layers), expected)
        self.assertEqual(factors({"a": [[one, one]]}, layers="a"), {"a": [[0.5, 0.5]]})

    def test_the_layers_of_a_sequential(self):
        features.require(features.NNX)
        rngs = nnx.Rngs(0)
        model = nnx.Dict(body=nnx.Sequential(Block(rngs), nnx.relu, Block(rngs)))
        for layers in "body", Block:
            tx = oe.layerwise_decay(model, 0.5, layers=layers)
            found = flat(tx.update(weights(model), ())[0])
            scales = [found[f"body/layers/{n}/norm/scale"][0] for n in (0, 2)]
            self.assertEqual(scales, [0.25, 0.5])

    @parameterized.parameters([("a", "b", "c")], [Block])
    def test_lists_layers_and_stacks_follow_one_another(self, layers):
        features.require(features.NNX)
        lists, stack = Transformer().blocks, Transformer(axis=1).blocks
        model = nnx.Dict(a=lists, b=Block(nnx.Rngs(0)), c=stack)
        tx = oe.layerwise_decay(model, 0.5, layers=layers)
        found = flat(tx.update(weights(model), ())[0])
        names = "a/0", "a/1", "a/2", "b", "c"
        scales = np.hstack([found[f"{x}/norm/scale"][0] for x in names])
        np.testing.assert_array_equal(scales, 0.5 ** np.arange(7, 0, -1))
        plain = {"a": jnp.ones(1), "b": jnp.ones(2)}
        expected = {"a": [0.125], "b": [0.25, 0.5]}
        self.assertEqual(factors(plain, layers=("a", "b"), axis=0), expected)

    @parameterized.parameters("Auto", "Explicit")
    def test_it_keeps_the_sharding(self, kind):
        mesh = common.mesh_of((2,), ("x",), kind)
        for spec in ("x", None), (None, "x"):
            sharding = jax.sharding.NamedSharding(
                mesh, jax.sharding.PartitionSpec(*spec)
            )
            params = {"blocks": jax.device_put(jnp.ones((2, 4)), sharding)}
            tx = oe.layerwise_decay(params, 0.5, layers="blocks")
            found = jax.jit(tx.update)(params, tx.init(params))[0]["blocks"]
            self.assertTrue(found.sharding.is_equivalent_to(sharding, 2))
            self.assertEqual(found[:].tolist(), [[0.25] * 4, [0.5] * 4])

    def test_an_averager_after_it_sees_the_scaled_steps(self):
        params = {"blocks": jnp.zeros(2)}
        decay = oe.layerwise_decay(params, 0.5, layers="blocks")
        tx = optax.chain(optax.sgd(1.0), decay, oe.swa())
        state = tx.init(params)
        for _ in range(3):
            updates, state = tx.update({"blocks": -jnp.ones(2)}, state, params)
            params = optax.apply_updates(params, updates)
        np.testing.assert_allclose(oe.get_ema(state, params)["blocks"], [0.5, 1], 1e-6)

    def test_what_is_unclear_is_refused(self):
        features.require(features.NNX)
        square, model = jnp.ones((2, 2)), Transformer()
        listed = nnx.vmap(
            lambda key: models.listed([Block(nnx.Rngs(key)), Block(nnx.Rngs(key))])
        )(jax.random.split(jax.random.key(0), 3))
        for tree, options, message in (
            (model, {"layers": "block"}, "matches no leaf. Did you mean 'blocks'"),
            (model, {"layers": "blocks", "before": "x"}, "matches no leaf"),
            (model, {"layers": "blocks", "before": "**"}, "Both `layers` and `before`"),
            (model, {"layers": "blocks/0/attn"}, "not plainly a list"),
            (nnx.Dict(a=listed), {"layers": "a"}, "pass `axis`"),
            ({"a": {"l0": square, "l1": square}}, {"layers": "a"}, "a glob with a"),
            (
                {"a": {"u": square, "v": jnp.ones(3)}},
                {"layers": "a"},
                "a/u has 2, a/v has 3",
            ),
            ({"a": square, "b": square}, {"layers": ("a", "b")}, "not plainly"),
            (Transformer(0), {"layers": "blocks/*"}, "not plainly"),
            (model, {"layers": ("blocks", "blocks/0")}, "twice"),
            ({"a": square}, {"layers": "a", "axis": 2}, "no such axis"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                oe.layerwise_decay(tree, 0.5, **options)
        with self.assertRaisesRegex(ValueError, "`factor` must be above 0"):
            oe.layerwise_decay(model, 0, layers="blocks")


if __name__ == "__main__":
    absltest.main()
