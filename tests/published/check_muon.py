"""Gives Muon's axes to published models, and checks them against each layer's output.

The models are abstract, at their published sizes. One layer of each kind and shape is
then filled with random weights. Its own output must equal a plain matrix product over
the axes that it was given.
"""

import copy
import math
import warnings

import equimo.models
import equinox as eqx
import jax
import jax.numpy as jnp
import jimm
import numpy as np
import optax
from flax import nnx
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3
from tunix.models.qwen3 import model as qwen3

import optax_ema_ext as oe

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
EXPERTS = {"**/mlp/*_proj": optax.contrib.MuonDimensionNumbers(-2, -1)}


def tunix(model_type, config):
    return nnx.eval_shape(lambda: model_type(config, rngs=nnx.Rngs(0)))


# Each has a function that builds it, and the arguments of muon_dimensions.
MODELS = {
    "Tunix's Gemma 3 4B": (
        lambda: tunix(gemma3.Gemma3, gemma3.ModelConfig.gemma3_4b_pt()),
        {},
    ),
    "Tunix's Llama 3.1 8B": (
        lambda: tunix(llama3.Llama3, llama3.ModelConfig.llama3p1_8b()),
        {"exclude": "lm_head"},
    ),
    "Tunix's Qwen3 30B-A3B": (
        lambda: tunix(qwen3.Qwen3, qwen3.ModelConfig.qwen3_30b_a3b()),
        {"exclude": "lm_head", "rules": EXPERTS},
    ),
    "jimm's ViT-B/16": (
        lambda: nnx.eval_shape(lambda: jimm.VisionTransformer(rngs=nnx.Rngs(0))),
        {"exclude": "classifier"},
    ),
    "Equimo's ViT-B/16": (
        lambda: eqx.filter_eval_shape(equimo.models.vit_base_patch16_224, key=KEY),
        {"exclude": "head"},
    ),
    "Equimo's ConvNeXt-T": (
        lambda: eqx.filter_eval_shape(equimo.models.convnext_t, key=KEY),
        {"exclude": "head"},
    ),
}


def plain(path):
    return tuple(jax.tree_util.keystr([x], simple=True) for x in path)


def shapes_of(model):
    if isinstance(model, nnx.Module):
        model = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    leaves = jax.tree.leaves_with_path(model)
    return {plain(path): x.shape for path, x in leaves if hasattr(x, "shape")}


