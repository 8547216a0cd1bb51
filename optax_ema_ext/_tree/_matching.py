"""Pairs the leaves of two models that differ, by path."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key

Rename: TypeAlias = Callable[[str], str | None] | Mapping[str, str | None] | None

_MOST_SHAPES_SHOWN = 6


def renamer(
    rename: Rename, names: Collection[str], targets: Collection[str] | None = None
) -> Callable[[str], str | None]:
    """`rename` as a function. A dict's entry moves the whole subtree at its path.

    Args:
      rename: See `set_ema`.
      names: The source's paths. Each key of a dict must be a prefix of one of them.
      targets: The target's paths, if they are known. Each new path in a dict must then
        be a prefix of one of them.
    """
    if callable(rename):
        return functools.partial(_call_checked, rename)
    if not isinstance(rename, Mapping | None):
        raise TypeError(
            "`rename` must be a function or a dict, from a path such as 'head/kernel' "
            f"to its new path or None; got {rename!r}."
        )
    moves = {_split(old): new for old, new in (rename or {}).items()}
    destinations = {_split(new) for new in moves.values() if new is not None}
    _require_subtrees(moves, names, side="source")
    if targets is not None:
        _require_subtrees(destinations, targets, side="target")
    return functools.partial(_move, moves)


def _call_checked(rename: Callable[[str], str | None], name: str) -> str | None:
    """Calls a user's `rename`, and checks the type of its result."""
    moved = rename(name)
    if not isinstance(moved, str | None):
        raise TypeError(f"`rename` must return a path or None; got {moved!r}.")
    return moved


def _split(path: str) -> Key:
    return tuple(segment for segment in path.split("/") if segment)


def _require_subtrees(
    subtrees: Iterable[Key], paths: Iterable[str], *, side: str
) -> None:
    """Raises unless each of `subtrees` is a prefix of one of `paths`."""
    known: set[Key] = set()
    for path in paths:
        known.update(_keys.prefixes(_split(path)))
    unknown = sorted(set(subtrees) - known)
    if unknown:
        near = _messages.nearest(_keys.spell(unknown[0]), map(_keys.spell, known))
        raise ValueError(
            f"`rename` maps the source's paths to the target's, and the {side} has "
            f"no {_messages.listing(unknown)}. Did you mean {near!r}?"
        )


def _move(moves: Mapping[Key, str | None], name: str) -> str | None:
    """The path that `name` has after the move of its subtree; None if it is dropped."""
    key = _split(name)
    subtree = _keys.covering(moves, key)
    if subtree is None:
        return name
    destination = moves[subtree]
    if destination is None:
        return None
    return _keys.spell(_split(destination) + key[len(subtree) :])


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
      source: The arrays that give values, by path.
      target: The arrays that take values, by path.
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

    sources: dict[Key, Key] = {}
    extra: list[Key] = []
    resized: dict[Key, str] = {}
    for key, name in names.items():
        moved = move(name)
        if moved is None:
            continue
        new_key = tuple(moved.split("/"))
        place = places.get(moved)
        if place is None:
            place = places.get(_keys.spell(_keys.bare(new_key)))
        if place is None:
            if not spare(key, new_key):
                extra.append(new_key)
        elif source[key].shape != target[place].shape:
            resized[place] = (
                f"{moved!r} is {source[key].shape}, not {target[place].shape}"
            )
        elif place in sources:
            raise ValueError(
                f"Both {_messages.listing([sources[place], key])} would go to "
                f"{moved!r}. Rename one, or drop it with None."
            )
        else:
            sources[place] = key

    missing = [key for key in required if key not in sources and key not in resized]
    report = _differences(extra, missing, list(resized.values()))
    _require_a_fit(sources, target, report, strict=strict)
    return sources


def _differences(extra: list[Key], missing: list[Key], resized: list[str]) -> str:
    """A sentence, and a space, for each way in which the two models differ."""
    report = ""
    if extra:
        report += f"Only the source has {_messages.listing(extra)}. "
    if missing:
        report += f"Only the target has {_messages.listing(missing)}. "
    if resized:
        report += f"In the source, {'; '.join(resized[:_MOST_SHAPES_SHOWN])}. "
    return report


def _require_a_fit(
    matched: Collection[Key], target: Iterable[Key], report: str, *, strict: bool
) -> None:
    """Raises if no leaf matched, or if `strict` is set and `report` is not empty."""
    if not matched:
        raise ValueError(
            f"No leaf matches. {report}Pass rename= to map the source's paths to the "
            f"target's, such as {_messages.listing(list(target)[:1])}."
        )
    if strict and report:
        raise ValueError(
            f"The models differ. {report}Pass rename= to move or drop leaves, or "
            "strict=False to leave these as they are."
        )
