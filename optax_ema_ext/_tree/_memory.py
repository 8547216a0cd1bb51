"""Where arrays live: host or device memory, and copies placed like another array."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema_ext._tree import _arrays, _releases

_NUMPY_ARRAYS = (np.ndarray, np.generic)


def on_host(array: Any) -> bool:
    """Whether `array` is in pinned host memory."""
    if not _releases.HAS_MEMORY_SPACES:
        return False
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def move(array: Any, *, host: bool) -> jax.Array:
    """Puts `array` in pinned host memory or in device memory, sharded as it is."""
    if on_host(array) == host:
        return array
    space = jax.memory.Space.Host if host else jax.memory.Space.Device
    return jax.device_put(array, space)


def sharded_as(array: jax.Array, like: jax.Array) -> jax.Array:
    """`array`, sharded over Explicit axes as `like` is. XLA handles Auto axes."""
    if not _releases.HAS_EXPLICIT_AXES:
        return array
    wanted = jax.typeof(like).sharding
    if jax.typeof(array).sharding.spec == wanted.spec:
        return array
    return jax.sharding.reshard(array, wanted.spec if wanted.mesh.empty else wanted)


def beside(array: Any, like: Any) -> Any:
    """Outside jit, puts `array` on the devices that `like` is committed to."""
    if _arrays.is_traced(array) or _arrays.is_traced(like):
        return array
    if not isinstance(like, jax.Array) or not _releases.is_committed(like):
        return array
    if sharding_of(array) == like.sharding:
        return array
    return move(jax.device_put(array, like.sharding), host=False)


def one_by_one(fn: Callable[..., Any], *arrays: Iterable[Any]) -> list[Any]:
    """`map` that waits for each result, for a compiled `fn` that sums over devices.

    XLA on CPU can deadlock when many such sums are under way at once.
    """
    return [jax.block_until_ready(result) for result in map(fn, *arrays)]


@functools.cache
def require_offload() -> None:
    """Raises unless a compiled function can leave its result in host memory."""
    if not _releases.HAS_MEMORY_SPACES:
        raise ValueError(
            "offload=True needs pinned host memory under jit: jax 0.7.1 or newer "
            f"(0.10 on CPU); this is {jax.__version__}. Upgrade, or use offload=False."
        )
    kinds = [memory.kind for memory in jax.local_devices()[0].addressable_memories()]
    if "pinned_host" in kinds:
        probe = jax.jit(lambda x: move(x + 1, host=True))
        compiled = probe.lower(jax.ShapeDtypeStruct((), jnp.float32)).compile()
        if compiled.output_shardings.memory_kind == "pinned_host":
            return
    raise ValueError(
        f"offload=True needs pinned host memory under jit, which jax {jax.__version__} "
        f"lacks on {jax.default_backend()}. Upgrade jax, or use offload=False."
    )


def sharding_of(like: Any) -> jax.sharding.Sharding | None:
    """The sharding of an array, or None if the array has none.

    An abstract array may name only mesh axes. Its devices are then the active mesh's.
    """
    sharding = getattr(like, "sharding", None)
    mesh: Any = getattr(sharding, "mesh", None)
    if not _releases.is_abstract_mesh(mesh):
        return sharding
    if mesh.empty:
        return None
    if jax.sharding.get_abstract_mesh().shape != mesh.shape:
        raise ValueError(
            "This abstract model was made under a mesh with the axes "
            f"{dict(mesh.shape)}, which is not active. Make this call under the same "
            "jax.set_mesh(mesh)."
        )
    # An array that is placed on the active mesh shows that mesh's devices.
    placed: Any = jax.device_put(np.zeros(()), jax.sharding.PartitionSpec())
    return jax.sharding.NamedSharding(placed.sharding.mesh, like.sharding.spec)


def copy_like(value: Any, like: Any) -> Any:
    """A fresh copy of `value`, with the dtype and placement of `like`.

    No gradient flows through it. A value that is not an array (a function, a Python
    number, a ShapeDtypeStruct) is returned as it is.
    """
    if _arrays.is_traced(like) and isinstance(value, _NUMPY_ARRAYS):
        value = jnp.asarray(value)
    if isinstance(value, jax.Array):
        if value is like and not _arrays.is_weight(value):
            return value.copy()
        value = jnp.array(move(value, host=False), like.dtype, copy=True)
        if _arrays.is_traced(value) or _arrays.is_traced(like):
            value = jax.lax.stop_gradient(value)
            if not isinstance(like, jax.Array):
                return value
            return move(sharded_as(value, like), host=on_host(like))
    elif isinstance(value, _NUMPY_ARRAYS):
        value = np.array(value, like.dtype)
    else:
        return value

    # `value` is now a concrete copy with the right dtype. It remains to place the copy.
    if isinstance(like, _NUMPY_ARRAYS):
        return np.array(value)
    sharding = sharding_of(like)
    if sharding is None or not _releases.is_committed(like):
        value = jnp.asarray(value)
        if sharding is None or value.sharding == sharding:
            return value  # `like` is uncommitted, and device_put would commit this.
    return jax.device_put(value, sharding)
