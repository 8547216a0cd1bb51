"""A run as the rest of the package sees it, whatever it was read from."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from flax import traverse_util

from optax_ema_ext._io import _concurrency, _names
from optax_ema_ext._io._checkpoint import Checkpoint, Spec, Stored, Unreadable, View
from optax_ema_ext._io._concurrency import once
from optax_ema_ext._tree import _messages
from optax_ema_ext._tree._keys import Key

_NO_METRICS = (
    "They store no metrics. Those come from Orbax's `metrics` item, or from the "
    "Trainer's trainer_state.json."
)


class Average(NamedTuple):
    """A tracked average.

    Attributes:
      checkpoint: Where it is stored.
      leaves: Its leaves by the paths of the weights, or None for all that is there.
    """

    checkpoint: Checkpoint
    leaves: Mapping[Key, Stored] | None = None


@dataclasses.dataclass(frozen=True)
class Point:
    """What was stored at one step.

    Attributes:
      step: The step.
      checkpoint: The live weights, among whatever else was saved.
      averages: The tracked averages, narrowest first.
      lag: The squared distance from the narrowest to the live weights, if it is known.
      rounding: The expected squared rounding error of each, if it is known.
      named_step: The step in its name, if it is in a list, whose steps count from 1.
    """

    step: int
    checkpoint: Checkpoint
    averages: Sequence[Average] = ()
    lag: float | None = None
    rounding: float | None = None
    named_step: int | None = None


@dataclasses.dataclass(frozen=True)
class Series:
    """The points of a run.

    Attributes:
      points: In order of step.
      root: The subtree of each that is the model.
      inputs: The paths that an output must keep clear of.
      sigma_rels: The widths of the tracked averages, if there are any.
      every: Their sampling interval.
      is_snapshots: Whether a `SnapshotWriter` wrote them. They hold nothing but tracked
        weights, in a dtype that need not be the model's.
      is_chosen: Whether the user picked the points, so that their mean is a default.
      is_searched: Whether the averages are being scored. Then inputs that are far apart
        need no warning.
      strict: As in `load`.
      memory: As in `load`.
    """

    points: Sequence[Point]
    root: str | None
    inputs: Sequence[epath.Path]
    sigma_rels: Sequence[float] = ()
    every: int = 1
    is_snapshots: bool = False
    is_chosen: bool = False
    is_searched: bool = False
    strict: bool = True
    memory: int | None = None

    @property
    def steps(self) -> list[int]:
        return [point.step for point in self.points]

    @property
    def noun(self) -> str:
        return "snapshot" if self.is_snapshots else "checkpoint"

    def model(self, index: int) -> View:
        """The live weights at a point, as seen from the root."""
        return self.points[index].checkpoint.model(self.root)

    def newest_readable(self) -> int:
        """The index of the last point that opens. Later ones may be half written."""
        errors = []
        for index in reversed(range(len(self.points))):
            try:
                self.model(index)
                return index
            except (Unreadable, FileNotFoundError) as error:
                errors.append(error)
        raise errors[0]

    def source(self, index: int, column: int) -> View:
        """What the coefficient at this row and column of a `Fit` multiplies."""
        if column == len(self.sigma_rels):
            return self.model(index)
        checkpoint, leaves = self.points[index].averages[column]
        return checkpoint.view(_names.within(leaves or checkpoint.leaves, self.root))

    def default_specs(self, index: int) -> dict[Key, Spec]:
        """The shapes and dtypes of a result that ends at a point."""
        least = 4 if self.is_snapshots else 0
        return {
            key: Spec(x.shape, np.float32) if x.dtype.itemsize < least else x
            for key, x in self.model(index).specs.items()
        }

    def texts(self, index: int) -> dict[Key, str]:
        """The model's leaves that are strings."""
        leaves = _names.within(self.points[index].checkpoint.leaves, self.root)
        return {k: x.value for k, x in leaves.items() if isinstance(x.value, str)}

    def index(self, step: int) -> int:
        """The position of a step. It is an error if there is no such step."""
        if step not in (steps := self.steps):
            shown = (
                steps
                if len(steps) <= 40
                else f"the {len(steps)} from {steps[0]} to {steps[-1]}"
            )
            raise ValueError(f"Step {step!r} has no {self.noun}. Pick one of {shown}.")
        return steps.index(step)

    def select(self, steps: Iterable[int]) -> "Series":
        points = [self.points[n] for n in sorted(set(map(self.index, steps)))]
        if not points:
            raise ValueError(
                f"The selection matches no {self.noun}. The steps here run from "
                f"{self.steps[0]} to {self.steps[-1]}."
            )
        return dataclasses.replace(self, points=points, is_chosen=True)

    def best(self, k: int, metric: str, mode: str | None) -> "Series":
        """See `Run.best`."""
        known = sorted({name for own in self.metrics.values() for name in own})
        if metric not in known:
            raise ValueError(
                f"No {self.noun} has the metric {metric!r}. "
                + (f"The known ones are {', '.join(known)}." if known else _NO_METRICS)
            )
        if mode not in ("min", "max") and (
            mode is not None or "loss" not in metric.lower()
        ):
            raise ValueError(
                f"Say whether the best {metric!r} is the lowest or the highest, with "
                f"--mode=min or --mode=max (in Python, mode=); got {mode!r}."
            )
        values = {s: x[metric] for s, x in self.metrics.items() if metric in x}
        steps = [step for step, value in values.items() if not math.isnan(value)]
        if not isinstance(k, numbers.Integral) or not 1 <= k <= len(steps):
            raise ValueError(
                f"Cannot pick the best {k!r}: {len(steps)} {self.noun}s have a number "
                f"for {metric!r}. Ask for a whole number from 1 to that."
            )
        sign = -1 if mode == "max" else 1
        return self.select(sorted(steps, key=lambda x: (sign * values[x], -x))[:k])

    @once
    def metrics(self) -> dict[int, dict[str, float]]:
        return dict(
            zip(self.steps, _concurrency.each(_metrics, self.points), strict=True)
        )


def _metrics(point: Point) -> dict[str, float]:
    """The numbers among a point's metrics. Nested names are joined by "/"."""
    try:
        stored = point.checkpoint.metrics()
    except FileNotFoundError:  # The trainer has deleted it since the run was opened.
        return {}
    except Unreadable as error:
        _messages.warn(f"The metrics of step {point.step} are left out. {error}")
        return {}
    if not isinstance(stored, dict):
        return {}
    flat: dict[Any, Any] = traverse_util.flatten_dict(stored, sep="/")
    return {name: x for name, x in flat.items() if type(x) in (int, float)}
