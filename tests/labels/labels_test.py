"""Labels and masks, for NNX, linen, Haiku, Equinox and plain trees."""

import re

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features, models
from tests.common import half, with_sgd
from tests.features import flax, linen, nnx

W = jnp.zeros(())
TREE = {"enc": [{"w": W, "b": W}, {"w": W}], "enc2": {"w": W}, "b": W}
RATES = {"linear1": 1e-3, "linear2": 2e-3, "bn": 3e-3}


def name_of(entry):
    return str(entry).strip(".[]'")


def flat(tree):
    pairs = jax.tree_util.tree_leaves_with_path(tree)
    return {"/".join(map(name_of, path)): leaf for path, leaf in pairs}


def selected(mask):
    return {path for path, flag in flat(mask).items() if flag}


def lora():
    return nnx.LoRALinear(3, 2, lora_rank=1, rngs=nnx.Rngs(0))


class SelectorTest(common.TestCase):
    @parameterized.parameters(
        ("enc", "enc/0/w enc/0/b enc/1/w"),
        ("enc/", "enc/0/w enc/0/b enc/1/w"),
        ("enc*", "enc/0/w enc/0/b enc/1/w enc2/w"),
        ("enc/1", "enc/1/w"),
        ("*/w", "enc2/w"),
        ("enc/*/w", "enc/0/w enc/1/w"),
        ("**/b", "enc/0/b b"),
        ("enc/**/0/**/b", "enc/0/b"),
        (re.compile(r"\d/w$"), "enc/0/w enc/1/w enc2/w"),
        (lambda path, leaf: path[:2] == ("enc", 1), "enc/1/w"),
        (lambda path, leaf: "b" in path, "enc/0/b b"),
        (("b", re.compile("2")), "b enc2/w"),
    )
    def test_selects(self, selector, expected):
        expected = set(expected.split())
        self.assertEqual(selected(oe.mask_tree(TREE, selector)), expected)
        self.assertEqual(
            set(flat(oe.get_ema(half(mask=selector).init(TREE)))), expected
        )

    def test_other_glob_characters_are_literal(self):
        tree = {"a.b[0]?": W, "axb0c": W}
        self.assertEqual(selected(oe.mask_tree(tree, "a.b[0]?")), {"a.b[0]?"})

    def test_strings_in_nnx_filters_are_tags(self):
        features.require(features.NNX)
        model = models.MLP()
        model.linear1.bias = nnx.Param(jnp.zeros(4), tag="bn")
        mask = oe.mask_tree(model, nnx.All(nnx.Param, "bn"))
        self.assertEqual(selected(mask), {"linear1/bias"})

    def test_the_first_match_wins(self):
        labels = oe.label_tree(TREE, {"**/b": 0, "enc": 1}, default=2)
        expected = {"enc": [{"w": 1, "b": 0}, {"w": 1}], "enc2": {"w": 2}, "b": 0}
        self.assertEqual(labels, expected)

    def test_exclude_subtracts(self):
        mask = oe.mask_tree(TREE, "enc", exclude="**/w")
        self.assertEqual(selected(mask), {"enc/0/b"})

    @parameterized.parameters(
        lambda: oe.mask_tree(TREE, exclude="ecn2"),
        lambda: oe.mask_tree(TREE, ("b", "ecn2")),
        lambda: oe.label_tree(TREE, {("b", "ecn2"): 0}, default=1),
        lambda: half(mask=("b", "ecn2")).init(TREE),
    )
    def test_a_typo_that_leaves_other_matches_warns(self, call):
        self.assertWarnsRegex(UserWarning, "'ecn2' matches no.*mean 'enc2'", call)

    def test_predicates_see_only_arrays(self):
        tree = {"w": jnp.ones((2, 2)), "p": 0.5, "activation": jnp.tanh}
        self.assertEqual(selected(oe.mask_tree(tree, lambda _, x: x.ndim > 1)), {"w"})
        self.assertEqual(selected(oe.mask_tree(tree, lambda p, _: "p" in p)), {"p"})

    def test_default_labels_are_strings(self):
        self.assertEqual(oe.label_tree([W, {"w": W}]), ["0", {"w": "1"}])

    @parameterized.parameters(
        (
            lambda: oe.label_tree(TREE, {"ecn2": 0}),
            "'ecn2' matches no.*Did you mean 'enc2'",
        ),
        (lambda: oe.label_tree(TREE, {"enc*": 0}), "No rule labels 'b'.*default="),
        (lambda: oe.mask_tree(TREE, "w"), r"Did you mean '\*\*/w'"),
        (lambda: oe.mask_tree(TREE, "b", exclude="**"), "mask is empty"),
        (lambda: oe.label_fn(TREE)({"bb": W}), "no label for 'bb'; the nearest.*'b'"),
    )
    def test_errors(self, call, message):
        self.assertRaisesRegex(ValueError, message, call)

    @parameterized.parameters(
        ["enc/0"],
        [{"enc": [{"w": True, "b": True}, False], "enc2": False, "b": False}],
        [
            lambda p: jax.tree_util.tree_map_with_path(
                lambda k, _: "[0]" in jax.tree_util.keystr(k), p
            )
        ],
    )
    def test_a_mask_inside_groups(self, mask):
        txs = {name: with_sgd(half(mask=mask)) for name in TREE}
        tx = optax.multi_transform(txs, {name: name for name in TREE})
        found = oe.get_ema(common.climb(tx, TREE, 2)[0])
        self.assertEqual(flat(found), {"enc/0/w": 1.25, "enc/0/b": 1.25})

    def test_table(self):
        features.require(features.NNX)
        model = models.MLP()
        for labels in (oe.label_tree(model), oe.label_fn(model)):
            rows = [line.split() for line in oe.label_table(model, labels).splitlines()]
            self.assertIn(["linear1/kernel", "(3,", "4)", "linear1"], rows)
            totals = [["bn", "2", "8"], ["linear1", "2", "16"], ["linear2", "2", "10"]]
            self.assertEqual(rows[-3:], totals)


