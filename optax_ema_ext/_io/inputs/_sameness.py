"""Whether checkpoints are of one model, by their configs and metadata.

Settings that two checkpoints both have are compared. A LoRA scale that differs is an
error, bookkeeping is ignored, and any other difference is a warning.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from optax_ema_ext._io import _concurrency
from optax_ema_ext._io._checkpoint import Checkpoint
from optax_ema_ext._tree import _keys, _messages
from optax_ema_ext._tree._keys import Key

_LORA_SCALE = re.compile(
    r"lora[_/]?(\w+/)*(alpha|rank|scale|scaling|r)\b|use_(rslora|dora)"
    r"|adapter_config\.json/(r$|alpha|rank_pattern)",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(
    r"(\b|_)(version|revision|commit|path|dir|dtype|steps?|iter|iteration|epochs?|time"
    r"|timestamp|date|elapsed|seen|loss|metrics?|lr|learning_rate|use_cache"
    r"|inference_mode)(\b|_)",
    re.IGNORECASE,
)


def _flat(settings: Mapping[str, Any]) -> dict[Key, Any]:
    flat = {(*map(str, k),): x for k, x in _keys.walk(settings, lists=False) if k}
    # PEFT saves sets of names, such as `target_modules`, in any order.
    return {
        key: sorted(map(str, x))
        if key[-1].endswith("_modules") and type(x) is list
        else x
        for key, x in flat.items()
    }


def _differences(
    a: Mapping[Key, Any], b: Mapping[Key, Any]
) -> dict[Key, tuple[Any, Any]]:
    """The settings that differ. Only a LoRA scale counts if one side lacks it."""
    found = {}
    for key in sorted(a.keys() | b.keys()):
        pair = a.get(key), b.get(key)
        is_pattern = (
            key[1:2] in (("alpha_pattern",), ("rank_pattern",)) and len(key) > 2
        )
        is_shared = key in a and key in b and {} not in pair
        if (is_shared or is_pattern) and pair[0] != pair[1]:
            found[key] = pair
    return found


def check(checkpoints: Sequence[Checkpoint], *, strict: bool) -> None:
    """Compares each checkpoint's settings with those of the last."""
    *earlier, last = _concurrency.each(lambda x: _flat(x.settings()), checkpoints, 8)
    differing, first = {}, None
    for checkpoint, settings in zip(checkpoints, earlier, strict=False):
        for key, (ours, theirs) in _differences(settings, last).items():
            name = f"{'.'.join(key[1:])} in {key[0]}" if key[1:] else key[0]
            is_scale = _LORA_SCALE.search("/".join(key))
            if is_scale and strict:
                raise ValueError(
                    f"The LoRA setting {name} is {ours} in {checkpoint.path}, and "
                    f"{theirs} in {checkpoints[-1].path}, so their updates have "
                    "different scales. Merge each adapter into its model first, or "
                    "pass --nostrict (strict=False) to average them anyway."
                )
            if is_scale or not _BOOKKEEPING.search("/".join(key[1:])):
                shown = f"{key[1]} in {key[0]}" if key[2:] and not is_scale else name
                differing[shown], first = None, first or checkpoint
    if first:
        _messages.warn(
            f"The inputs may not be the same model: {first.path} and "
            f"{checkpoints[-1].path} differ in {', '.join(list(differing)[:12])}. The "
            "result takes these from the last input."
        )


def check_complete(last: Checkpoint, previous: Checkpoint) -> None:
    """Warns if a checkpoint lacks companion files that the one before it has."""
    if type(last) is type(previous) and (
        missing := sorted(previous.settings().keys() - last.settings().keys())
    ):
        _messages.warn(
            f"{last.path} lacks {', '.join(missing[:6])}, which {previous.path.name} "
            "has, as if its save were unfinished. So the output lacks that too."
        )
