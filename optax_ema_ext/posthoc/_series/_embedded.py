"""A tracker inside ordinary checkpoints, whose averages serve as a snapshot's do."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax

from optax_ema_ext._access import _view
from optax_ema_ext._io import _concurrency, _names
from optax_ema_ext._io._checkpoint import Checkpoint, Stored, Unreadable
from optax_ema_ext._tree import _keys, _messages
from optax_ema_ext._tree._keys import Key
from optax_ema_ext.posthoc import _tracker
from optax_ema_ext.posthoc._series._types import Average, Point, Series

_MODEL_NAMES = {"params", "model"}


def with_tracker(series: Series, newest: Checkpoint, *, is_one_run: bool) -> Series:
    """`series` with its tracked averages and the tracker's steps, if it has them."""
    if any(averager.swapped for averager in _view.averagers(newest.tree)):
        _messages.warn(
            f"{newest.path} was saved with an average swapped in, so its weights are "
            "that average, and not the live ones."
        )
    try:
        return _tracked(series) if _read(newest, series.root) else series
    except Unreadable:
        raise
    except ValueError as error:
        if is_one_run:  # A list may well be a soup of several runs.
            _messages.warn(f"The tracker in these checkpoints is not used. {error}")
        return series


def _tracked(series: Series) -> Series:
    def read(point: Point) -> Any:
        try:
            return _read(point.checkpoint, series.root)
        except (Unreadable, FileNotFoundError) as error:
            return error

    points, settings = [], set()
    for point, found in zip(
        series.points, _concurrency.each(read, series.points), strict=True
    ):
        if isinstance(found, Exception):  # Its step is inside it, so it has no place.
            _messages.warn(f"A checkpoint is left out of this tracked run. {found}")
            continue
        if found is None:
            raise ValueError(f"{point.checkpoint.path} has none.")
        tracked, averages = found
        points.append(Point(tracked.step, point.checkpoint, averages))
        paths = frozenset(averages[0].leaves)
        settings.add((tracked.origin, tracked.every, tuple(tracked.averages), paths))
    if len(settings) > 1:
        raise ValueError("Its settings or its starting weights differ between them.")
    if any(a.step >= b.step for a, b in itertools.pairwise(points)):
        raise ValueError("Its step does not rise from each to the next.")
    ((_, every, widths, _),) = settings
    return dataclasses.replace(series, points=points, sigma_rels=widths, every=every)


def _read(
    checkpoint: Checkpoint, root: str | None
) -> tuple[_tracker.Tracked, list[Average]] | None:
    """The trackers under `root`, and their averages by the weights' paths."""

    def with_counters(leaf: Stored) -> Any:
        if leaf.shape or not _tracker.COUNTERS & set(leaf.key[-2:]):
            return leaf
        with checkpoint.reading("the tracker's counters"):
            return leaf.array.read(())()

    nodes, tables = [], {}
    for node in _view.trackers(checkpoint.tree):
        if not any(averager.stored() for averager in _view.averagers(node)):
            continue  # A group with no leaves.
        specs = checkpoint.view(checkpoint.leaves).specs
        stored = _followed(checkpoint, node)
        live = {key: specs[old] for key, old in stored.items()}
        own = {
            averager.name: {stored[k]: x for k, x in averager.averages(live).items()}
            for averager in _view.averagers(node)
        }
        if any(_names.within(table, root) for table in own.values()):
            nodes.append(jax.tree.map(with_counters, node))
            tables = {
                name: tables.get(name, {}) | own.get(name, {}) for name in tables | own
            }
    if not nodes:
        return None
    tracked = _tracker.read(nodes)
    return tracked, [
        Average(checkpoint, tables[x.name]) for x in tracked.averages.values()
    ]


def _followed(checkpoint: Checkpoint, tracker: Any) -> Mapping[Key, Key]:
    """Maps a tracker's own paths to the stored paths of the weights that it follows."""
    specs = checkpoint.view(checkpoint.leaves).specs
    averages = next(filter(None, (x.stored() for x in _view.averagers(tracker))))
    own = next(iter(averages.values())).key
    first = _keys.bare(next(iter(averages)))
    candidates = {}
    for key in map(_keys.bare, specs):
        prefix = key[: len(key) - len(first)]
        if (
            prefix + first != key
            or "ema_average" in prefix
            or _names.is_optimizer(prefix)
        ):
            continue
        stored = {k[len(prefix) :]: k for k in specs if k[: len(prefix)] == prefix}
        stored = {_keys.bare(k): v for k, v in stored.items()} | stored
        shapes = {k: specs[v].shape for k, v in stored.items()}
        if all(
            shapes.get(_keys.unboxed(k, shapes)) == x.shape for k, x in averages.items()
        ):
            candidates[prefix] = stored

    def rank(prefix: Key) -> tuple[bool, int, int]:
        """Look-alikes, such as Adam's moments, lie deeper or have other names."""
        named = bool(prefix) and prefix[-1] in _MODEL_NAMES
        shared = sum(prefix[:n] == own[:n] for n in range(len(prefix) + 1))
        return named, named * shared, -len(prefix)

    best = [x for x in candidates if rank(x) == max(map(rank, candidates))]
    if len(best) != 1:
        raise ValueError(
            f"It may follow any of {_messages.listing(best)}."
            if best
            else f"The weights that it follows are not in {checkpoint.path}."
        )
    return candidates[best[0]]
