"""Draws a search's scores. It needs matplotlib, which is optional."""

import collections
import contextlib
import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

from optax_ema_ext._checkpoints.search._record import StepScores
from optax_ema_ext._checkpoints.search._trials import Search
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Location

_AXES = {"last": "checkpoints averaged", "sigma_rel": "width (sigma_rel)"}


class Plot:
    """A PNG or SVG file. Making this object checks that one can be written."""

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

    def search(self, found: Search) -> None:
        """Windows, widths and mixes get a curve each, and other candidates a dot."""
        curves = collections.defaultdict(dict)
        is_mix = any(
            re.fullmatch(r"weights=[^,]+,0\.\d+", str(x)) for x in found.scores
        )
        for name in found.scores:
            target, _, value = str(name).partition("=")
            if is_mix or (target in _AXES and re.fullmatch(r"[\d.]+", value)):
                axis = _AXES.get(target, "share of the second input")
                curves[axis][name] = float(value.rpartition(",")[2])
            else:
                curves[""][name] = len(curves[""])
        with self._panels(len(curves), found.label) as panels:
            for panel, (axis, places) in zip(panels, curves.items(), strict=True):
                names = sorted(places, key=places.__getitem__)
                xs, ys = [places[x] for x in names], [found.scores[x] for x in names]
                panel.plot(xs, ys, "o-" if axis else "o")
                panel.set_xlabel(axis)
                if axis in _AXES.values():
                    panel.set_xscale("log", base=2)
                    panel.xaxis.set_major_formatter("{x:g}")
                elif not axis:
                    style = {"rotation": 30, "ha": "right", "parse_math": False}
                    panel.set_xticks(xs, list(map(str, names)), **style)
                if found.name in places:
                    panel.plot(places[found.name], found.score, "C3*", markersize=14)
            panels[0].plot(
                [], [], "C3*", label=f"best: {found.name}, {found.score:.5g}"
            )
