"""The text of `info`, and the short lists that an export's report shares with it."""

import collections
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from optax_ema_ext._checkpoints.outputs import _provenance
from optax_ema_ext._checkpoints.rules._roles import Kind
from optax_ema_ext._checkpoints.runs import _fitting, _points
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint
from optax_ema_ext._checkpoints.stored._contents import Fate, FileKind
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key

_WIDTHS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
_ROWS = 24  # The most rows in a table.
_FIRST_ROWS = 4  # The rows that a shortened table keeps of its start.
_NAMES = 12  # The most names that are listed without joining those that are alike.
_METRICS = 4  # The most metrics that are shown beside the steps.
_FILES = {
    "Every folder output copies": [FileKind.COMPANION],
    "--drop_in also copies": [FileKind.TRAINER, FileKind.OPTIMIZER],
    "--drop_in copies, and does not average": [FileKind.SMALL_PICKLE],
    "Weights that are neither averaged nor copied": [FileKind.WEIGHTS],
    "No output copies": [FileKind.UNRELATED],
}
_OVERRULED_FILES = {
    "--include copies": Fate.COPIED,
    "--exclude leaves out": Fate.LEFT_OUT,
}


def describe(
    points: Sequence[Point], step: int | None, is_whole_run: bool, notes: Sequence[str]
) -> str:
    """Describes the steps of a run, and its newest readable checkpoint."""
    last = _points.newest_readable(points)
    head = [_headline(last), *notes]
    leaves = _leaves(last)
    origin = _origin(last)
    errors = []
    widths = list(last.tracked.averages)
    if widths:
        head.append(f"tracked sigma_rels {widths}, every {last.tracked.every}")
        used = points if step is None else points[: _points.index(points, step) + 1]
        errors = _expected_errors(used)
    steps = _steps(points, is_whole_run)
    paragraphs = []
    for lines in (head, origin, steps, leaves, _files(last), errors):
        paragraph = "\n".join(map(_messages.printable, lines))
        if paragraph:
            paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _headline(point: Point) -> str:
    weights = [key for key in point.paths if point.roles[key].kind is Kind.WEIGHT]
    count = sum(math.prod(point.specs[key].shape) for key in weights)
    return f"{point.checkpoint.path}: {count:,} weights in {len(weights):,} arrays"


def _origin(point: Point) -> list[str]:
    """The lines that say what made a checkpoint, if it is one of our outputs."""
    provenance = point.checkpoint.provenance()
    if not provenance:
        return []
    lines = shortened(_provenance.describe(provenance))
    if point.metrics:
        lines.append("The metrics below are the original run's, not this average's.")
    return lines


def _expected_errors(points: Sequence[Point]) -> list[str]:
    """A table of how well a tracked run can rebuild averages of some usual widths."""
    rows: list[Sequence[object]] = [
        ("sigma_rel", "expected error, over the distance to live weights")
    ]
    for width in _WIDTHS:
        error = _fitting.fit(points, "sigma_rel", width).error
        rows.append((width, f"{error:.2g}"))
    return _messages.table(rows, "><")


def shortened(rows: Sequence[str]) -> list[str]:
    """The rows of a table. If there are too many, a count replaces the middle ones."""
    if len(rows) <= _ROWS:
        return list(rows)
    last_rows = _ROWS - _FIRST_ROWS - 1
    hidden = len(rows) - _FIRST_ROWS - last_rows
    return [*rows[:_FIRST_ROWS], f" ...  {hidden:,} more", *rows[-last_rows:]]


def _starred(name: str) -> str:
    """The path with "*" for each layer's number, which makes it a glob of them all."""
    return re.sub(r"(?<=[-_./])\d+(?=[/.]|$)", "*", name)


def listed(names: Sequence[str]) -> str:
    """All the names. In a long list, the names that differ in a number are joined."""
    if len(names) <= _NAMES:
        return ", ".join(names)
    distinct = dict.fromkeys(map(_starred, names))
    return ", ".join(distinct)


def folders(checkpoint: Checkpoint, names: Collection[str]) -> list[str]:
    """Names these files briefly. A folder stands for all that it holds."""
    paths = {name: tuple(name.split("/")) for name in checkpoint.files}
    chosen = [paths.pop(name) for name in names]
    labels = []
    for top in _names.subtrees(chosen, paths.values()):
        is_folder = top not in names or checkpoint.files[top].entry.is_dir
        labels.append(f"{top}/" if is_folder else top)
    return labels


def _steps(points: Sequence[Point], is_whole_run: bool) -> Iterator[str]:
    """A table of the steps with their main metrics, and the other metrics' names."""
    rows = points[-1].rows(points, is_whole_run)
    metrics = _points.metrics(points)
    names = sorted(_points.metric_names(metrics), key=_interest)
    shown = names[:_METRICS]
    table: list[Sequence[object]] = [("step", *shown, points[-1].noun)]
    for step, name in rows:
        values = metrics.get(step, {})
        cells = [f"{values[x]:.6g}" if x in values else "" for x in shown]
        table.append((step, *cells, name))
    yield from shortened(_messages.table(table, ">" * len(shown) + "><"))
    others = names[_METRICS:]
    if others:
        yield f"Other metrics: {', '.join(others)}"


def _interest(name: str) -> tuple[bool, bool, str]:
    """Sorts losses and accuracies first, starting with those of an evaluation."""
    return not re.search("loss|acc|ppl|f1", name), not re.search("eval|val", name), name


def _leaves(point: Point) -> list[str]:
    """Each subtree's size and role, in as much detail as a table has room for."""
    paths = {}
    for key in point.paths:
        path = _keys.spell(_names.parts(key))
        if len(point.paths) >= _ROWS:
            path = _starred(path)
        paths[key] = path.split("/")
    shallowest = len(_names.parts([point.options.root or ""])) + 1
    depth = max(shallowest, *map(len, paths.values()))
    groups = _grouped(point, paths, depth, shallowest)
    while len(groups) >= _ROWS and depth > shallowest:
        depth -= 1
        groups = _grouped(point, paths, depth, shallowest)
    rows: list[Sequence[object]] = [("MB", "arrays", "path", "role", "why")]
    for (path, kind, reason), sizes in sorted(groups.items()):
        rows.append((f"{sum(sizes) / 1e6:,.1f}", len(sizes), path, kind, reason))
    return _messages.table(rows, ">><<<")


def _grouped(
    point: Point, paths: Mapping[Key, list[str]], depth: int, shallowest: int
) -> dict[tuple[str, str, str], list[int]]:
    """The leaves' sizes in bytes, by the first `depth` names of their path, and role.

    An optimizer's state is shown at most one level below `shallowest`.
    """
    groups = collections.defaultdict(list)
    for key, path in paths.items():
        kind, reason = point.roles[key]
        end = min(depth, shallowest + 1) if kind is Kind.OPTIMIZER else depth
        size = point.specs[key].nbytes if key in point.specs else 0
        groups[_keys.spell(path[:end]), kind.value, reason].append(size)
    return groups


def _files(point: Point) -> Iterator[str]:
    """A line for each group of side files, which says what outputs do with them."""
    files = point.checkpoint.files
    overruled = point.file_fates
    others = [name for name in files if name not in overruled]
    groups = {}
    for title, kinds in _FILES.items():
        groups[title] = [name for name in others if files[name].kind in kinds]
    for title, fate in _OVERRULED_FILES.items():
        groups[title] = [name for name in overruled if overruled[name] is fate]
    for title, names in groups.items():
        if names:
            yield f"{title}: {listed(folders(point.checkpoint, names))}."
