"""Which weights Muon trains, and along which axes."""

import shutil
import string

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
from tests.labels.transformer import (
    VARIANTS,
    Transformer,
    chosen,
    stacked,
    tree_mode,
    weights,
)
from tests.models import flat


def numbers(inputs, outputs):
    return optax.contrib.MuonDimensionNumbers(inputs, outputs)


def as_matrices(weight, axes):
    """The weight with the shape [batch, inputs, outputs], as Muon sees it."""
    batch = [n for n in range(weight.ndim) if n not in axes[0] + axes[1]]
    sizes = [int(np.prod([weight.shape[n] for n in x])) for x in (batch, *axes)]
    return np.transpose(weight, [*batch, *axes[0], *axes[1]]).reshape(sizes)


def linear(inputs=2, outputs=3):
    return nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0))


class OwnEinsum(models.Module):
    """As Gemma's and Llama's are written. It does not store its shape."""

    def __init__(self, equation, weight):
        self.einsum_str = equation
        self.w = nnx.Param(jnp.asarray(weight))


class Experts(models.Module):
    def __init__(self):
        self.router = linear(4, 8)
        self.up = nnx.Param(jnp.ones((8, 4, 6)))
        self.down = nnx.Param(jnp.ones((8, 6, 4)))


class MuonCase(common.TestCase):
    def setUp(self):
        super().setUp()
        features.require(features.MUON)


class MuonTest(MuonCase):
    @chex.variants(**VARIANTS)
    @parameterized.parameters(None, 0, 1)
    def test_the_updates_are_those_of_rules_by_hand(self, axis):
        def in_stack(inputs, outputs):
            def moved(axes):
                return tuple(n + (axis is not None and n >= axis) for n in axes)

            return numbers(moved(inputs), moved(outputs))

        model = Transformer(axis)
        rules = {
            "**/out/kernel": in_stack((0, 1), (2,)),
            "**/attn/*/kernel": in_stack((0,), (1, 2)),
            "**/conv/kernel": in_stack((0, 1), (2,)),
            ("**/mlp/kernel", nnx.LoRAParam): in_stack((0,), (1,)),
            "**": None,
        }
        by_hand, ours = oe.label_tree(model, rules), oe.muon_dimensions(model)
        self.assertEqual(ours, by_hand)
        abstract = nnx.eval_shape(lambda: Transformer(axis))
        self.assertEqual(oe.muon_dimensions(abstract), by_hand)
        params = weights(model)

        def updates(axes, variant):
            tx = optax.contrib.muon(0.1, muon_weight_dimension_numbers=axes)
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
        model.mix = nnx.Param(jnp.ones((2, 3)))
        model.place = nnx.Param(jnp.ones((2, 3)))
        model.token = nnx.Param(jnp.ones((1, 1, 3)))
        with self.assertWarnsRegex(UserWarning, "train 'mix', 'place', whose"):
            self.assertIsNone(oe.muon_dimensions(model)["place"])
        oe.muon_dimensions(model, exclude=("mix", "place"))

    def test_bare_experts_are_an_error_without_a_rule(self):
        with self.assertRaisesRegex(ValueError, r"92.3% .*'down', 'up'.*`rules`"):
            oe.muon_dimensions(Experts())

    def test_one_rule_covers_the_experts(self):
        axes = oe.muon_dimensions(Experts(), rules={("up", "down"): numbers(1, 2)})
        expected = {"up": (1, 2), "down": (1, 2), "router/kernel": ((0,), (1,))}
        self.assertEqual(flat(axes), expected | {"router/bias": None})

    def test_rules_go_first(self):
        rules = {"embed": numbers(0, 1), "blocks": None}
        model = Transformer(tied=False)
        axes = oe.muon_dimensions(model, exclude=("embed", "a_head"), rules=rules)
        self.assertEqual(chosen(axes), {"embed/embedding"})

    def test_a_type_wins_over_its_name(self):
        class LinearWithNorm(nnx.Linear):
            pass

        class OwnNorm(nnx.Module):
            def __init__(self):
                self.scale = nnx.Param(jnp.ones((2, 3)))

        model = nnx.Dict(a=LinearWithNorm(2, 3, rngs=nnx.Rngs(0)), b=OwnNorm())
        self.assertEqual(chosen(oe.muon_dimensions(model)), {"a/kernel"})

    @parameterized.parameters(False, True)
    def test_a_transposed_convolution_is_a_product(self, transpose_kernel):
        layer = nnx.ConvTranspose(
            2, 3, (1, 1), transpose_kernel=transpose_kernel, rngs=nnx.Rngs(0)
        )
        axes = oe.muon_dimensions(layer)["kernel"]
        (matrix,) = as_matrices(layer.kernel[...], axes)
        x = jnp.float32([1, -2])
        np.testing.assert_allclose(layer(x[None, None])[0, 0], x @ matrix, rtol=1e-5)
        self.assertContainsSubset((0, 1), axes.reduction_axis)

    def test_the_table_shows_the_axes(self):
        layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
        table = oe.label_table(layer, oe.muon_dimensions(layer))
        self.assertRegex(table, r"out/kernel +\(2, 4, 8\) +Muon \(in 0, 1; out 2\)\n")
        self.assertRegex(table, r"\nAdam +4 +32\n")

    @parameterized.parameters(
        ({"exclude": "haed"}, ValueError, "matches no leaf"),
        ({"exclude": "blocks"}, ValueError, "No matrix"),
        ({"rules": {"blcks": None}}, ValueError, "matches no leaf"),
        ({"rules": {"blocks": (0, 1)}}, TypeError, "A rule gives"),
    )
    def test_bad_input(self, options, error, message):
        with self.assertRaisesRegex(error, message):
            oe.muon_dimensions(Transformer(), **options)

    @parameterized.parameters((0, 2), (1, -1), ((0, 1), 1))
    def test_a_rule_must_fit_its_weights(self, inputs, outputs):
        with self.assertRaisesRegex(ValueError, r"does not fit 'kernel'.*\(2, 3\)"):
            oe.muon_dimensions(linear(), rules={"kernel": numbers(inputs, outputs)})

    def test_a_state_has_no_types(self):
        with self.assertRaisesRegex(TypeError, "needs an NNX or an Equinox Module"):
            oe.muon_dimensions(weights(Transformer()))