def axes_of(model, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        numbers = oe.muon_dimensions(model, **options)
    for warning in caught:
        if warning.category is UserWarning:
            print(f"  {warning.message}")
    if callable(numbers):
        numbers = numbers(model)
    leaves = jax.tree.leaves_with_path(
        numbers, lambda x: isinstance(x, optax.contrib.MuonDimensionNumbers)
    )
    return {plain(path): x for path, x in leaves}


def is_hidden(path, shape, head):
    """A matrix of any kind, but for the head and the token embedding."""
    is_matrix = sum(size > 1 for size in shape) > 1
    return is_matrix and path[0] != head and path[-1] != "input_embedding"


def at(model, path):
    for name in path:
        model = model[int(name)] if name.isdigit() else getattr(model, name)
    return model


def random(shape):
    """These are exact in bfloat16, in which some of the layers compute."""
    return RNG.integers(-4, 5, shape, np.int8).astype(np.float32) / 64


def as_matrices(weight, numbers):
    """The weight with the shape [batch, inputs, outputs]."""
    inputs, outputs = ((np.atleast_1d(x) % weight.ndim).tolist() for x in numbers)
    batch = [n for n in range(weight.ndim) if n not in inputs + outputs]
    sizes = [math.prod(weight.shape[n] for n in x) for x in (batch, inputs, outputs)]
    return weight.transpose(batch + inputs + outputs).reshape(sizes)


def filled(layer, weights):
    """A copy with these weights, in which every other weight is 0."""
    if isinstance(layer, eqx.Module):
        layer = jax.tree.map(lambda x: jnp.zeros(x.shape), layer)
        return eqx.tree_at(lambda x: x.weight, layer, weights["weight"])
    layer = copy.deepcopy(layer)
    for path, variable in nnx.iter_graph(layer):
        if isinstance(variable, nnx.Param):
            value = weights.get("/".join(path), np.zeros(variable.shape, np.float32))
            variable.set_value(jnp.asarray(value))
    return layer


def is_close(actual, expected):
    actual = np.asarray(actual, np.float32).ravel()
    return np.linalg.norm(actual - expected.ravel()) < 0.02 * np.linalg.norm(expected)


def one_token(layer, input_sizes):
    """An input of the layer, with one position."""
    if hasattr(layer, "einsum_str"):
        rank = len(layer.einsum_str.split(",")[0])
        return random([1] * (rank - len(input_sizes)) + input_sizes)
    return random(input_sizes)


def check_product(layer, name, shape, numbers):
    weight = random(shape)
    x = one_token(layer, [shape[n] for n in numbers.reduction_axis])
    matrices = as_matrices(weight, numbers)
    layer = filled(layer, {name: weight})
    is_stacked = len(matrices) > 1
    output = nnx.vmap(lambda layer: layer(x))(layer) if is_stacked else layer(x)
    assert is_close(output, x.ravel() @ matrices)


def check_convolution(layer, name, shape, numbers):
    """The image is one patch, so the product is the output at the middle position."""
    weight = random(shape)
    (matrix,) = as_matrices(weight, numbers)
    groups = getattr(layer, "groups", 1)
    patches = random([groups, *(shape[n] for n in numbers.reduction_axis)])
    by_group = matrix.reshape(len(matrix), groups, -1)
    expected = np.einsum("gi,igo->go", patches.reshape(groups, -1), by_group)
    layer = filled(layer, {name: weight})
    if isinstance(layer, eqx.Module):  # Its channels come first.
        output = np.moveaxis(layer(np.concatenate(patches)), 0, -1)
    else:
        output = layer(patches)[0]
    height, width, _ = output.shape
    assert is_close(output[height // 2, width // 2], expected)


def check_experts(layer, axes):
    """The router is 0, so a token goes to the first few experts in equal shares."""
    weights = {name: random(getattr(layer, name).shape) for name in axes}
    gate, up, down = (
        as_matrices(weights[name], axes[name])[: layer.experts_per_tok]
        for name in ("gate_proj", "up_proj", "down_proj")
    )
    x = random((1, 1, gate.shape[1]))
    expected = np.mean((jax.nn.silu(x @ gate) * (x @ up)) @ down, axis=0)
    assert is_close(filled(layer, weights)(x), np.asarray(expected))


def check_layers(model, shapes, axes):
    """Returns the number of distinct layers."""
    seen = set()
    for path, numbers in axes.items():
        *place, name = path
        layer = at(model, place)
        kind = type(layer), getattr(layer, "einsum_str", None), shapes[path], numbers
        if kind in seen:
            continue
        seen.add(kind)
        if isinstance(layer, qwen3.MoELayer):
            siblings = {k[-1]: x for k, x in axes.items() if k[:-1] == path[:-1]}
            check_experts(layer, siblings)
        elif isinstance(layer, nnx.Conv | eqx.nn.Conv):
            check_convolution(layer, name, shapes[path], numbers)
        else:
            check_product(layer, name, shapes[path], numbers)
    return len(seen)


def check_that_the_experts_need_their_rule(model):
    try:
        oe.muon_dimensions(model, exclude="lm_head")
    except ValueError as error:
        assert "_proj" in str(error) and "`rules`" in str(error), error
    else:
        raise AssertionError("The experts went to Adam.")


def check(name, build, options):
    print(name, flush=True)
    model = build()
    shapes = shapes_of(model)
    axes = axes_of(model, options)
    head = options.get("exclude")
    hidden = {k: math.prod(x) for k, x in shapes.items() if is_hidden(k, x, head)}
    assert axes.keys() <= hidden.keys(), axes.keys() - hidden.keys()
    share = sum(hidden[path] for path in axes) / sum(hidden.values())
    print(f"  Muon has {share:.2%} of {sum(hidden.values()):,} hidden weights.")
    assert share >= 0.99
    if "rules" in options:
        check_that_the_experts_need_their_rule(model)
    print(f"  Its {check_layers(model, shapes, axes)} kinds of matrix are right.")


if __name__ == "__main__":
    for name, (build, options) in MODELS.items():
        check(name, build, options)
