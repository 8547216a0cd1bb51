"""What the type and the attributes of one layer say about its weights."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from optax_ema_ext._tree import _releases

Role = Literal["input", "output", "batch"]
_EQUATION = re.compile(r"(?P<input>[\w.]*),(?P<weight>\w+)(->(?P<result>[\w.]*))?")
# Many models define their own norms and embeddings, so those are known by name.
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
    return Axis("input", inputs), Axis("output", outputs)


def layouts(layer: Any, shapes: Shapes) -> list[Layout]:
    """Each layout that a layer's matrices may have. An unknown layer has none."""
    candidates = [*_of_flax(layer, shapes), *_of_equinox(layer)]
    candidates = candidates or _of_an_einsum(layer, shapes)
    return [layout for layout in candidates if layout.keys() <= shapes.keys()]


def _of_flax(layer: Any, shapes: Shapes) -> Iterator[Layout]:
    nnx = _releases.loaded_nnx()
    if nnx is None:
        return
    if isinstance(layer, nnx.Linear):
        yield {"kernel": _product(layer.in_features, layer.out_features)}
    elif isinstance(layer, nnx.LinearGeneral):
        batch = _axes("batch", *layer.batch_axis.values())
        inputs = _axes("input", *layer.in_features)
        yield {"kernel": batch + inputs + _axes("output", *layer.out_features)}
    elif isinstance(layer, nnx.ConvTranspose) and layer.transpose_kernel:
        *window, outputs, inputs = layer.kernel_shape
        yield {"kernel": _axes("input", *window) + _product(inputs, outputs)[::-1]}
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
    nn = sys.modules.get("equinox.nn")
    if nn is None:
        return
    if isinstance(layer, nn.Linear):
        sizes = layer.in_features, layer.out_features
        yield {"weight": _product(*(1 if x == "scalar" else x for x in sizes))[::-1]}
    elif isinstance(layer, nn.Conv | nn.ConvTranspose):
        channels = _product(layer.in_channels // layer.groups, layer.out_channels)
        yield {"weight": channels[::-1] + _axes("input", *layer.kernel_size)}


def _of_an_einsum(layer: Any, shapes: Shapes) -> list[Layout]:
    """For any Module with an `einsum_str`, and one weight that has enough axes."""
    equation = getattr(layer, "einsum_str", None)
    match = isinstance(equation, str) and _EQUATION.fullmatch("".join(equation.split()))
    roles = _einsum_roles(match) if match else None
    if not match or roles is None or _may_be_reversed(layer, match):
        return []
    names = [k for k, x in shapes.items() if k != "bias" and len(x) >= len(roles)]
    if len(names) != 1:
        return []
    sizes = getattr(layer, "kernel_shape", None) or getattr(layer, "shape", None)
    if not isinstance(sizes, tuple | list):
        sizes = [None] * len(roles)
    if len(sizes) != len(roles):
        return []
    return [{names[0]: tuple(map(Axis, roles, sizes))}]


def _may_be_reversed(layer: Any, match: re.Match[str]) -> bool:
    """Whether the weight may be the first operand, as in "DNH,BTD->BTNH"."""
    if isinstance(layer, getattr(_releases.loaded_nnx(), "Einsum", ())):
        return False
    last = (match["result"] or "")[-1:]
    return len(match["input"]) == len(match["weight"]) and last not in match["weight"]


def _einsum_roles(match: re.Match[str]) -> list[Role] | None:
    """The role of each axis of the second operand, if that is used as a matrix."""
    if len(set(match["weight"])) < len(match["weight"]):
        return None
    result = match["result"]
    if result is None:  # Then it has the letters that occur once.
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
    """Whether the layer is a library's own. Weights that are tied to it stay so too."""
    flax = getattr(_releases.loaded_nnx(), "Embed", ())
    equinox = getattr(sys.modules.get("equinox.nn"), "Embedding", ())
    return isinstance(layer, (flax, equinox))


def is_named_for_adam(layer: Any, attribute: str) -> bool:
    """Whether names show a bias, a norm or an embedding. Ask only after `layouts`."""
    class_name = type(layer).__name__
    return bool(_ADAM_CLASS.search(class_name) or _ADAM_ATTRIBUTE.search(attribute))