def fused_keys_and_values(rngs):
    return nnx.Einsum("btd,chdk->cbthk", (2, 4, 12, 5), rngs=rngs)


class StackTest(MuonCase):
    @parameterized.parameters(0, 1, 2)
    def test_a_rule_for_one_layer_is_refused_for_a_stack(self, axis):
        model = stacked(fused_keys_and_values, 3, axis)
        with self.assertRaisesRegex(ValueError, f"along axis {axis}, .* overlooks"):
            oe.muon_dimensions(model, rules={"kernel": numbers(2, (1, 3))})

    @parameterized.parameters(
        (3, 0, 0, 1), (3, 0, 1, 0), (3, 1, 0, 1), (3, 1, -2, -1), (8, 0, 0, 1)
    )
    def test_layers_are_never_a_side_of_the_matrix(self, depth, axis, inputs, outputs):
        model = stacked(lambda rngs: nnx.Linear(8, 6, rngs=rngs), depth, axis)
        with self.assertRaisesRegex(ValueError, "overlooks"):
            oe.muon_dimensions(model, rules={"kernel": numbers(inputs, outputs)})

    @parameterized.parameters((1, 2), (2, 1), (-2, -1), (2, (0, 1)))
    def test_a_rule_may_transpose_a_stack_or_join_its_parts(self, inputs, outputs):
        keys = jax.random.split(jax.random.key(0), 3)
        model = eqx.filter_vmap(lambda key: eqx.nn.Linear(8, 6, key=key))(keys)
        axes = oe.muon_dimensions(model, rules={"weight": numbers(inputs, outputs)})
        self.assertEqual(axes(model).weight, numbers(inputs, outputs))

    def test_negative_axes_update_each_layer_of_a_stack_as_if_it_were_alone(self):
        def update(model, gradient):
            axes = oe.muon_dimensions(model, rules={"kernel": numbers(-2, (-3, -1))})
            tx = optax.contrib.muon(1.0, muon_weight_dimension_numbers=axes)
            params = nnx.state(model, nnx.Param)
            grads = jax.tree.map(lambda _: gradient, params)
            updates, _ = tx.update(grads, tx.init(params), params)
            return jax.tree.leaves(updates)[0]

        gradients = jax.random.normal(jax.random.key(0), (3, 2, 4, 12, 5))
        together = update(stacked(fused_keys_and_values, 3, 0), gradients)
        alone = update(fused_keys_and_values(nnx.Rngs(0)), gradients[1])
        np.testing.assert_allclose(together[1], alone, atol=1e-5)

    @parameterized.parameters((0, (1,), (2,)), (1, (0,), (2,)))
    def test_as_many_layers_as_features_need_an_axis(self, axis, inputs, outputs):
        def make(rngs):
            return nnx.Linear(3, 3, use_bias=False, rngs=rngs)

        model = stacked(make, 3, axis)
        with self.assertRaisesRegex(ValueError, r"axes \[0, 1, 2\].*`axis`"):
            oe.muon_dimensions(model)
        axes = oe.muon_dimensions(model, axis=axis)
        self.assertEqual(axes["kernel"], (inputs, outputs))

    def test_the_axis_is_the_one_that_fits_all_the_layers(self):
        def make(rngs):
            square = nnx.Linear(3, 3, rngs=rngs)
            return nnx.Dict(square=square, other=nnx.Linear(2, 5, rngs=rngs))

        axes = oe.muon_dimensions(stacked(make, 3, axis=1))
        self.assertEqual(axes["square"]["kernel"], ((0,), (2,)))


