"""Layer-wise learning rates."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features, models
from tests.features import nnx
from tests.labels.transformer import (
    DEPTH,
    VARIANTS,
    Block,
    Transformer,
    stacked,
    tree_mode,
    weights,
)
from tests.models import flat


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

    def test_the_layers_of_a_sequential(self):
        features.require(features.NNX)
        rngs = nnx.Rngs(0)
        model = nnx.Dict(body=nnx.Sequential(Block(rngs), nnx.relu, Block(rngs)))
        for layers in "body", Block:
            tx = oe.layerwise_decay(model, 0.5, layers=layers)
            found = flat(tx.update(weights(model), ())[0])
            scales = [found[f"body/layers/{n}/norm/scale"][0] for n in (0, 2)]
            self.assertEqual(scales, [0.25, 0.5])

    def test_lists_layers_and_stacks_follow_one_another(self):
        features.require(features.NNX)
        lists, stack = Transformer().blocks, Transformer(axis=1).blocks
        model = nnx.Dict(a=lists, b=Block(nnx.Rngs(0)), c=stack)
        tx = oe.layerwise_decay(model, 0.5, layers=("a", "b", "c"))
        found = flat(tx.update(weights(model), ())[0])
        names = "a/0", "a/1", "a/2", "b", "c"
        scales = np.hstack([found[f"{x}/norm/scale"][0] for x in names])
        np.testing.assert_array_equal(scales, 0.5 ** np.arange(7, 0, -1))

    def test_stacks_of_plain_arrays_follow_one_another(self):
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
            tx = oe.layerwise_decay(params, 0.5, layers="blocks", axis=0)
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
                {"layers": "a", "axis": 0},
                "a/u has 2, a/v has 3",
            ),
            ({"a": square, "b": square}, {"layers": ("a", "b")}, "not plainly"),
            (Transformer(0), {"layers": "blocks/*"}, "name that instead"),
            (model, {"layers": ("blocks", "blocks/0")}, "twice"),
            ({"a": square}, {"layers": "a", "axis": 2}, "no such axis"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                oe.layerwise_decay(tree, 0.5, **options)
        with self.assertRaisesRegex(ValueError, "`factor` must be above 0"):
            oe.layerwise_decay(model, 0, layers="blocks")


def abstract(shapes):
    return {name: jax.ShapeDtypeStruct(x, jnp.float32) for name, x in shapes.items()}


def scalars(*paths):
    return dict.fromkeys(paths, jnp.ones(()))


def nested(*paths):
    tree = {}
    for path in paths:
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = jnp.ones(())
    return tree


def exponents(tree, **options):
    """The power of the factor that each leaf gets, in the tree's order."""
    return (-np.log2(jax.tree.leaves(factors(tree, **options)))).tolist()


