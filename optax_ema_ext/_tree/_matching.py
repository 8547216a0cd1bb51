"""Pairs the leaves of two models that differ, by path."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key

Rename: TypeAlias = Callable[[str], str | None] | Mapping[str, str | None] | None


def renamer(
    rename: Rename, names: Collection[str], targets: Collection[str] | None = None
) -> Callable[[str], str | None]:
    """`rename` as a function. A dict's entry moves the whole subtree at its path."""

    def checked(name: str) -> str | None:
        assert callable(rename)
        if not isinstance(moved := rename(name), str | None):
            raise TypeError(f"`rename` must return a path or None; got {moved!r}.")
        return moved

    if callable(rename):
        return checked
    if not isinstance(rename, Mapping | None):
        raise TypeError(
            "`rename` must be a function or a dict, from a path such as 'head/kernel' "
            f"to its new path or None; got {rename!r}."
        )

    def split(path: str) -> Key:
        return tuple(filter(None, path.split("/")))

    table = {split(old): new for old, new in (rename or {}).items()}
    wanted = {split(new) for new in table.values() if new is not None}
    for side, used, paths in (("source", table, names), ("target", wanted, targets)):
        if paths is None:
            continue
        known = {key[:n] for key in map(split, paths) for n in range(len(key) + 1)}
        if unknown := sorted(set(used) - known):
            near = _messages.nearest(_keys.spell(unknown[0]), map(_keys.spell, known))
            raise ValueError(
                f"`rename` maps the source's paths to the target's, and the {side} has "
                f"no {_messages.listing(unknown)}. Did you mean {near!r}?"
            )

    def move(name: str) -> str | None:
        old = _keys.covering(table, split(name))
        if old is None:
            return name
        new = table[old]
        return (
            None if new is None else _keys.spell(split(new) + split(name)[len(old) :])
        )

    return move


def match(
    source: Mapping[Key, Any],
    target: Mapping[Key, Any],
    *,
    rename: Rename,
    strict: bool,
    required: Collection[Key] = (),
    spare: Callable[[Key, Key], bool] = lambda old, new: False,
) -> dict[Key, Key]:
    """Maps paths of `target` to the paths of `source` that fill them.

    Args:
      source: Arrays by path.
      target: Likewise.
      rename: See `set_ema`.
      strict: Whether a leaf of `source` with no match in `target` is an error.
      required: With `strict`, the leaves of `target` that must be filled.
      spare: Given the old and new path of a leaf of `source`, whether it may go
        unmatched even with `strict`.
    """
    # Either side may be restored without a target, and have paths that end in "value".
    is_boxed = all(_keys.bare(key) != key for key in source)
    names = {key: _keys.spell(_keys.bare(key) if is_boxed else key) for key in source}
    places = {_keys.spell(_keys.bare(key)): key for key in target}
    places |= {_keys.spell(key): key for key in target}
    move = renamer(rename, names.values(), places)

    found: dict[Key, Key] = {}
    extra, resized = [], {}
    for key, name in names.items():
        if (moved := move(name)) is None:
            continue
        new = tuple(moved.split("/"))
        place = places.get(moved, places.get(_keys.spell(_keys.bare(new))))
        if place is None:
            extra += [] if spare(key, new) else [new]
        elif source[key].shape != target[place].shape:
            resized[place] = (
                f"{moved!r} is {source[key].shape}, not {target[place].shape}"
            )
        elif (other := found.setdefault(place, key)) != key:
            raise ValueError(
                f"Both {_messages.listing([other, key])} would go to {moved!r}. Rename "
                "one, or drop it with None."
            )

    missing = [key for key in required if key not in found and key not in resized]
    faults = [
        f"Only the source has {_messages.listing(extra)}." if extra else "",
        f"Only the target has {_messages.listing(missing)}." if missing else "",
        f"In the source, {'; '.join(list(resized.values())[:6])}." if resized else "",
    ]
    report = "".join(f"{fault} " for fault in faults if fault)
    if not found:
        raise ValueError(
            f"No leaf matches. {report}Pass rename= to map the source's paths to the "
            f"target's, such as {_messages.listing(list(target)[:1])}."
        )
    if strict and report:
        raise ValueError(
            f"The models differ. {report}Pass rename= to move or drop leaves, or "
            "strict=False to leave these as they are."
        )
    return found
