"""The record of a search's scores, as JSON Lines. It is a stored format."""

import collections
import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from etils import epath

from optax_ema_ext._checkpoints.runs._mixing import Recipe
from optax_ema_ext._checkpoints.runs._points import Saves
from optax_ema_ext._checkpoints.search._lines import Lines
from optax_ema_ext._checkpoints.search._scores import Score
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._storage import Location
from optax_ema_ext._checkpoints.stored import _checkpoint

FORMAT = 1
LIVE = "last=1"  # The name of the candidate that is the live weights.
_START = b'{"format": '  # How every line begins.
_LATER_FORMATS = range(FORMAT + 1, 99)
_FIELDS = {
    "format": int,
    "step": int,
    "name": str,
    "score": int | float | str | None,
    "inputs": str,
    "setup": dict,
}
_RESERVED = {*_FIELDS, "label", "step_hash"}
_PREFIX = "evaluation/"  # For an evaluation's number whose name is reserved.


class Row(NamedTuple):
    """One evaluation.

    Attributes:
      step: The last step of the searched run.
      name: The candidate's name.
      score: What the evaluation gave.
      inputs: A hash of what the candidate was made from.
      step_hash: The hash that a history has of that step's weights, if any.
    """

    step: int
    name: str
    score: Score
    inputs: str
    step_hash: str | None


class StepScores(NamedTuple):
    """The evaluations of the live weights and of the best candidate, at one step."""

    live: Row | None
    best: Row


def digest(data: object) -> str:
    return hashlib.sha256(repr(data).encode()).hexdigest()[:16]


def inputs_of(recipe: Recipe) -> str:
    """A hash that changes with a recipe's weights, and if an input is written again."""
    terms = {**recipe.terms, (recipe.last, "the rest"): 1.0}
    points = list(dict.fromkeys(point for point, _ in terms))
    identities = _concurrency.each(lambda point: point.identity, points)
    identity_of = dict(zip(points, identities, strict=True))
    described = []
    for (point, column), weight in terms.items():
        described.append((identity_of[point], column, f"{weight:.9g}"))
    return digest(described)


def best_of(rows: Iterable[Row], mode: str) -> Row | None:
    """The first row with the best score. NaN never wins."""
    valid = (row for row in rows if not math.isnan(row.score.value))
    choose = min if mode == "min" else max
    return choose(valid, key=lambda row: row.score.value, default=None)


class Record:
    """A file of scores. Opening it checks that it is writable, and of this search.

    Args:
      location: The file, which is made if it is missing.
      setup: All that a score depends on, apart from the inputs and their weights.
      saves: What knows the run's saves, if anything does.

    Attributes:
      path: The file.
      rows: Its lines.
    """

    def __init__(
        self, location: Location, setup: dict[str, Any], saves: Saves | None
    ) -> None:
        self.path = _storage.locate(location)
        self._setup = json.loads(json.dumps(setup))
        self._lines = Lines(self.path)
        self.rows: list[Row] = []
        by_run: dict[str, list[Row]] = collections.defaultdict(list)
        for path, number, line in self._lines.read():
            fields = _fields_in(line, path, number)
            if fields:
                self._check_setup(fields["setup"], self._setup.keys() - {"run"})
                row = _decode(fields)
                self.rows.append(row)
                by_run[str(fields["setup"].get("run"))].append(row)
        for run, rows in by_run.items():
            # Rows that name another folder count if they are of this run's saves.
            has_moved = saves and any(saves.knows(x.step, x.step_hash) for x in rows)
            if not has_moved:
                self._check_setup({"run": run}, ["run"])

    def _check_setup(self, setup: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in sorted(names):
            if setup.get(name) != self._setup[name]:
                raise ValueError(
                    f"The record {self.path} is of another search: its {name} is "
                    f"{setup.get(name)!r}, and this one's is {self._setup[name]!r}. "
                    "Name another file."
                )

    def find(self, recipe: Recipe) -> Score | None:
        """The latest score of a candidate with the same inputs and weights."""
        inputs = inputs_of(recipe)
        for row in reversed(self.rows):
            if row.inputs == inputs:
                return row.score
        return None

    def add(self, row: Row) -> None:
        fields = _encode(row) | {"setup": self._setup}
        self._lines.add(json.dumps(fields).encode())
        self.rows.append(row)

    def curve(self, mode: str, saves: Saves | None) -> dict[int, StepScores]:
        """The scores at each step, in order, without the saves that were abandoned."""
        by_step: dict[int, dict[str, Row]] = collections.defaultdict(dict)
        for row in self.rows:
            if saves and not saves.is_live(row.step, row.step_hash):
                continue
            rows = by_step[row.step]
            if row.name == LIVE and _may_be_another_save(rows.get(LIVE), row):
                rows.clear()
            rows[row.name] = row
        curve = {}
        for step, rows in sorted(by_step.items()):
            live = rows.get(LIVE)
            contenders = list(rows.values())
            if live:  # The live weights come first, so that they win a tie.
                contenders.insert(0, live)
            best = best_of(contenders, mode)
            if best:
                curve[step] = StepScores(live, best)
        return curve


def _may_be_another_save(earlier: Row | None, later: Row) -> bool:
    """Without a hash, only a new score for the live weights shows a second save."""
    if earlier is None or earlier.step_hash:
        return False
    return earlier.inputs != later.inputs and earlier.score.value != later.score.value


def _fields_in(line: bytes, path: epath.Path, number: int) -> dict[str, Any] | None:
    """What a line holds, or None if it was cut short. Any other line is an error."""
    try:
        fields = json.loads(line)
    except ValueError:
        if _START.startswith(line[: len(_START)]):
            return None  # A search was killed while it wrote this line.
        fields = None
    if isinstance(fields, dict) and fields.get("format") in _LATER_FORMATS:
        raise ValueError(f"A later release wrote {path}. Upgrade optax_ema_ext.")
    if not _checkpoint.has_form(fields, _FIELDS):
        raise ValueError(
            f"Line {number} of {path} is not a search's record. Name another file."
        )
    return fields


def _stored(number: float) -> float | str | None:
    """A number as JSON can hold it: NaN is None, and an infinity is text."""
    if math.isnan(number):
        return None
    return number if math.isfinite(number) else str(number)


def _number(stored: Any) -> float:
    return math.nan if stored is None else float(stored)


def _encode(row: Row) -> dict[str, Any]:
    fields = {
        "format": FORMAT,
        "step": row.step,
        "name": row.name,
        "score": _stored(row.score.value),
        "label": row.score.label,
    }
    for name, number in row.score.others.items():
        field = _PREFIX + name if name in _RESERVED else name
        fields[field] = _stored(number)
    if row.step_hash:
        fields["step_hash"] = row.step_hash
    return fields | {"inputs": row.inputs}


def _decode(fields: Mapping[str, Any]) -> Row:
    others = {}
    for field, stored in fields.items():
        is_number = isinstance(stored, int | float) or stored in (None, "inf", "-inf")
        if is_number and field not in _RESERVED:
            bare = field.removeprefix(_PREFIX)
            name = bare if bare in _RESERVED else field
            others[name] = _number(stored)
    score = Score(_number(fields["score"]), str(fields.get("label", "score")), others)
    return Row(
        fields["step"], fields["name"], score, fields["inputs"], fields.get("step_hash")
    )
