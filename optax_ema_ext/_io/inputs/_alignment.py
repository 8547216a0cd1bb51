"""Checks that two inputs have the same leaves, and gives them the same paths."""

from collections.abc import Collection

from optax_ema_ext._io import _names
from optax_ema_ext._io._checkpoint import Spec, View
from optax_ema_ext._tree import _arrays, _keys
from optax_ema_ext._tree._keys import Key


def aligned(
    view: View,
    model: View,
    keys: Collection[Key],
    ignored: Collection[Key],
    strict: bool,
) -> View:
    """`view` by the paths of `model`.

    Args:
      view: An earlier input.
      model: The last input.
      keys: The paths of `model` that `view` should have.
      ignored: Those of them that are not used, and need not agree.
      strict: Whether a leaf on one side only is an error.
    """
    paths = _names.match(view.specs, keys)
    found = view.renamed({old: new for old, new in paths.items() if new not in ignored})
    extra = [k for k in view.specs if k not in paths and not _names.is_optimizer(k)]
    absent = [k for k in keys if k not in found.specs and k not in ignored]

    def differing(key: Key, ours: Spec | None, advice: str) -> ValueError:
        return ValueError(
            f"The checkpoints differ: {_keys.spell(key)!r} is {_describe(ours)} in "
            f"{view.checkpoint.path}, and {_describe(model.specs.get(key))} in "
            f"{model.checkpoint.path}. {advice}"
        )

    advice = "Average checkpoints of one model, or pass a root that they share."
    for key, spec in sorted(found.specs.items()):
        if _describe(spec) != _describe(model.specs[key]):
            raise differing(key, spec, advice)
    if not (absent or extra):
        return found
    if prefix := _prefix(extra, absent, len(keys)) or _prefix(absent, extra, len(keys)):
        advice = (
            f"The names in one of them start with '{prefix}.', and in the other they "
            "do not. Save both from the same wrapper or class."
        )
    elif found.specs and not strict:
        return found
    elif found.specs:
        advice = (
            "Pass --nostrict (strict=False) to take such leaves from the last input, "
            "or a root that the checkpoints share."
        )
    key = min(extra + absent)
    raise differing(key, view.specs.get(key), advice)


def _describe(spec: Spec | None) -> str:
    if spec is None:
        return "missing"
    kind = "floats" if _arrays.is_weight(spec) else "integers"
    return f"{kind} of shape {spec.shape}"


def _prefix(longer: Collection[Key], shorter: Collection[Key], total: int) -> str:
    """The prefix without which most of the `total` paths would match, or else ""."""
    prefix, count = _names.best_root(longer, shorter)
    return prefix.replace("/", ".") if 2 * count > total else ""
