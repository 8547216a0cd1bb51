"""Checks that two inputs have the same weights, and gives them the same paths."""

from collections.abc import Collection, Sequence

from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._checkpoint import View
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key

_USE_ONE_MODEL = "Average checkpoints of one model, or pass a root that they share."


def aligned(
    view: View,
    model: View,
    required: Collection[Key],
    extra: Sequence[Key],
    strict: bool,
) -> View:
    """`view` with only the leaves that have the same form as in `model`.

    It raises if a required leaf has another form, or if the weights do not match.

    Args:
      view: An earlier input, by the paths of `model`.
      model: The last input.
      required: The paths that `view` should have too.
      extra: The weights that `view` has and `model` lacks.
      strict: Whether a weight on one side only is an error.
    """

    def differing(key: Key, advice: str) -> ValueError:
        if key in extra:
            spec = view.checkpoint.leaves[key].array.spec
        else:
            spec = view.specs.get(key)
        return ValueError(
            f"The checkpoints differ: {_keys.spell(key)!r} is {_describe(spec)} in "
            f"{view.checkpoint.path}, and {_describe(model.specs.get(key))} in "
            f"{model.checkpoint.path}. {advice}"
        )

    same = set()
    for key, spec in view.specs.items():
        if _describe(spec) == _describe(model.specs[key]):
            same.add(key)
    reshaped = [key for key in view.specs if key in required and key not in same]
    if reshaped:
        raise differing(min(reshaped), _USE_ONE_MODEL)
    absent = [key for key in required if key not in same]
    if absent or extra:
        advice = _advice_on_unmatched(absent, extra, len(required), strict)
        if advice:
            raise differing(min([*extra, *absent]), advice)
    return view.renamed({key: key for key in view.specs if key in same})


def _advice_on_unmatched(
    absent: Collection[Key], extra: Collection[Key], total: int, strict: bool
) -> str | None:
    """What to do about weights on one side only, or None if they are no error."""
    prefix = _prefix(extra, absent, total) or _prefix(absent, extra, total)
    if prefix:
        return (
            f"The names in one of them start with '{prefix}.', and in the other "
            "they do not. Save both from the same wrapper or class."
        )
    if len(absent) == total:
        return _USE_ONE_MODEL
    if strict:
        return (
            "Pass --nostrict (strict=False) to take such leaves from the last "
            "input, or a root that the checkpoints share."
        )
    return None


def _describe(spec: Spec | None) -> str:
    """A leaf's form in words. Leaves match if these are equal, whatever their dtype."""
    if spec is None:
        return "missing"
    kind = "floats" if spec.is_float else "integers"
    return f"{kind} of shape {spec.shape}"


def _prefix(longer: Collection[Key], shorter: Collection[Key], total: int) -> str:
    """The prefix without which most of the `total` paths would match, or else ""."""
    prefix, count = _names.best_root(longer, shorter)
    return prefix.replace("/", ".") if 2 * count > total else ""
