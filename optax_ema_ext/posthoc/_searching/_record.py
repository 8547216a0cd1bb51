"""The record of a search's scores, as JSON Lines. It is a stored format."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

from optax_ema_ext._io import _checkpoint, _concurrency, _storage
from optax_ema_ext._io._storage import Location
from optax_ema_ext.posthoc._mixing import Recipe
from optax_ema_ext.posthoc._searching._scores import Score

FORMAT = 1
_START = b'{"format": '
_FIELDS = {"format": int, "step": int, "name": str, "inputs": str, "setup": dict}


def digest(data: object) -> str:
    return hashlib.sha256(repr(data).encode()).hexdigest()[:16]


def _inputs(recipe: Recipe) -> str:
    """Changes if a weight in the recipe does, or if an input is written again."""
    terms = {**recipe.terms, (recipe.last, "the rest"): 1.0}
    points = list(dict.fromkeys(point for point, _ in terms))
    marks = dict(
        zip(points, _concurrency.each(lambda x: x.identity, points), strict=True)
    )
    return digest(
        [(marks[point], column, f"{x:.9g}") for (point, column), x in terms.items()]
    )


def _plain(number: float) -> float | str | None:
    """JSON has no NaN and no infinity."""
    return (
        number if math.isfinite(number) else None if math.isnan(number) else str(number)
    )


class Record:
    """Opening one checks that it can be written, and that it is of this search.

    Args:
      location: The file, which is made if it is missing.
      setup: All that a score depends on, apart from the inputs and their weights.

    Attributes:
      rows: Its lines.
    """

    def __init__(self, location: Location, setup: dict[str, Any]) -> None:
        self._path = _storage.locate(location)
        self._setup = json.loads(json.dumps(setup))
        entry = _storage.look_up(self._path)
        if entry and entry.is_dir:
            raise ValueError(f"The record {self._path} is a folder. Name a file.")
        data = entry.read_bytes() if entry else b""
        self.rows: list[dict[str, Any]] = []
        lines = data.removeprefix(b"\xef\xbb\xbf").split(b"\n")
        for number, line in enumerate(lines, 1):
            if line.strip():
                self._read(line.strip(), number)
        self._gap = b"\n" * bool(lines[-1])  # A torn line must not spoil the next.
        _storage.append(self._path, b"")

    def _read(self, line: bytes, number: int) -> None:
        try:
            row = json.loads(line)
        except ValueError:
            if _START.startswith(line[: len(_START)]):
                return  # A search was killed while it wrote this line.
            row = None
        if isinstance(row, dict) and row.get("format") in range(FORMAT + 1, 99):
            raise ValueError(
                f"A later release wrote {self._path}. Upgrade optax_ema_ext."
            )
        if not _checkpoint.has_form(row, _FIELDS | {"score": int | float | str | None}):
            raise ValueError(
                f"Line {number} of {self._path} is not a search's record. Name another "
                "file."
            )
        row = dict(row or {})
        for name, ours in self._setup.items():
            if (theirs := row["setup"].get(name)) != ours:
                raise ValueError(
                    f"The record {self._path} is of another search: its {name} is "
                    f"{theirs!r}, and this one's is {ours!r}. Name another file."
                )
        self.rows.append(row)

    def find(self, recipe: Recipe) -> Score | None:
        inputs = _inputs(recipe)
        for row in reversed(self.rows):
            if row["inputs"] == inputs:
                return Score(score_of(row), str(row.get("label", "score")), {})

    def add(self, step: int, recipe: Recipe, score: Score) -> None:
        row = {
            "format": FORMAT,
            "step": step,
            "name": recipe.fit.name,
            "score": _plain(score.value),
            "label": score.label,
        }
        end = {"inputs": _inputs(recipe), "setup": self._setup}
        for name, number in score.others.items():
            row[f"evaluation/{name}" if name in row | end else name] = _plain(number)
        gap, self._gap = self._gap, b"\n"
        _storage.append(self._path, gap + json.dumps(row | end).encode() + b"\n")
        self._gap = b""
        self.rows.append(row | end)

    def curve(self, mode: str) -> dict[int, tuple[Any, Any]]:
        """For each step that still counts, the row of the live weights and the best."""
        by_step: dict[int, dict[str, Any]] = {}
        for row in self.rows:
            by_step = {step: x for step, x in by_step.items() if step <= row["step"]}
            if not math.isnan(score_of(row)):
                by_step.setdefault(row["step"], {})[row["name"]] = row
        best = min if mode == "min" else max
        return {
            step: (own.get("last=1"), best(own.values(), key=score_of))
            for step, own in by_step.items()
        }


def score_of(row: Mapping[str, Any]) -> float:
    return math.nan if row["score"] is None else float(row["score"])