class NnxLabelsTest(common.TestCase):
    def setUp(self):
        super().setUp()
        features.require(features.NNX)

    @common.named(
        first_key=oe.label_tree,
        names=lambda m: oe.label_tree(m, {name: name for name in RATES}),
        nested_names=lambda m: oe.label_tree(
            m,
            {"bn": {"scale": "bn", "bias": "bn"}, "linear1": "linear1"},
            default="linear2",
        ),
        state=lambda m: oe.label_tree(nnx.state(m, nnx.Param)),
        function=oe.label_fn,
    )
    def test_each_group_trains_at_its_own_rate(self, labels):
        model = models.MLP()
        txs = {name: optax.adam(rate) for name, rate in RATES.items()}
        tx = optax.multi_transform(txs, labels(model))
        before = models.arrays(model)
        models.nnx_step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))
        for path, value in models.arrays(
            model
        ).items():  # Adam's first step is its rate.
            moved = np.abs(value - before[path]).max()
            np.testing.assert_allclose(moved, RATES[path.split("/")[0]], rtol=1e-3)

    @parameterized.parameters(oe.label_tree, oe.label_fn)
    def test_a_rule_on_variable_type_trains_lora(self, labels):
        model = lora()
        txs = {"lora": optax.sgd(0.1), "frozen": optax.set_to_zero()}
        rules = labels(model, {nnx.LoRAParam: "lora"}, default="frozen")
        tx = optax.chain(optax.multi_transform(txs, rules), half(mask=nnx.LoRAParam))
        optimizer, before = (
            nnx.Optimizer(model, tx, wrt=nnx.Param),
            models.arrays(model),
        )
        for _ in range(2):
            models.nnx_step(model, optimizer)
        moved = {k for k, v in models.arrays(model).items() if (v != before[k]).any()}
        self.assertEqual(moved, {"lora/lora_a", "lora/lora_b"})
        self.assertEqual(set(flat(oe.get_ema(optimizer))), moved)

    @parameterized.parameters(
        (
            lambda: oe.mask_tree(models.MLP(), nnx.BatchStat),
            r"\['Param'\]; check `wrt`",
        ),
        (lambda: oe.label_tree(models.MLP(), wrt=nnx.LoRAParam), "no Variable.*wrt="),
        (
            lambda: oe.label_tree(lora(), {nnx.Param: "frozen", nnx.LoRAParam: "lora"}),
            "LoRAParam.*has no effect.*'lora/lora_a'.*move it up",
        ),
    )
    def test_errors(self, call, message):
        self.assertRaisesRegex(ValueError, message, call)

    def test_a_filter_or_a_function_sees_each_variable(self):
        for selector in (nnx.PathContains("kernel"), lambda _, x: x.ndim > 1):
            found = selected(oe.mask_tree(models.MLP(), selector))
            self.assertEqual(found, {"linear1/kernel", "linear2/kernel"})

    def test_a_submodule_named_value(self):
        model = nnx.MultiHeadAttention(1, 2, rngs=nnx.Rngs(0))
        mask = oe.mask_tree(model, "**/value")
        self.assertEqual(selected(mask), {"value/kernel", "value/bias"})
        stored = oe.get_ema(oe.ModelEMA(model, half(mask="**/value")))
        self.assertEqual(set(flat(stored)), selected(mask))

    def test_list_indices(self):
        model = nnx.Sequential(models.MLP(), nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
        for selector in ("layers/1", lambda path, _: path[1] == 1):
            found = selected(oe.mask_tree(model, selector))
            self.assertEqual(found, {"layers/1/kernel", "layers/1/bias"})

    def test_a_tied_weight_answers_to_every_path(self):
        for path in ("embed/kernel", "head/kernel"):
            self.assertEqual(
                selected(oe.mask_tree(models.Tied(), path)), {"embed/kernel"}
            )
        shared = models.Tied()
        model = nnx.Sequential(shared, shared)
        shared.parent = model
        found = selected(oe.mask_tree(model, "layers/1/head/kernel"))
        self.assertEqual(found, {"layers/0/embed/kernel"})


class OtherLibrariesTest(common.TestCase):
    def check(self, params, labels, moved):
        """Only the leaves labelled "train" move, and their average is right."""
        params = jax.tree.map(jnp.zeros_like, params)
        txs = {"train": optax.sgd(1.0), "freeze": optax.set_to_zero()}
        tx = optax.chain(optax.multi_transform(txs, labels), half())
        state, params = common.climb(tx, params, 2)
        found = oe.get_ema(state, params)
        self.assertEqual(jax.tree.structure(found), jax.tree.structure(params))
        for path, value in flat(found).items():
            np.testing.assert_array_equal(value, 1.25 if path == moved else 0)
        self.assertIn(moved, flat(found))
        return state

    @parameterized.parameters(False, True)
    def test_linen_with_partitioned_boxes(self, is_frozen):
        features.require(features.FLAX)
        init = linen.with_partitioning(linen.initializers.ones, (None, "model"))
        layer = linen.Dense(2, kernel_init=init)
        container = flax.core.freeze if is_frozen else dict
        params = container(layer.init(jax.random.key(0), jnp.ones(3)))
        rules = {re.compile("^params/kernel$"): "train"}
        labels = oe.label_tree(params, rules, default="freeze")
        state = self.check(params, labels, "params/kernel/value")
        unboxed = oe.get_ema(state, linen.unbox(params))
        np.testing.assert_array_equal(unboxed["params"]["kernel"], 1.25)

    def test_haiku_keys_with_slashes(self):
        net = hk.transform(lambda x: hk.nets.MLP([2, 2])(x))
        params = net.init(jax.random.key(0), jnp.ones(3))
        labels = oe.label_tree(params, {"mlp/*/linear_1/w": "train"}, default="freeze")
        self.check(params, labels, "mlp/~/linear_1/w")
        self.assertEqual(oe.label_tree(params)["mlp/~/linear_0"]["w"], "mlp/~/linear_0")

    def test_equinox(self):
        features.require(features.EQUINOX)
        model = eqx.nn.MLP(3, 2, 4, 1, use_final_bias=False, key=jax.random.key(0))
        labels = oe.label_fn(model, {"layers/1": "train", "layers/0": "freeze"})
        params = eqx.filter(model, eqx.is_array)
        state = self.check(params, labels, "layers/1/weight")
        averaged = oe.get_ema(state, model)
        self.assertIs(averaged.activation, model.activation)
        np.testing.assert_array_equal(averaged(jnp.ones(3)), 0)
        stored = oe.get_ema(half(mask=oe.mask_tree(model, "**/bias")).init(params))
        self.assertEqual(set(flat(stored)), {"layers/0/bias"})


if __name__ == "__main__":
    absltest.main()
