"""Checks that two inputs have the same weights, and gives them the same paths."""

from collections.abc import Collection, Sequence

from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._checkpoint import View
from optax_ema_ext._checkpoints.stored._leaves import Spec
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key


def aligned(
    view: View,
    model: View,
    required: Collection[Key],
    extra: Sequence[Key],
    strict: bool,
) -> View:
    """`view` without its other leaves that differ in form from those of `model`.

    Args:
      view: An earlier input, by the paths of `model`.
      model: The last input.
      required: The paths that `view` should have too.
      extra: The weights that `view` has and `model` lacks.
      strict: Whether a weight on one side only is an error.
    """

    def differing(key: Key, advice: str) -> ValueError:
        own = (
            view.checkpoint.leaves[key].array.spec
            if key in extra
            else view.specs.get(key)
        )
        return ValueError(
            f"The checkpoints differ: {_keys.spell(key)!r} is {_describe(own)} in "
            f"{view.checkpoint.path}, and {_describe(model.specs.get(key))} in "
            f"{model.checkpoint.path}. {advice}"
        )

    advice = "Average checkpoints of one model, or pass a root that they share."
    same = {
        k for k, x in view.specs.items() if _describe(x) == _describe(model.specs[k])
    }
    if reshaped := [key for key in view.specs if key in required and key not in same]:
        raise differing(min(reshaped), advice)
    absent = [key for key in required if key not in same]
    if absent or extra:
        total = len(required)
        if prefix := _prefix(extra, absent, total) or _prefix(absent, extra, total):
            advice = (
                f"The names in one of them start with '{prefix}.', and in the other "
                "they do not. Save both from the same wrapper or class."
            )
        elif len(absent) < total:
            advice = (
                "Pass --nostrict (strict=False) to take such leaves from the last "
                "input, or a root that the checkpoints share."
            )
        if strict or prefix or len(absent) == total:
            raise differing(min([*extra, *absent]), advice)
    return view.renamed({key: key for key in view.specs if key in same})


def _describe(spec: Spec | None) -> str:
    if spec is None:
        return "missing"
    return f"{'floats' if spec.is_float else 'integers'} of shape {spec.shape}"


def _prefix(longer: Collection[Key], shorter: Collection[Key], total: int) -> str:
    """The prefix without which most of the `total` paths would match, or else ""."""
    prefix, count = _names.best_root(longer, shorter)
    return prefix.replace("/", ".") if 2 * count > total else ""
