"""Draws a search's scores. It needs matplotlib, which is optional."""

import collections
import contextlib
import io
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from optax_ema_ext._checkpoints.search._record import StepScores
from optax_ema_ext._checkpoints.search._trials import Search
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Location

_AXES = {"last": "checkpoints averaged", "sigma_rel": "width (sigma_rel)"}
_MIX_AXIS = "share of the second input"
_NO_AXIS = ""  # For the candidates that lie on no curve.


class Plot:
    """A PNG or SVG file. Making this object checks that the file can be written."""

    def __init__(self, location: Location) -> None:
        self._path = _storage.locate(location)
        if self._path.suffix.lower() not in (".png", ".svg"):
            raise ValueError(f"A plot's name must end in .png or .svg; got {location}.")
        try:
            from matplotlib import figure
        except ImportError as error:
            raise ImportError(
                "A plot needs matplotlib. Run `pip install matplotlib`, or install "
                "this package with its `plot` extra."
            ) from error
        self._figure = figure.Figure
        is_new = not _storage.look_up(self._path)
        _storage.append(self._path, b"")
        if is_new:
            _storage.remove(self._path)

    @contextlib.contextmanager
    def _panels(self, count: int, label: str) -> Iterator[Any]:
        """Gives a row of panels to draw in, and then writes the file."""
        figure = self._figure((4 + 2.5 * count, 3.6), layout="constrained")
        panels = figure.subplots(1, count, sharey=True, squeeze=False)[0]
        panels[0].set_ylabel(label, parse_math=False)
        yield panels
        for panel in panels:
            panel.grid(alpha=0.3)
        for text in panels[0].legend().get_texts():
            text.set_parse_math(False)
        data = io.BytesIO()
        figure.savefig(data, format=self._path.suffix.lower()[1:], dpi=120)
        _storage.replace(self._path, data.getvalue())

    def curve(self, curve: Mapping[int, StepScores], label: str) -> None:
        """Draws the score of the live weights and of the best average, by step."""
        lines = {
            "live weights": [x.live for x in curve.values() if x.live],
            "best average": [x.best for x in curve.values()],
        }
        with self._panels(1, label) as (panel,):
            for name, rows in lines.items():
                steps = [row.step for row in rows]
                panel.plot(steps, [row.score.value for row in rows], ".-", label=name)
            panel.set_xlabel("step")

    def search(self, result: Search) -> None:
        """Windows, widths and mixes get a curve each, and other candidates a dot."""
        curves = _places_by_axis(result.scores)
        with self._panels(len(curves), result.label) as panels:
            for panel, (axis, places) in zip(panels, curves.items(), strict=True):
                _draw(panel, axis, places, result)
            legend = f"best: {result.name}, {result.score:.5g}"
            panels[0].plot([], [], "C3*", label=legend)


def _places_by_axis(names: Collection[str]) -> dict[str, dict[str, float]]:
    """For the label of each horizontal axis, where its candidates lie, by name."""
    curves = collections.defaultdict(dict)
    is_mix = any(re.fullmatch(r"weights=[^,]+,0\.\d+", str(x)) for x in names)
    for name in names:
        target, _, value = str(name).partition("=")
        if is_mix or (target in _AXES and re.fullmatch(r"[\d.]+", value)):
            axis = _AXES.get(target, _MIX_AXIS)
            curves[axis][name] = float(value.rpartition(",")[2])
        else:
            curves[_NO_AXIS][name] = len(curves[_NO_AXIS])
    return curves


def _draw(panel: Any, axis: str, places: Mapping[str, float], result: Search) -> None:
    """Draws the candidates of one axis, with a star on the search's best."""
    names = sorted(places, key=lambda name: places[name])
    positions = [places[name] for name in names]
    scores = [result.scores[name] for name in names]
    panel.plot(positions, scores, "o" if axis == _NO_AXIS else "o-")
    panel.set_xlabel(axis)
    if axis in _AXES.values():
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
    elif axis == _NO_AXIS:
        labels = [str(name) for name in names]
        panel.set_xticks(positions, labels, rotation=30, ha="right", parse_math=False)
    if result.name in places:
        panel.plot(places[result.name], result.score, "C3*", markersize=14)
