"""What an old stack may lack. These are the only reasons to skip a test there.

docs/installing.md lists each of them, by the words that it has here.
"""

import importlib
import importlib.metadata
import importlib.util
import sys
import unittest
from collections.abc import Callable
from typing import NamedTuple

import jax
import ml_dtypes
import optax


def _optional(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return None


flax = _optional("flax")
linen = _optional("flax.linen")
nnx = _optional("flax.nnx")
ocp = _optional("orbax.checkpoint")
if flax is None:  # Haiku leaves a stand-in for Flax there, which breaks assertWarns.
    importlib.import_module("haiku")
    sys.modules.pop("haiku.experimental.flax", None)


def _can_offload():
    if not hasattr(jax, "memory"):
        return False
    array = jax.device_put(jax.numpy.ones(1), jax.memory.Space.Host)
    return array.sharding.memory_kind == "pinned_host"


def _can_read_files():
    return sys.version_info >= (3, 11) and importlib.util.find_spec("zstandard")


def _can_write_files():
    if not _can_read_files():
        return False
    release = importlib.metadata.version("tensorstore").split(".")
    return tuple(map(int, release)) >= (0, 1, 84)


def _keeps_the_order_of_names():
    state = optax.named_chain(("b", optax.identity()), ("a", optax.identity())).init(())
    return list(jax.tree.map(lambda x: x, state)) == ["b", "a"]


def _takes_callable_masks():
    """Whether optax.masked can tell a mask from a function if both are callable."""
    mask = jax.tree_util.Partial(int, True)
    try:
        optax.masked(optax.identity(), mask).init(mask)
    except (TypeError, ValueError):
        return False
    return True


def _opens_newer_pickles():
    """Those name optax's MaskedNode by its module, and hold the dtype bfloat16."""
    is_recent = hasattr(ml_dtypes, "float8_e8m0fnu")  # This came with release 0.5.
    return is_recent and hasattr(optax, "transforms")


class Feature(NamedTuple):
    name: str
    check: Callable[[], object]


FLAX = Feature("linen and `flax.serialization`", lambda: flax)
NNX = Feature("NNX", lambda: nnx)
ORBAX = Feature("Orbax", lambda: ocp)
FILES = Feature("The `posthoc` extra", _can_read_files)
WRITING = Feature("Exports, snapshots and the command", _can_write_files)
OFFLOAD = Feature("`offload=True`", _can_offload)
MUON = Feature("Muon's axes", lambda: hasattr(optax.contrib, "MuonDimensionNumbers"))
SET_MESH = Feature("Explicit mesh axes", lambda: hasattr(jax, "set_mesh"))
TREE_MODE = Feature("NNX's tree mode", lambda: hasattr(nnx, "set_graph_mode"))
HIJAX = Feature("hijax Variables", lambda: hasattr(nnx, "var_defaults"))
NNX_EMA = Feature("`nnx.EMA`", lambda: hasattr(nnx, "EMA"))
CACHED = Feature("`nnx.cached_partial`", lambda: hasattr(nnx, "cached_partial"))
FREEZE = Feature("`optax.freeze`", lambda: hasattr(optax, "freeze"))
CONDITIONALLY = Feature(
    "`optax.conditionally_mask`", lambda: hasattr(optax, "conditionally_mask")
)
SCHEDULE_FREE = Feature(
    "`optax.contrib.schedule_free`", lambda: hasattr(optax.contrib, "schedule_free")
)
NAMED_CHAIN = Feature("The order of `optax.named_chain`", _keeps_the_order_of_names)
EQUINOX = Feature("`optax.multi_transform` for Equinox", _takes_callable_masks)
PICKLES = Feature("Pickles from a newer stack", _opens_newer_pickles)


def has(feature):
    return bool(feature.check())


def require(*features):
    """Skips the test, or the module that is being imported, without these."""
    for feature in features:
        if not has(feature):
            raise unittest.SkipTest(f"This stack lacks: {feature.name}.")