class RealLayoutsTest(common.TestCase):
    STAGES = (
        "stages/0/blocks/0/w",
        "stages/0/blocks/1/w",
        "stages/1/blocks/0/w",
        "stages/1/down/w",
    )

    @parameterized.parameters("h", "h.*", "h/*")
    def test_a_flat_dict_has_one_layer_for_each_number(self, layers):
        parts = "attn.c_attn.weight", "attn.c_attn.bias", "ln_1.weight"
        blocks = [f"h.{n}.{part}" for n in range(6) for part in parts]
        params = scalars("wte.weight", *blocks, "ln_f.weight")
        tx = oe.layerwise_decay(params, 0.8, layers=layers, before="wte", after="ln_f")
        scaled, _ = tx.update(params, tx.init(params))
        powers = [7, *np.repeat(np.arange(6, 0, -1), 3), 0]
        actual = [scaled[name] for name in params]
        np.testing.assert_allclose(actual, 0.8 ** np.array(powers), rtol=1e-6)

    @parameterized.parameters(False, True)
    def test_a_leaf_between_layers_is_an_error(self, is_flat):
        tree = nested(*self.STAGES)
        if is_flat:
            tree = scalars(*(x.replace("/", ".") for x in self.STAGES))
        with self.assertRaisesRegex(ValueError, "stages.1.down.w.*between.*a tuple"):
            oe.layerwise_decay(tree, 0.5, layers="stages/*/blocks/*")

    def test_a_tuple_joins_it_to_a_block(self):
        layers = "stages/0/blocks", ("stages/1/down", "stages/1/blocks/0")
        self.assertEqual(exponents(nested(*self.STAGES), layers=layers), [3, 2, 1, 1])

    def test_towers_need_an_order(self):
        tree = nested("decoder/layers/0/w", "encoder/layers/0/w", "encoder/layers/1/w")
        with self.assertRaisesRegex(ValueError, "decoder.*encoder.*as one tuple"):
            oe.layerwise_decay(tree, 0.5, layers="*/layers/*")
        in_order = "encoder/layers", "decoder/layers"
        self.assertEqual(exponents(tree, layers=in_order), [1, 3, 2])

    def test_towers_of_one_type_need_an_order(self):
        features.require(features.NNX)
        model = nnx.Dict(encoder=Transformer(), decoder=Transformer())
        with self.assertRaisesRegex(ValueError, "their order is unknown"):
            oe.layerwise_decay(model, 0.5, layers=Block)

    def test_with_after_no_leaf_is_forgotten(self):
        tree = nested("blocks/0/w", "embed", "head", "register_token")
        options = {"layers": "blocks", "after": "head"}
        with self.assertRaisesRegex(ValueError, "leave out 'register_token'"):
            oe.layerwise_decay(tree, 0.5, before="embed", **options)
        before = "embed", "register_token"
        self.assertEqual(exponents(tree, before=before, **options), [1, 2, 0, 2])

    def test_a_frozen_leaf_needs_no_place(self):
        features.require(features.NNX)
        model = Transformer(tied=False)
        wrt = oe.wrt_filter(model, exclude="embed")
        tx = oe.layerwise_decay(model, 0.5, layers="blocks", after="a_head", wrt=wrt)
        table = oe.label_table(model, tx, wrt=wrt)
        self.assertRegex(table, r"blocks/0/norm/scale +\(4,\) +0.125\n")
        self.assertNotIn("embed", table)

    def test_a_list_that_holds_one_list_is_an_error(self):
        tree = {"blocks": [[jnp.ones(()), jnp.ones(())]]}
        with self.assertRaisesRegex(ValueError, "Pass 'blocks/0' as `layers`"):
            oe.layerwise_decay(tree, 0.5, layers="blocks")
        self.assertEqual(exponents(tree, layers="blocks/0"), [2, 1])

    def test_as_many_layers_as_features_need_an_axis(self):
        features.require(features.NNX)
        model = nnx.Dict(blocks=stacked(lambda x: nnx.Linear(3, 3, rngs=x), 3, axis=1))
        with self.assertRaisesRegex(ValueError, "all fit its weights.*`axis`"):
            oe.layerwise_decay(model, 0.5, layers="blocks")
        tx = oe.layerwise_decay(model, 0.5, layers="blocks", axis=1)
        self.assertRegex(
            oe.label_table(model, tx), "kernel.* 0.125 to 0.5 along axis 1"
        )

    def test_the_table_refuses_a_chain(self):
        tree = {"blocks": jnp.ones(2)}
        tx = optax.chain(oe.layerwise_decay(tree, 0.5, layers="blocks"))
        with self.assertRaisesRegex(TypeError, "and not a chain"):
            oe.label_table(tree, tx)


def timm_layers(stages, depths):
    """The layers as timm counts them. docs/labels.md has the same loop."""
    layers = []
    for stage, depth in enumerate(depths):
        blocks = [[f"{stages}.{stage}.blocks.{n}"] for n in range(depth)]
        if stage > 0:
            blocks[0].append(f"{stages}.{stage}.downsample")
        layers += blocks
    return layers


class TimmTest(common.TestCase):
    """`make published-models` records timm's own factors."""

    RECORD = json.loads((common.DATA / "timm_layer_decay.json").read_text())
    STEM = "cls_token", "pos_embed", "patch_embed"

    def differences(self, name, **options):
        """The weights whose factors are not timm's."""
        recorded = self.RECORD["models"][name]
        params = abstract({key: shape for key, (shape, _) in recorded.items()})
        tx = oe.layerwise_decay(params, self.RECORD["factor"], **options)
        ones = {key: np.ones([1] * x.ndim, "f") for key, x in params.items()}
        scaled, _ = tx.update(ones, tx.init(ones))
        return [k for k, (_, x) in recorded.items() if not np.isclose(scaled[k], x)]

    def test_the_plain_call_differs_only_in_a_vits_last_norm(self):
        differences = self.differences(
            "vit_base_patch16_224",
            layers="blocks",
            before=self.STEM,
            after=("norm", "head"),
        )
        self.assertEqual(differences, ["norm.weight", "norm.bias"])

    def test_vit(self):
        layers = [[f"blocks.{n}"] for n in range(12)]
        layers[-1].append("norm")
        options = {"layers": layers, "before": self.STEM, "after": "head"}
        self.assertEmpty(self.differences("vit_base_patch16_224", **options))

    def test_convnext(self):
        layers = timm_layers("stages", (3, 3, 9, 3))
        options = {"layers": layers, "before": "stem", "after": "head"}
        self.assertEmpty(self.differences("convnext_tiny", **options))

    def test_swin(self):
        layers = timm_layers("layers", (2, 2, 6, 2))
        layers[-1].append("norm")
        options = {"layers": layers, "before": "patch_embed", "after": "head"}
        self.assertEmpty(self.differences("swin_tiny_patch4_window7_224", **options))


if __name__ == "__main__":
    absltest.main()
