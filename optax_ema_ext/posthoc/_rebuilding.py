"""Averages as trees in memory."""

import numbers
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import psutil

from optax_ema_ext._io import _hosts, _names, _regions
from optax_ema_ext._io.engine import _executor
from optax_ema_ext._io.engine._executor import NotFinite
from optax_ema_ext._io.engine._plan import Plan
from optax_ema_ext._io.outputs import _like
from optax_ema_ext._tree import _arrays, _keys, _messages, _overlay, _paths
from optax_ema_ext._tree._keys import Key, Tree
from optax_ema_ext._tree._matching import Rename
from optax_ema_ext.posthoc import _mixing
from optax_ema_ext.posthoc._series._types import Series
from optax_ema_ext.posthoc._solver import Fit


def rebuild_all(
    series: Series, fits: Iterable[Fit], like: Tree, rename: Rename, at_once: int | None
) -> Iterator[Tree]:
    """See `Run.reconstruct_all`. Bad arguments fail here, not at the first result."""
    if isinstance(fits, Fit):
        raise TypeError("`fits` must be a list of Fit objects; got one. Write [fit].")
    if not (fits := list(fits)):
        return iter(())
    end = max(len(_mixing.coefficients(series, fit)) for fit in fits) - 1
    results = Builder(series, end, like, rename, at_once).build(fits)
    for fit in fits:
        _mixing.warn_if_rough(series, fit)

    def checked(result: Tree) -> Tree:
        if isinstance(result, NotFinite):
            raise _mixing.with_advice(series, result)
        return result

    return map(checked, results)


class Builder:
    """Builds averages in the form that the user asked for.

    Args:
      series: The run.
      end: The index of the point that decides which leaves there are.
      like: As in `Run.reconstruct`.
      rename: Likewise.
      at_once: As in `Run.reconstruct_all`.

    Attributes:
      is_shared: Whether several processes build each result together.
    """

    def __init__(
        self, series: Series, end: int, like: Tree, rename: Rename, at_once: int | None
    ) -> None:
        if at_once is not None and not (
            isinstance(at_once, numbers.Integral) and at_once > 0
        ):
            raise ValueError(f"`at_once` must be None or at least 1; got {at_once!r}.")
        self._series, self._end, self._at_once = series, end, at_once
        specs = series.default_specs(end)
        self._paths = _like.renamed([*specs, *series.texts(end)], rename)
        self._specs = {key: x for key, x in specs.items() if key in self._paths}
        self._form, self._shards = None, {}
        if like is not None:
            self._form = _like.Like(like, self._specs, self._places(end, like))
            self._specs, self._shards = self._form.specs, self._form.shards
        self.is_shared = bool(self._shards)

    def _places(self, end: int, like: Tree) -> dict[Key, Key]:
        """Matches the stored paths to those of `like`, or says why it cannot."""
        live = _paths.present(_overlay.state(like))
        matched = _names.match(self._paths.values(), live)
        places = {
            key: matched[new] for key, new in self._paths.items() if new in matched
        }
        wanted = {key for key, value in live.items() if _arrays.is_weight(value)}
        weights = [key for key, spec in self._specs.items() if _arrays.is_weight(spec)]
        unplaced = [key for key in weights if key not in places]
        unfilled = wanted.difference(places.values())
        # A checkpoint may hold more than `like` does, or less, but not other things.
        # Snapshots hold only the weights that were trained, so all must have a place.
        is_other = unplaced and (unfilled or self._series.is_snapshots)
        if len(unplaced) < len(weights) and not is_other:
            return places
        stored = self._series.points[end].checkpoint.leaves
        root, count = _names.best_root(stored, wanted)
        if count > len(wanted - unfilled) or (count and not unfilled and root):
            raise ValueError(
                f"`like` matches what is stored under {root!r}. Pass root={root!r} to "
                "load."
            )
        shown = [
            f"{_keys.spell(k)!r} with shape {self._specs[k].shape}" for k in unplaced
        ]
        raise ValueError(
            f"The {self._series.noun} has {', '.join(shown[:6]) or 'no weights'}, and "
            f"`like` has {_messages.listing(sorted(unfilled)) or 'nothing'} instead. "
            "Pass a tree like the one that was saved, the root that holds it, or "
            "`rename`."
        )

    def build(self, fits: Sequence[Fit]) -> Iterator[Tree | NotFinite]:
        """Each average in turn, or the error if it is not finite."""
        series, at_once = self._series, self._at_once or self._affordable()
        tables = [_mixing.coefficients(series, fit) for fit in fits]
        if self.is_shared:
            at_once = _agree(series, tables, at_once)
        batches = [tables[n : n + at_once] for n in range(0, len(tables), at_once)]
        plans = [_mixing.plan(series, x, self._specs, self._end) for x in batches]
        return (
            x for pair in zip(plans, batches, strict=True) for x in self._run(*pair)
        )

    def _run(
        self, plan: Plan, tables: Sequence[np.ndarray]
    ) -> Iterator[Tree | NotFinite]:
        sinks = [_like.Memory(self._specs, self._shards) for _ in tables]
        failed = _executor.execute(
            plan, sinks, memory=self._series.memory, shards=self._shards
        )
        for n, table in enumerate(tables):
            texts = self._series.texts(len(table) - 1)
            if n in failed:
                del sinks[0]
                yield failed[n]
            else:
                yield self._tree(sinks.pop(0), texts)

    def _tree(self, result: _like.Memory, texts: Mapping[Key, str]) -> Tree:
        if self._form:
            return self._form.build(result, texts)
        leaves = result.whole() | dict(texts)
        return _keys.nest(
            {self._paths[k]: x for k, x in leaves.items() if k in self._paths}
        )

    def _affordable(self) -> int:
        """How many results fit in half the free memory."""
        size = sum(
            _regions.size(box) * spec.dtype.itemsize
            for key, spec in self._specs.items()
            for box in self._shards.get(key, [_regions.whole(spec.shape)])
        )
        sums = 16 * _regions.PIECE
        return max(psutil.virtual_memory().available // 2 // (size + sums), 1)


def _agree(series: Series, tables: Sequence[np.ndarray], at_once: int) -> int:
    """The smallest `at_once` of any process, if all of them see the same run."""
    points = series.points[: max(map(len, tables))]
    seen = [(x.step, x.checkpoint.path.name) for x in points]
    rows = _hosts.gather([at_once, zlib.crc32(repr((seen, len(tables))).encode())])
    if len(set(rows[:, 1])) > 1:
        raise ValueError(
            "The processes see different checkpoints, or ask for different averages. "
            "Wait until every save has finished, then load the run again in all of "
            "them."
        )
    return int(rows[:, 0].min())
