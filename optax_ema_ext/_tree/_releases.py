"""Everything that differs between the releases of JAX, optax and Flax that we support.

Each function looks for a feature, and never at a version number.
"""

import collections
import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ema_ext._util._keys import Path, Tree

# JAX.

HAS_MEMORY_SPACES = hasattr(jax, "memory")
HAS_EXPLICIT_AXES = hasattr(jax.sharding, "reshard")


def is_abstract_mesh(mesh: object) -> bool:
    return isinstance(mesh, getattr(jax.sharding, "AbstractMesh", ()))


def is_committed(array: Any) -> bool:
    """Whether the user chose the array's devices. If not, jit is free to move it."""
    if not isinstance(array, jax.Array):
        return True
    # An old jax does not say, but an array leaves the first device only if it is moved.
    was_moved = array.sharding.device_set != {jax.local_devices()[0]}
    return getattr(array, "committed", was_moved)


@functools.cache
def _has_barrier() -> bool:
    """Whether JAX has a barrier that it can vmap, which the first ones could not."""
    if not hasattr(jax.lax, "optimization_barrier"):
        return False
    row = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        jax.eval_shape(jax.vmap(jax.lax.optimization_barrier), row)
    except NotImplementedError:
        return False
    return True


def barrier(tree: Tree) -> Tree:
    """Keeps XLA from fusing across this point, if the release can."""
    return jax.lax.optimization_barrier(tree) if _has_barrier() else tree


def per_platform(
    operand: Tree, *, cpu: Callable[[Tree], Tree], default: Callable[[Tree], Tree]
) -> Tree:
    """Calls `cpu` on CPU, and `default` elsewhere. Both must give the same result."""
    if hasattr(jax, "shard_map"):
        return jax.lax.platform_dependent(operand, cpu=cpu, default=default)
    # While shard_map was experimental, it could not always trace that call.
    return cpu(operand) if jax.default_backend() == "cpu" else default(operand)


# optax.


def is_optax_state(node: object, name: str) -> bool:
    """Whether `node` is an instance of `optax.<name>`. An old optax may lack it."""
    return isinstance(node, getattr(optax, name, ()))


def require_muon_axes() -> None:
    if not hasattr(optax.contrib, "MuonDimensionNumbers"):
        raise ImportError(
            f"muon_dimensions needs optax 0.2.6 or newer; this is {optax.__version__}."
        )


# Flax.


def loaded_nnx() -> Any:
    """NNX, or None if the program has not imported it, and so has no NNX object."""
    return sys.modules.get("flax.nnx")


def require_nnx() -> ModuleType:
    """Imports NNX, or raises an ImportError that says what to use without Flax."""
    try:
        return importlib.import_module("flax.nnx")
    except ModuleNotFoundError as error:
        raise ImportError(
            "This call is for Flax NNX models, and needs Flax 0.10.2 or newer. For "
            "other trees, use oe.ema_params with oe.get_ema, or oe.update_ema."
        ) from error


def graph_mode() -> contextlib.AbstractContextManager[object]:
    """NNX's mode that allows tied weights. An old Flax has no other mode."""
    set_graph_mode = getattr(loaded_nnx(), "set_graph_mode", contextlib.nullcontext)
    return set_graph_mode(True)


def assign(variable: Any, value: Any) -> None:
    """Replaces the value of an NNX Variable."""
    if hasattr(type(variable), "set_value"):
        variable.set_value(value)
    else:
        variable.value = value


def is_stand_in(node: object) -> bool:
    """Whether `node` is a `VariableState`.

    Before Flax 0.11, a State has such a stand-in in place of each Variable.
    """
    nnx = loaded_nnx()
    if nnx is None or isinstance(node, nnx.Variable):
        return False
    return isinstance(node, vars(nnx).get("VariableState", ()))


def as_variable(node: Any) -> Any:
    """The Variable that `node` stands in for, or else `node`."""
    return node.to_variable() if is_stand_in(node) else node


def _is_opaque_variable(node: object) -> bool:
    """Whether `node` is a Variable of a Flax before 0.11.

    Such a Variable may be a leaf to JAX, which hides its array.
    """
    nnx = loaded_nnx()
    if nnx is None or "VariableState" not in vars(nnx):
        return False
    return isinstance(node, nnx.Variable)


def as_pytree(tree: Tree) -> Tree:
    """`tree`, with a stand-in for each Variable that JAX cannot look into."""
    if not any(map(_is_opaque_variable, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: x.to_state() if _is_opaque_variable(x) else x, tree)


def undo_as_pytree(tree: Tree, original: Tree) -> Tree:
    """Puts Variables back in a changed `as_pytree(original)`."""
    if not any(map(_is_opaque_variable, jax.tree.leaves(original))):
        return tree
    return jax.tree.map(as_variable, tree, is_leaf=is_stand_in)


def ties(module: Any) -> list[list[Path]]:
    """For each shared Module or Variable, its path in a State, and then the others."""
    nnx = loaded_nnx()
    if hasattr(nnx, "find_duplicates"):
        return nnx.find_duplicates(module)
    paths = collections.defaultdict(list)

    def visit(path: Path, node: Any) -> None:
        if isinstance(node, (nnx.Module, nnx.Variable)):
            paths[id(node)].append(path)
            if len(paths[id(node)]) > 1:
                return
        for name, child in _children(node):
            visit((*path, name), child)

    visit((), module)
    return [shared for shared in paths.values() if len(shared) > 1]


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    """What is directly below a node, in the order in which NNX visits it."""
    if isinstance(node, loaded_nnx().Module):
        return sorted(vars(node).items())
    if isinstance(node, Mapping):
        return sorted(node.items())
    if isinstance(node, (list, tuple)):
        return enumerate(node)
    return ()
