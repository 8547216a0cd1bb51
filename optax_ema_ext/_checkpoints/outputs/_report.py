"""The text of `info`, and the short lists that an export's report shares with it."""

import collections
import math
import re
from collections.abc import Collection, Iterator, Sequence

from optax_ema_ext._checkpoints.outputs import _provenance
from optax_ema_ext._checkpoints.rules._roles import Kind
from optax_ema_ext._checkpoints.runs import _fitting, _points
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint
from optax_ema_ext._checkpoints.stored._contents import Fate, FileKind
from optax_ema_ext._util import _keys, _messages

_WIDTHS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
_ROWS = 24  # The most rows in a table.
_METRICS = 4  # The most metrics that are shown beside the steps.
_FILES = {
    "Every folder output copies": [FileKind.COMPANION],
    "--drop_in also copies": [FileKind.TRAINER, FileKind.OPTIMIZER],
    "--drop_in copies, and does not average": [FileKind.SMALL_PICKLE],
    "Weights that are neither averaged nor copied": [FileKind.WEIGHTS],
    "No output copies": [FileKind.UNRELATED],
}


def describe(
    points: Sequence[Point], step: int | None, is_whole_run: bool, notes: Sequence[str]
) -> str:
    """Describes the steps of a run, and its newest readable checkpoint."""
    last = _points.newest_readable(points)
    weights = [k for k in last.paths if last.roles[k].kind is Kind.WEIGHT]
    count = sum(math.prod(last.specs[key].shape) for key in weights)
    head = [f"{last.checkpoint.path}: {count:,} weights in {len(weights):,} arrays"]
    sections = [head, _steps(points, is_whole_run), _leaves(last), _files(last)]
    if provenance := last.checkpoint.provenance():
        made = shortened(_provenance.describe(provenance))
        if last.metrics:
            made.append("The metrics below are the original run's, not this average's.")
        sections.insert(1, made)
    head += notes
    if widths := list(last.tracked.averages):
        head.append(f"tracked sigma_rels {widths}, every {last.tracked.every}")
        used = points if step is None else points[: _points.index(points, step) + 1]
        rows = [(x, f"{_fitting.fit(used, 'sigma_rel', x).error:.2g}") for x in _WIDTHS]
        title = "sigma_rel", "expected error, over the distance to live weights"
        sections.append(_messages.table([title, *rows], "><"))
    paragraphs = ("\n".join(map(_messages.printable, lines)) for lines in sections)
    return "\n\n".join(filter(None, paragraphs))


def shortened(rows: Sequence[str]) -> list[str]:
    if len(rows) <= _ROWS:
        return list(rows)
    return [*rows[:4], f" ...  {len(rows) - _ROWS + 1:,} more", *rows[5 - _ROWS :]]


def _starred(name: str) -> str:
    """The path with "*" for each layer's number, which makes it a glob of them all."""
    return re.sub(r"(?<=[-_./])\d+(?=[/.]|$)", "*", name)


def listed(names: Sequence[str]) -> str:
    """All the names. In a long list, those that differ in a number are joined."""
    return ", ".join(dict.fromkeys(map(_starred, names)) if len(names) > 12 else names)


def folders(checkpoint: Checkpoint, names: Collection[str]) -> list[str]:
    """Names these files briefly. A folder stands for all that it holds."""
    paths = {name: tuple(name.split("/")) for name in checkpoint.files}
    chosen = [paths.pop(name) for name in names]
    tops = _names.subtrees(chosen, paths.values())
    return [
        x + "/" * (x not in names or checkpoint.files[x].entry.is_dir) for x in tops
    ]


def _steps(points: Sequence[Point], is_whole_run: bool) -> Iterator[str]:
    rows = points[-1].rows(points, is_whole_run)
    metrics = _points.metrics(points)
    names = sorted({name for own in metrics.values() for name in own}, key=_interest)
    shown, table = names[:_METRICS], []
    for step, name in rows:
        own = metrics.get(step, {})
        table.append(
            (step, *(f"{own[k]:.6g}" if k in own else "" for k in shown), name)
        )
    title = "step", *shown, points[-1].noun
    yield from shortened(_messages.table([title, *table], ">" * len(shown) + "><"))
    if others := names[_METRICS:]:
        yield f"Other metrics: {', '.join(others)}"


def _interest(name: str) -> tuple[bool, bool, str]:
    """Sorts losses and accuracies first, starting with those of an evaluation."""
    return not re.search("loss|acc|ppl|f1", name), not re.search("eval|val", name), name


def _leaves(point: Point) -> list[str]:
    """Each subtree's size and role, in as much detail as a table has room for."""
    short = _starred if len(point.paths) >= _ROWS else str
    leaves = [
        (short(_keys.spell(_names.parts(key))).split("/"), point.roles[key], key)
        for key in point.paths
    ]
    shallowest = len(_names.parts([point.options.root or ""])) + 1

    def grouped(depth: int) -> dict[tuple[str, ...], list[int]]:
        groups = collections.defaultdict(list)
        for path, (kind, reason), key in leaves:
            end = min(depth, shallowest + 1) if kind is Kind.OPTIMIZER else depth
            size = point.specs[key].nbytes if key in point.specs else 0
            groups[_keys.spell(path[:end]), kind.value, reason].append(size)
        return groups

    tables = map(grouped, range(max(len(x[0]) for x in leaves), shallowest, -1))
    groups = next((x for x in tables if len(x) < _ROWS), grouped(shallowest))
    rows = [(f"{sum(x) / 1e6:,.1f}", len(x), *k) for k, x in sorted(groups.items())]
    return _messages.table([("MB", "arrays", "path", "role", "why"), *rows], ">><<<")


def _files(point: Point) -> Iterator[str]:
    files, chosen = point.checkpoint.files, point.file_fates
    groups = {
        title: [k for k, x in files.items() if x.kind in kinds and k not in chosen]
        for title, kinds in _FILES.items()
    }
    groups["--include copies"] = [k for k, x in chosen.items() if x is Fate.COPIED]
    groups["--exclude leaves out"] = [
        k for k, x in chosen.items() if x is Fate.LEFT_OUT
    ]
    for title, names in groups.items():
        if names:
            yield f"{title}: {listed(folders(point.checkpoint, names))}."