def random_einsum(rng):
    """The letters of an input, a weight and a result, and the size of each."""
    letters = list(rng.choice(list(string.ascii_letters), 6, replace=False))
    sizes = dict(zip(letters, rng.integers(2, 4, 6).tolist(), strict=True))
    inputs = "".join(rng.choice(letters, rng.integers(1, 5), replace=False))
    weight = "".join(rng.choice(letters, rng.integers(2, 5), rng.random() < 0.1))
    used = sorted(set(inputs + weight))
    kept = [x for x in used if rng.random() < (0.3 if x in inputs else 0.95)]
    return inputs, weight, "".join(rng.permutation(kept)), sizes


class EinsumTest(MuonCase):
    def assert_is_a_product(self, rng, letters, axes):
        """It checks one position of the input, so that has only the weight's axes."""
        inputs, weight, result, sizes = letters
        w = rng.normal(size=[sizes[x] for x in weight])
        x = rng.normal(size=[sizes[k] if k in weight else 1 for k in inputs])
        reduced, outputs = ("".join(weight[n] for n in each) for each in axes)
        batch = "".join(k for k in weight if k not in reduced + outputs)
        matrices = as_matrices(w, axes)
        rows = np.einsum(f"{inputs}->{batch}{reduced}", x).reshape(len(matrices), 1, -1)
        output = np.einsum(f"{inputs},{weight}->{result}", x, w)
        output = np.einsum(f"{result}->{batch}{outputs}", output)
        np.testing.assert_allclose(output.ravel(), (rows @ matrices).ravel())

    @parameterized.parameters(False, True)
    def test_the_axes_are_right_or_the_layer_is_reported(self, is_own):
        rng = np.random.default_rng(is_own)
        known = 0
        for _ in range(150):
            letters = inputs, weight, result, sizes = random_einsum(rng)
            equation = f"{inputs},{weight}->{result}"
            shape = tuple(sizes[x] for x in weight)
            if is_own:
                layer = OwnEinsum(equation, np.ones(shape, "f"))
            else:
                layer = nnx.Einsum(
                    equation,
                    shape,
                    kernel_init=lambda _, x, __: np.ones(x, "f"),
                    rngs=nnx.Rngs(0),
                )
            try:
                (axes,) = filter(None, flat(oe.muon_dimensions(layer)).values())
            except ValueError as error:
                self.assertIn("do not show which axes", str(error), equation)
            else:
                self.assert_is_a_product(rng, letters, axes)
                known += 1
        self.assertBetween(known, 40, 140)

    @parameterized.parameters(
        ("BTD,NDH->BTNH", (2, 8, 4), (1,), (0, 2)),
        ("BSD,CKDH->CBSKH", (2, 3, 8, 4), (2,), (0, 1, 3)),
        ("BTNH,NHD->BTD", (2, 4, 8), (0, 1), (2,)),
        ("...F,NHF->...NH", (2, 4, 8), (2,), (0, 1)),
        ("BEX, EXY -> BEY", (2, 4, 8), (1,), (2,)),
        ("ab,bc", (4, 8), (0,), (1,)),
    )
    def test_the_layers_of_language_models(self, equation, shape, inputs, outputs):
        layer = OwnEinsum(equation, np.ones(shape, "f"))
        self.assertEqual(oe.muon_dimensions(layer)["w"], (inputs, outputs))

    def test_a_weight_that_may_be_the_first_operand_is_unknown(self):
        with self.assertRaisesRegex(ValueError, "do not show which axes"):
            oe.muon_dimensions(OwnEinsum("DNH,BTD->BTNH", np.ones((8, 2, 4), "f")))


