"""Averages as trees in memory."""

import math
import numbers
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import psutil

from optax_ema_ext._io import _hosts, _like, _roots, _streaming
from optax_ema_ext._io._sources import Spec
from optax_ema_ext._tree import _arrays, _messages, _overlay, _paths
from optax_ema_ext._tree._paths import Key, Tree
from optax_ema_ext.posthoc import _mixing
from optax_ema_ext.posthoc._series import Series
from optax_ema_ext.posthoc._solver import Fit


def rebuild_all(
    series: Series, fits: Iterable[Fit], like: Tree, at_once: int | None
) -> Iterator[Tree]:
    """See `Run.reconstruct_all`. Bad arguments fail here, not at the first result."""
    if at_once is not None and not (
        isinstance(at_once, numbers.Integral) and at_once > 0
    ):
        raise ValueError(f"`at_once` must be None or at least 1; got {at_once!r}.")
    if isinstance(fits, Fit):
        raise TypeError("`fits` must be a list of Fit objects; got one. Write [fit].")
    fits = list(fits)
    tables = [_mixing.coefficients(series, fit) for fit in fits]
    if not fits:
        return iter(())
    end = max(map(len, tables)) - 1
    specs = series.default_specs(end)
    form = None if like is None else _like.Like(like, specs, _places(series, end, like))
    specs, shards = (form.specs, form.shards) if form else (specs, {})
    at_once = at_once or _affordable(specs, shards)
    if shards:
        at_once = _agree(series, tables, at_once)
    mixes = [
        _mixing.mix(series, tables[n : n + at_once])
        for n in range(0, len(fits), at_once)
    ]
    for fit in fits:
        _mixing.warn_if_rough(series, fit)

    def results() -> Iterator[Tree]:
        ends = (len(table) - 1 for table in tables)
        for mix in mixes:
            job = _streaming.Pass(mix, specs, shards)
            with _mixing.naming_the_last_clean_step(series):
                found = job.collect()
            job.warn()
            while found:
                texts = series.texts(next(ends))
                yield (
                    form.build(found.pop(0), texts)
                    if form
                    else _nested(found.pop(0), texts)
                )

    return results()


def _nested(result: Mapping[Key, Mapping], texts: Mapping[Key, str]) -> Tree:
    arrays = {key: next(iter(result[key].values())) for key in sorted(result)}
    return _paths.nest(arrays | dict(texts))


def _places(series: Series, end: int, like: Tree) -> dict[Key, Key]:
    """Matches the stored paths to those of `like`, or says why they do not match."""
    specs, live = series.model(end).specs, _overlay.values(like)
    places = _like.match(specs, live)
    wanted = {key for key, value in live.items() if _arrays.is_weight(value)}
    unplaced = [k for k, x in specs.items() if _arrays.is_weight(x) and k not in places]
    unfilled = wanted.difference(places.values())
    # A checkpoint may hold more than `like` does, or less, but not other things.
    if wanted != unfilled and not (unplaced and (unfilled or series.is_snapshots)):
        return places
    root, count = _roots.best_root(series.points[end].weights.keys(), wanted)
    if count > len(wanted - unfilled) or (count and not unfilled and root):
        raise ValueError(
            f"`like` matches what is stored under {root!r}. Pass root={root!r} to load."
        )
    if unplaced and series.is_snapshots:
        _messages.require_match(unplaced[0], specs[unplaced[0]], live)
    raise ValueError(
        f"`like` has {_messages.listing(sorted(unfilled)) or 'no weights'}, and the "
        f"checkpoint has {_messages.listing(unplaced) or 'no weights'} instead. Pass a "
        "tree like the one that was saved, or the root that holds it."
    )


def _affordable(
    specs: Mapping[Key, Spec], shards: Mapping[Key, _streaming.Shards]
) -> int:
    """How many results fit in half the free memory, each with its float64 sums."""
    sizes = {
        key: sum(math.prod(b - a for a, b in box) for box in shards[key])
        if key in shards
        else math.prod(spec.shape)
        for key, spec in specs.items()
    }
    result = sum(size * specs[key].dtype.itemsize for key, size in sizes.items())
    sums = 8 * (max(sizes.values()) + _streaming.IN_FLIGHT)
    return max(psutil.virtual_memory().available // 2 // (result + sums), 1)


def _agree(series: Series, tables: Sequence[np.ndarray], at_once: int) -> int:
    """The smallest `at_once` of any process, if all of them see the same run."""
    seen = [
        (x.step, x.weights.path.name) for x in series.points[: max(map(len, tables))]
    ]
    rows = _hosts.gather([at_once, zlib.crc32(repr((seen, len(tables))).encode())])
    if len(set(rows[:, 1])) > 1:
        raise ValueError(
            "The processes see different checkpoints, or ask for different averages. "
            "Wait until every save has finished, then load the run again in all of "
            "them."
        )
    return int(rows[:, 0].min())
