"""Writes a history's means: one for a new step, and one for two that merge."""

import itertools
import math
from collections.abc import Container, Mapping, Sequence

import numpy as np
from etils import epath

from optax_ema_ext._checkpoints.history import _hashing
from optax_ema_ext._checkpoints.history._manifest import Manifest
from optax_ema_ext._checkpoints.history._points import Mean
from optax_ema_ext._checkpoints.outputs import _exporting, _provenance, _writing
from optax_ema_ext._checkpoints.rules import _sameness
from optax_ema_ext._checkpoints.runs import _mixing
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.stored import _leaves, _names
from optax_ema_ext._checkpoints.stored._checkpoint import Unreadable
from optax_ema_ext._checkpoints.stored._contents import Contents, FileKind


def to_merge(
    manifest: Manifest, damaged: Container[str] = ()
) -> tuple[str, str] | None:
    """The two neighbours whose merging leaves the windows most evenly spread.

    The newest mean is never merged, and no two that a break separates.
    """
    names = list(manifest.means)
    counts = [len(steps) for steps in manifest.means.values()]
    windows = list(itertools.accumulate(reversed(counts)))[::-1]
    breaks = [manifest.break_before(steps[0]) for steps in manifest.means.values()]
    pair = None
    smallest = math.inf
    for older in range(len(names) - 2):
        newer = older + 1
        # Merging removes the window that starts at the newer mean.
        ratio = windows[older] / windows[newer + 1]
        is_sound = names[older] not in damaged and names[newer] not in damaged
        if is_sound and breaks[older] == breaks[newer] and ratio < smallest:
            pair = (names[older], names[newer])
            smallest = ratio
    return pair


def write_step(point: Point, path: epath.Path) -> str:
    """Stores one step, and returns the hash of the weights that it stored."""
    hasher = _hashing.Hasher(point.weights)
    _write({point: 1.0}, f"step {point.step}", path, hasher)
    return hasher.result()


def write_merged(older: Mean, newer: Mean, path: epath.Path) -> None:
    """Stores the mean of all the steps that two neighbouring means hold."""
    count = len(older.steps) + len(newer.steps)
    shares: dict[Point, float] = {x: len(x.steps) / count for x in (older, newer)}
    name = f"the mean of {count} steps from {older.steps[0]} to {newer.steps[-1]}"
    _write(shares, name, path)


def _write(
    shares: Mapping[Point, float],
    name: str,
    path: epath.Path,
    hasher: _hashing.Hasher | None = None,
) -> None:
    """Stores a weighted sum as a plain output, in float32 or wider.

    Its leaves keep the paths that they have in the run. `hasher` sees what is stored.
    """
    recipe = _mixing.of_shares(name, shares)
    last = recipe.last
    kept = last.kept(optimizer=False)
    narrow = {key: x for key, x in last.weights.items() if x.dtype.itemsize < 4}
    specs = {key: last.specs[key] for key in kept if key in last.specs}
    specs |= _exporting.cast(narrow, last.codes, np.dtype(np.float32))
    plan = _mixing.plan([recipe], last, specs, is_scored=True)
    if hasher:
        plan = plan._replace(observer=hasher.write)
    tree = _leaves.pruned(last.checkpoint.tree, set(kept), by_name=True)
    inputs = [(x.checkpoint.name, x.step, share) for x, share in shares.items()]
    provenance = _provenance.record(inputs, name, None)
    contents = Contents(
        tree, specs, (), provenance, plan.room, overruled=last.file_fates
    )
    destination = _writing.destination(plan, contents, path, (), overwrite=False)
    _writing.write(plan, contents, destination, None)


def has_more_weights(point: Point, manifest: Manifest) -> bool:
    """Whether a step has all the weights that the history holds, and others too."""
    return {*map(_names.parts, point.weights)} > {*map(_names.parts, manifest.dtypes)}


def check_follows(newest: Mean, point: Point) -> None:
    """Raises unless a step is complete, and can be merged with the history later."""
    strict = point.options.strict
    if strict and point.weights.keys() < newest.weights.keys():
        lacking = "/".join(min(newest.weights.keys() - point.weights.keys()))
        raise _incomplete(point, lacking)
    merging = _mixing.of_shares("their mean", {newest: 0.5, point: 0.5})
    _mixing.plan([merging], point, point.weights, is_scored=True)

    # A mean has only a plain output's files, so only those settings can be compared.
    places = {key[0] for key in newest.settings}
    settings = {key: x for key, x in point.settings.items() if key[0] in places}
    pair = {newest.checkpoint.path: newest.settings, point.checkpoint.path: settings}
    _sameness.check(pair, strict=strict)


def check_companions(latest: Sequence[Mean], point: Point) -> None:
    """Raises if a step still lacks a file, such as a config, that all `latest` have."""
    companions = [_companions_of(mean) for mean in latest]
    missing = set.intersection(*companions) - point.checkpoint.files.keys()
    if missing and point.options.strict:
        raise _incomplete(point, min(missing))


def _companions_of(mean: Mean) -> set[str]:
    files = mean.checkpoint.files
    return {name for name, file in files.items() if file.kind is FileKind.COMPANION}


def _incomplete(point: Point, lacking: str) -> Unreadable:
    problem = (
        f"lacks {lacking}, which the step before it has. To take such steps in, pass "
        "--nostrict."
    )
    return Unreadable(point.checkpoint.path, problem)