class EquinoxTest(MuonCase):
    def model(self):
        key = jax.random.key(0)
        return {
            "attention": eqx.nn.MultiheadAttention(2, 4, key=key),
            "conv": eqx.nn.Conv2d(4, 6, 3, groups=2, key=key),
            "embed": eqx.nn.Embedding(5, 4, key=key),
            "mlp": eqx.nn.MLP(4, 2, width_size=8, depth=1, key=key),
            "norm": eqx.nn.LayerNorm((2, 4)),
            "up": eqx.nn.ConvTranspose1d(2, 3, 4, key=key),
        }

    def test_the_axes(self):
        model = self.model()
        axes = oe.muon_dimensions(model)(model)
        self.assertEqual(axes["attention"].query_proj.weight, ((1,), (0,)))
        self.assertEqual(axes["conv"].weight, ((1, 2, 3), (0,)))
        self.assertEqual(axes["up"].weight, ((1, 2), (0,)))
        for_adam = axes["conv"].bias, axes["embed"].weight, axes["norm"].weight
        self.assertEqual(for_adam, (None, None, None))

    def test_optax_trains_each_weight_with_its_optimizer(self):
        """Of a gradient of ones, Adam makes equal updates, whatever the shape."""
        model = self.model()["mlp"]
        params = eqx.filter(model, eqx.is_array)
        axes = oe.muon_dimensions(model, exclude="layers/1")
        tx = optax.contrib.muon(0.1, muon_weight_dimension_numbers=axes)
        ones = jax.tree.map(jnp.ones_like, params)
        first, last = jax.jit(tx.update)(ones, tx.init(params), params)[0].layers
        np.testing.assert_allclose(last.weight, first.bias[0], rtol=1e-5)
        by_hand = optax.contrib.muon(0.1, muon_weight_dimension_numbers=numbers(1, 0))
        weight = jnp.ones((8, 4))
        expected, _ = by_hand.update(weight, by_hand.init(weight), weight)
        np.testing.assert_allclose(first.weight, expected, rtol=1e-3)

    def test_an_ensemble_is_a_stack(self):
        keys = jax.random.split(jax.random.key(0), 5)
        model = eqx.filter_vmap(lambda key: eqx.nn.Linear(2, 3, key=key))(keys)
        self.assertEqual(oe.muon_dimensions(model)(model).weight, ((2,), (1,)))


class UpgradeTest(MuonCase):
    """The sample is `tx`'s state after one step, with the axes of commit daf7cc8."""

    def model(self):
        class GatedNorm(nnx.Linear):
            pass

        rngs = nnx.Rngs(0)
        return nnx.Dict(
            dense=nnx.Linear(2, 3, rngs=rngs),
            gate=GatedNorm(2, 3, rngs=rngs),
            mix=nnx.Einsum("ab,bc->ac", (2, 3), rngs=rngs),
            own=OwnEinsum("ab,bc->ac", np.ones((2, 3), "f")),
            up=nnx.ConvTranspose(2, 3, 2, rngs=rngs),
        )

    def tx(self, model, **options):
        axes = oe.muon_dimensions(model, **options)
        return optax.contrib.muon(0.1, muon_weight_dimension_numbers=axes)

    def step(self, tx, state, params):
        grads = jax.tree.map(
            lambda x: jnp.arange(1.0, x.size + 1).reshape(x.shape), params
        )
        return tx.update(grads, state, params)

    def test_the_changelogs_exclude_keeps_a_checkpoint_loading(self):
        features.require(features.ORBAX)
        model = self.model()
        params = weights(model)
        path = self.folder()
        shutil.unpack_archive(common.DATA / "muon_daf7cc8.zip", path)

        def resume(tx):
            restored = ocp.StandardCheckpointer().restore(path, tx.init(params))
            return self.step(tx, restored, params)

        with self.assertRaises(TypeError):  # Orbax leaves the missing moments None.
            resume(self.tx(model))

        changelog = (common.DATA.parents[1] / "CHANGELOG.md").read_text()
        self.assertIn("`exclude=(nnx.Einsum, nnx.ConvTranspose, MyEinsum)`", changelog)
        tx = self.tx(model, exclude=(nnx.Einsum, nnx.ConvTranspose, OwnEinsum, "gate"))
        _, state = self.step(tx, tx.init(params), params)
        chex.assert_trees_all_close(resume(tx), self.step(tx, state, params), rtol=1e-4)


if __name__ == "__main__":
    absltest.main()
