"""The text that the command prints about a run."""

import collections
import contextlib
import math
import re
from collections.abc import Iterator, Sequence

from optax_ema_ext._io import _checkpoint, _names
from optax_ema_ext._io.outputs import _provenance
from optax_ema_ext._tree import _arrays, _keys
from optax_ema_ext.posthoc import _exporting, _fitting, _mixing
from optax_ema_ext.posthoc._series._types import Series
from optax_ema_ext.posthoc._snapshots import _folder
from optax_ema_ext.posthoc._solver import Fit

_WIDTHS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
_ROWS = 24  # The most rows in a table.
_METRICS = 4  # The most metrics that are shown beside the steps.


def describe(series: Series, step: int | None) -> str:
    """Describes the run's steps, and its newest checkpoint that can be read."""
    end = series.newest_readable()
    checkpoint, specs = series.points[end].checkpoint, series.model(end).specs
    sizes = [math.prod(x.shape) for x in specs.values() if _arrays.is_weight(x)]
    head = [f"{checkpoint.path}: {sum(sizes):,} weights in {len(sizes):,} arrays"]
    if series.sigma_rels:
        head.append(
            f"tracked sigma_rels {list(series.sigma_rels)}, every {series.every}"
        )
    sections = [head, _steps(series), _leaves(series, end), _drop_in(series, end)]
    if provenance := checkpoint.provenance():
        made = _shortened(_provenance.describe(provenance))
        if series.metrics[series.steps[end]]:
            made.append("The metrics below are the original run's, not this average's.")
        sections.insert(1, made)
    if series.sigma_rels:
        sections.append(
            [f"{'sigma_rel':>10}  expected error, over the distance to live weights"]
            + [
                f"{x:>10}  {_fitting.fit(series, x, step=step).error:.2g}"
                for x in _WIDTHS
            ]
        )
    return "\n\n".join(filter(None, map("\n".join, sections)))


def inputs(series: Series, fit: Fit) -> str:
    """The coefficients of each input that a fit uses."""
    columns = [*(f"power_{width}" for width in series.sigma_rels), "weight"]
    rows = [f"{'step':>10}{''.join(f'{name:>12}' for name in columns)}  input"]
    for point, row in zip(
        series.points, _mixing.coefficients(series, fit), strict=False
    ):
        if row.any():
            cells = "".join(f"{x:>12.4g}" for x in row)
            rows.append(f"{point.step:>10}{cells}  {point.checkpoint.path}")
    return "\n".join(rows)


def _shortened(rows: Sequence[str]) -> list[str]:
    if len(rows) <= _ROWS:
        return list(rows)
    return [
        *rows[:4],
        f"{'...':>10}  {len(rows) - _ROWS + 1:,} more",
        *rows[5 - _ROWS :],
    ]


def _steps(series: Series) -> Iterator[str]:
    rows = [(x.step, _provenance.name_of(x.checkpoint.path)) for x in series.points]
    if series.is_snapshots and not series.is_chosen:
        kept, folder = (
            {name for _, name in rows},
            series.points[-1].checkpoint.path.parent,
        )
        names = sorted(_folder.listing(folder).snapshots)
        rows = [(x.step, f"{x}{'  (set aside)' * (str(x) not in kept)}") for x in names]
    metrics = {} if series.is_snapshots else series.metrics
    names = sorted({k for x in metrics.values() for k in x}, key=_interest)
    shown = {name: max(len(name), 10) + 2 for name in names[:_METRICS]}
    table = [
        f"{'step':>10}{''.join(f'{k:>{x}}' for k, x in shown.items())}  {series.noun}"
    ]
    for step, name in rows:
        own = metrics.get(step, {})
        cells = (f"{own[k]:>{x}.6g}" if k in own else " " * x for k, x in shown.items())
        table.append(f"{step:>10}{''.join(cells)}  {name}")
    yield from _shortened(table)
    if others := names[_METRICS:]:
        yield f"Other metrics: {', '.join(others)}"


def _interest(name: str) -> tuple[bool, bool, str]:
    """Sorts losses and accuracies first, starting with those of an evaluation."""
    return not re.search("loss|acc|ppl|f1", name), not re.search("eval|val", name), name


def _leaves(series: Series, end: int) -> Iterator[str]:
    """The sizes of the subtrees. Repeated layers share a row, marked with "*"."""
    checkpoint = series.points[end].checkpoint
    leaves = _names.within(checkpoint.leaves, series.root or "")
    sizes = [
        (
            [re.sub(r"(?<![A-Za-z0-9])\d+$", "*", part) for part in _names.parts(key)],
            _names.below(leaves[key].key, series.root) is None,
            _checkpoint.nbytes(spec),
        )
        for key, spec in checkpoint.view(leaves).specs.items()
    ]

    def grouped(depth: int) -> dict[str, list[int]]:
        groups = collections.defaultdict(list)
        for path, is_left_out, size in sizes:
            name = _keys.spell(path[: min(depth, 2) if is_left_out else depth])
            groups[name + "  (not averaged)" * is_left_out].append(size)
        return groups

    deepest = max(len(path) for path, _, _ in sizes)
    tables = map(grouped, range(deepest, 0, -1))
    groups = next((x for x in tables if len(x) < _ROWS), grouped(1))
    rows = [
        f"{sum(x) / 1e6:>10,.1f}  {len(x):>6}  {k}" for k, x in sorted(groups.items())
    ]
    yield from _shortened([f"{'MB':>10}  {'arrays':>6}  path", *rows])


def _drop_in(series: Series, end: int) -> Iterator[str]:
    series = series.select([series.points[end].step])
    fit = _fitting.fit(series)
    with contextlib.suppress(ValueError):  # Snapshots, or a root that gives no folder.
        plain, full = (
            _exporting.left_behind(
                _exporting.prepare(series, fit, _exporting.Form(drop_in=x))
            )
            for x in (False, True)
        )
        if copied := [name for name in plain if name not in full]:
            yield f"--drop_in also copies {_exporting.listed(copied)}."
