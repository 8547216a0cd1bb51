"""A tracker inside ordinary checkpoints, whose averages serve as a snapshot's do."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from optax_ema_ext._access import _view
from optax_ema_ext._io import _orbax, _roots
from optax_ema_ext._io._orbax import Stored
from optax_ema_ext._io._sources import Selection, Spec
from optax_ema_ext._tree import _boxes, _messages
from optax_ema_ext._tree._paths import Key
from optax_ema_ext.posthoc import _tracker
from optax_ema_ext.posthoc._series import Point, Series

_MODEL_NAMES = {"params", "model"}


def with_tracker(series: Series, *, is_one_run: bool) -> Series:
    """`series` with its tracked averages and the tracker's steps, if it has them."""
    checkpoints = [point.weights for point in series.points]
    orbax = [x for x in checkpoints if isinstance(x, _orbax.Checkpoint)]
    if len(orbax) < len(checkpoints):
        return series
    outline = orbax[-1].outline()
    if any(averager.swapped for averager in _view.averagers(outline)):
        _messages.warn(
            f"{orbax[-1].path} was saved with an average swapped in, so its weights "
            "are that average, and not the live ones."
        )
    if not _view.trackers(outline):
        return series
    try:
        return _tracked(series, orbax)
    except ValueError as error:
        if is_one_run:  # A list may well be a soup of several runs.
            _messages.warn(f"The tracker in these checkpoints is not used. {error}")
        return series


def _tracked(series: Series, checkpoints: Sequence[_orbax.Checkpoint]) -> Series:
    points, settings = [], set()
    for checkpoint in reversed(checkpoints):
        found = _read(checkpoint, series.root)
        if found is None and not points:  # It follows another part of the checkpoint.
            return series
        if found is None:
            raise ValueError(f"{checkpoint.path} has none.")
        tracked, averages = found
        points.insert(0, Point(tracked.step, checkpoint, averages))
        settings.add(
            (
                tracked.origin,
                tracked.every,
                tuple(tracked.averages),
                frozenset(averages[0].keys()),
            )
        )
    if len(settings) > 1:
        raise ValueError("Its settings or its starting weights differ between them.")
    if any(a.step >= b.step for a, b in itertools.pairwise(points)):
        raise ValueError("Its step does not rise from each to the next.")
    ((_, every, widths, _),) = settings
    return dataclasses.replace(series, points=points, sigma_rels=widths, every=every)


def _read(
    checkpoint: _orbax.Checkpoint, root: str | None
) -> tuple[_tracker.Tracked, list[Selection]] | None:
    """The trackers under `root`, and their averages by the weights' paths."""

    def with_counters(leaf: Stored) -> Any:
        is_counter = not leaf.shape and _tracker.COUNTERS & set(leaf.key[-2:])
        return checkpoint.read(leaf.key, ()) if is_counter else leaf

    nodes, tables = [], {}
    for node in _view.trackers(checkpoint.outline()):
        if not any(averager.stored() for averager in _view.averagers(node)):
            continue  # A group with no leaves.
        live, stored = _followed(checkpoint, node)
        own = {}
        for averager in _view.averagers(node):
            own[averager.name] = {
                stored[k]: x.key for k, x in averager.averages(live).items()
            }
        if any(_roots.within(table, root) for table in own.values()):
            nodes.append(jax.tree.map(with_counters, node))
            tables = {
                name: tables.get(name, {}) | own.get(name, {}) for name in tables | own
            }
    if not nodes:
        return None
    tracked = _tracker.read(nodes)
    return tracked, [
        Selection(checkpoint, tables[x.name]) for x in tracked.averages.values()
    ]


def _followed(
    checkpoint: _orbax.Checkpoint, tracker: Any
) -> tuple[Mapping[Key, Spec], Mapping[Key, Key]]:
    """The weights that a tracker follows, and their stored paths, by its own paths."""
    specs = checkpoint.specs
    averages = next(filter(None, (x.stored() for x in _view.averagers(tracker))))
    own = next(iter(averages.values())).key
    first = _boxes.bare(next(iter(averages)))
    candidates = {}
    for key in map(_boxes.bare, specs):
        prefix = key[: len(key) - len(first)]
        if prefix + first != key or {*_roots.OPTIMIZER_NAMES, "ema_average"} & set(
            prefix
        ):
            continue
        stored = {k[len(prefix) :]: k for k in specs if k[: len(prefix)] == prefix}
        stored = {_boxes.bare(k): v for k, v in stored.items()} | stored
        shapes = {k: specs[v].shape for k, v in stored.items()}
        if all(
            shapes.get(_boxes.unboxed(k, shapes)) == x.shape
            for k, x in averages.items()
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
    stored = candidates[best[0]]
    return {key: specs[old] for key, old in stored.items()}, stored
