"""What the type and the attributes of one layer say about its weights."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from optax_ema_ext._tree import _releases

Role = Literal["input", "output", "batch"]
_EQUATION = re.compile(r"(?P<input>[\w.]*),(?P<weight>\w+)(->(?P<result>[\w.]*))?")
# Many models define their own norms and embeddings, so such layers are known by name.
_ADAM_CLASS = re.compile(r"(Norm|Embed|Embedder|Embedding)$")
_ADAM_ATTRIBUTE = re.compile(r"^bias$|embed(ding)?s?$")


class Axis(NamedTuple):
    """One axis of a weight that is not stacked. Its size may be unknown."""

    role: Role
    size: int | None


Layout = Mapping[str, tuple[Axis, ...]]  # For each matrix of a layer, by attribute.
Shapes = Mapping[str, tuple[int, ...]]  # For each weight of a layer, by attribute.


def _axes(role: Role, *sizes: int) -> tuple[Axis, ...]:
    return tuple(Axis(role, size) for size in sizes)


def _product(inputs: int, outputs: int) -> tuple[Axis, ...]:
    """The axes of a matrix that has its inputs first."""
    return Axis("input", inputs), Axis("output", outputs)


def _transposed_product(inputs: int, outputs: int) -> tuple[Axis, ...]:
    """The axes of a matrix that has its outputs first."""
    return Axis("output", outputs), Axis("input", inputs)


def layouts(layer: Any, shapes: Shapes) -> list[Layout]:
    """Each layout that a layer's matrices may have. An unknown layer has none."""
    candidates = [*_of_flax(layer, shapes), *_of_equinox(layer)]
    if not candidates:
        candidates = _of_an_einsum(layer, shapes)
    return [layout for layout in candidates if layout.keys() <= shapes.keys()]


def _of_flax(layer: Any, shapes: Shapes) -> Iterator[Layout]:
    """The layouts of one of NNX's own layers."""
    nnx = _releases.loaded_nnx()
    if nnx is None:
        return
    if isinstance(layer, nnx.Linear):
        yield {"kernel": _product(layer.in_features, layer.out_features)}
    elif isinstance(layer, nnx.LinearGeneral):
        batch = _axes("batch", *layer.batch_axis.values())
        inputs = _axes("input", *layer.in_features)
        outputs = _axes("output", *layer.out_features)
        yield {"kernel": batch + inputs + outputs}
    elif isinstance(layer, nnx.ConvTranspose) and layer.transpose_kernel:
        *window, outputs, inputs = layer.kernel_shape
        yield {"kernel": _axes("input", *window) + _transposed_product(inputs, outputs)}
    elif isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        *window, inputs, outputs = layer.kernel_shape
        yield {"kernel": _axes("input", *window) + _product(inputs, outputs)}
    elif isinstance(layer, nnx.LoRA):
        for rank in set(shapes.get("lora_a", ())):  # The layer does not store its rank.
            yield {
                "lora_a": _product(layer.in_features, rank),
                "lora_b": _product(rank, layer.out_features),
            }


def _of_equinox(layer: Any) -> Iterator[Layout]:
    """The layouts of one of Equinox's own layers."""
    nn = sys.modules.get("equinox.nn")
    if nn is None:
        return
    if isinstance(layer, nn.Linear):
        inputs = 1 if layer.in_features == "scalar" else layer.in_features
        outputs = 1 if layer.out_features == "scalar" else layer.out_features
        yield {"weight": _transposed_product(inputs, outputs)}
    elif isinstance(layer, nn.Conv | nn.ConvTranspose):
        inputs = layer.in_channels // layer.groups
        channels = _transposed_product(inputs, layer.out_channels)
        yield {"weight": channels + _axes("input", *layer.kernel_size)}


def _of_an_einsum(layer: Any, shapes: Shapes) -> list[Layout]:
    """The layout of any Module with an `einsum_str` and one weight with enough axes."""
    equation = getattr(layer, "einsum_str", None)
    if not isinstance(equation, str):
        return []
    match = _EQUATION.fullmatch("".join(equation.split()))
    if match is None:
        return []
    roles = _einsum_roles(match)
    if roles is None or _may_be_reversed(layer, match):
        return []
    names = [
        name
        for name, shape in shapes.items()
        if name != "bias" and len(shape) >= len(roles)
    ]
    if len(names) != 1:
        return []
    sizes = getattr(layer, "kernel_shape", None) or getattr(layer, "shape", None)
    if not isinstance(sizes, tuple | list):
        sizes = [None] * len(roles)
    if len(sizes) != len(roles):
        return []
    return [{names[0]: tuple(map(Axis, roles, sizes))}]


def _may_be_reversed(layer: Any, match: re.Match[str]) -> bool:
    """Whether the weight may be the einsum's first operand, as in "DNH,BTD->BTNH".

    NNX's own layer always has it second. In another layer, operands of one rank are
    doubtful unless the second gives the result's last axis.
    """
    if isinstance(layer, getattr(_releases.loaded_nnx(), "Einsum", ())):
        return False
    if not match["result"] or len(match["input"]) != len(match["weight"]):
        return False
    return match["result"][-1] not in match["weight"]


def _einsum_roles(match: re.Match[str]) -> list[Role] | None:
    """The role of each axis of the second operand, if that is used as a matrix."""
    if len(set(match["weight"])) < len(match["weight"]):
        return None
    result = match["result"]
    if result is None:  # Then the result has the letters that occur once.
        result = set(match["input"]) ^ set(match["weight"])
    roles: list[Role] = []
    for letter in match["weight"]:
        if letter in match["input"]:
            roles.append("batch" if letter in result else "input")
        elif letter in result:
            roles.append("output")
        else:
            return None  # The weight is summed over by itself.
    return roles if "input" in roles and "output" in roles else None


def is_an_embedding(layer: Any) -> bool:
    """Whether the layer is the embedding of NNX or of Equinox.

    Its weight counts as an embedding even if another layer is tied to that weight.
    """
    flax = getattr(_releases.loaded_nnx(), "Embed", ())
    equinox = getattr(sys.modules.get("equinox.nn"), "Embedding", ())
    return isinstance(layer, (flax, equinox))


def is_named_for_adam(layer: Any, attribute: str) -> bool:
    """Whether the class's or the attribute's name shows a bias, norm or embedding.

    A weight that `layouts` knows as a matrix is one, whatever its name.
    """
    class_name = type(layer).__name__
    return bool(_ADAM_CLASS.search(class_name) or _ADAM_ATTRIBUTE.search(attribute))
