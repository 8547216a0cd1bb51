"""Gives each leaf of a checkpoint its role: that of its subtree, with a few exceptions.

docs/formats.md states the rules.
"""

import collections
from collections.abc import Collection, Iterable, Mapping

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints.rules import _optimizers, _roles, _subtree_rules
from optax_ema_ext._checkpoints.rules._roles import Kind, Role
from optax_ema_ext._checkpoints.rules._structure import Structure
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key

_NOT_FLOAT = Role(Kind.STATE, "it is not floating-point")


def assign(
    specs: Mapping[Key, Spec | None],
    numbers: Collection[Key] = (),
    empty: Iterable[Key] = (),
) -> dict[Key, Role]:
    """The role of each leaf.

    Args:
      specs: The leaves, with None for a string.
      numbers: The leaves that were saved from Python floats.
      empty: The tree's empty nodes.
    """
    paths = _plain_paths(specs)
    arrays = {paths[key]: spec for key, spec in specs.items() if spec}
    tree = Structure(_unreplicated(arrays), map(_names.parts, empty))
    optimizers = _optimizers.find(tree)
    subtrees = _subtree_rules.roles_of_subtrees(tree, optimizers)
    roles = {}
    for key, path in paths.items():
        role = subtrees[_keys.covering(subtrees, path) or ()]
        if role.kind is not Kind.OPTIMIZER:
            role = _exception(tree, path, role, is_a_number=key in numbers) or role
        if role.kind is Kind.STATE and path in optimizers.repeated_leaves:
            role = _roles.TRAINED
        roles[key] = role
    return roles


def _plain_paths(keys: Iterable[Key]) -> dict[Key, Key]:
    """Each path with one name for each level, and without NNX's box."""
    paths = {key: _names.parts(key) for key in keys}
    siblings = collections.Counter(path[:-1] for path in paths.values())
    for key, path in paths.items():
        if siblings[path[:-1]] == 1:
            paths[key] = _keys.bare(path)
    return paths


def _unreplicated(arrays: Mapping[Key, Spec]) -> Mapping[Key, Spec]:
    """Drops a first axis that every array and a counter have, as pmap leaves it."""
    first_axes = {spec.shape[:1] for spec in arrays.values()}
    has_a_counter = any(
        _is_a_replicated_counter(path, spec) for path, spec in arrays.items()
    )
    if len(first_axes) > 1 or not has_a_counter:
        return arrays
    return {path: Spec(spec.shape[1:], spec.dtype) for path, spec in arrays.items()}


def _is_a_replicated_counter(path: Key, spec: Spec) -> bool:
    if not path or spec.ndim != 1 or spec.is_float:
        return False
    return bool(_vocabulary.COUNTER.fullmatch(path[-1]))


def _exception(
    tree: Structure, path: Key, role: Role, is_a_number: bool
) -> Role | None:
    """A leaf's own role, or None if it keeps `role`, which is that of its subtree."""
    spec = tree.specs.get(path)
    if spec is None:
        return _NOT_FLOAT
    if _vocabulary.NORMALIZATION.search(_keys.spell(path)):
        return _roles.NORMALIZATION
    if _is_a_lora_scale(tree, path):
        return _roles.LORA_SCALE
    if not spec.is_float:
        is_codes = role.kind is Kind.WEIGHT and _may_be_codes(path, spec)
        return _roles.CODES if is_codes else _NOT_FLOAT
    if _is_fp8_state(tree, path):
        return Role(Kind.STATE, "an fp8 scale or history")
    if is_a_number and role is not _roles.TRAINED and "params" not in path:
        return Role(Kind.STATE, "a Python float")
    return None


def _is_a_lora_scale(tree: Structure, path: Key) -> bool:
    if not path or tree.specs[path].shape:
        return False
    is_in_an_adapter = any(map(_vocabulary.ADAPTER.search, tree.names(path[:-1])))
    return is_in_an_adapter and bool(_vocabulary.ADAPTER_SCALE.fullmatch(path[-1]))


def _may_be_codes(path: Key, spec: Spec) -> bool:
    """Whether integers have the form of codes, which may be packed in wider ones."""
    is_a_prng_key = spec.dtype == "uint32" and spec.shape[-1:] in ((2,), (4,))
    is_bookkeeping = path and _vocabulary.BOOKKEEPING.search(path[-1])
    if is_a_prng_key or is_bookkeeping or "count" in _keys.spell(path):
        return False
    fewest_axes = 1 if spec.dtype.itemsize == 1 else 2
    return spec.ndim >= fewest_axes and spec.dtype.kind != "b"


def _is_fp8_state(tree: Structure, path: Key) -> bool:
    if _vocabulary.FP8_COLLECTION in path:
        return True
    if not path or not _vocabulary.FP8_STATE.fullmatch(path[-1]):
        return False
    return (*path[:-1], _vocabulary.FP8_HISTORY) in tree.specs
