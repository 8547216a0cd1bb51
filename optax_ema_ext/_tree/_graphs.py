"""NNX's types and graph functions, for programs that may not have imported Flax.

The graph functions run in the mode that allows tied weights, whatever the default.
"""

from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from optax_ema_ext._tree import _releases
from optax_ema_ext._util._keys import Path, Tree

if TYPE_CHECKING:
    from flax import nnx

Filter: TypeAlias = Any  # An NNX filter.


class _ParamFilter:
    """The filter `nnx.Param`, as a default that needs no Flax until it is used."""

    def __call__(self, path: Path, node: Any) -> bool:
        nnx = _releases.loaded_nnx()
        return nnx.OfType(nnx.Param)(path, node)

    def __repr__(self) -> str:
        return "nnx.Param"


PARAM = _ParamFilter()


def _nnx_type(name: str) -> Any:
    """NNX's type of this name. Without NNX it is `()`, which has no instance."""
    return getattr(_releases.loaded_nnx(), name, ())


def is_module(node: object) -> "TypeGuard[nnx.Module]":
    return isinstance(node, _nnx_type("Module"))


def is_optimizer(node: object) -> "TypeGuard[nnx.Optimizer]":
    return isinstance(node, _nnx_type("Optimizer"))


def is_state(node: object) -> bool:
    return isinstance(node, _nnx_type("State"))


def is_variable(node: object) -> bool:
    return isinstance(node, _nnx_type("Variable"))


def is_param(node: object) -> bool:
    return isinstance(node, _nnx_type("Param"))


def is_module_type(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, _nnx_type("Module"))


def is_variable_type(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, _nnx_type("Variable"))


def value_of(node: Any) -> Any:
    """A Variable's array, or else `node`."""
    return node[...] if is_variable(node) else node


def predicate(wrt: Filter) -> Any:
    """A filter as a function `(path, Variable) -> bool`."""
    return _releases.loaded_nnx().filterlib.to_predicate(wrt)


def state(node: Any, wrt: Filter = ...) -> Tree:
    """`nnx.state`, in the mode that allows tied weights."""
    with _releases.graph_mode():
        return _releases.loaded_nnx().state(node, wrt)


def with_state(module: "nnx.Module", variables: Tree) -> Any:
    """A new Module like `module`, which holds `variables`."""
    nnx = _releases.loaded_nnx()
    with _releases.graph_mode():
        graph, _ = nnx.split(module)
    return nnx.merge(graph, variables)


def update(node: Any, variables: Tree) -> None:
    _releases.loaded_nnx().update(node, variables)


def nodes(module: "nnx.Module") -> list[tuple[Path, object]]:
    """Each Module and Variable once, with the path under which a State has it."""
    with _releases.graph_mode():
        visited = list(_releases.loaded_nnx().iter_graph(module))
    first_visits = {}
    for path, node in visited:
        if is_module(node) or is_variable(node):
            first_visits.setdefault(id(node), (path, node))
    return list(first_visits.values())


def without_none(variables: Tree) -> Tree:
    """A State without the None that nnx.update would write into a model."""

    def prune(node: Any) -> Any:
        if not is_state(node):
            return node
        children = {name: prune(child) for name, child in node.items()}
        kept = {name: child for name, child in children.items() if child is not None}
        return kept if kept else None

    return type(variables)(prune(variables) or {})
