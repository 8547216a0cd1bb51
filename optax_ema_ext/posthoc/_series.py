"""A run as the rest of the package sees it, whatever it was read from."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
from etils import epath

from optax_ema_ext._io import _roots
from optax_ema_ext._io._sources import Checkpoint, Selection, Spec
from optax_ema_ext._tree._paths import Key


@dataclasses.dataclass(frozen=True)
class Point:
    """What was stored at one step.

    Attributes:
      step: The step.
      weights: The live weights, among whatever else was saved.
      averages: Each tracked average, by the paths of `weights`.
      lag: The squared distance from the narrowest to the live weights, if it is known.
      rounding: The expected squared rounding error of each, likewise.
    """

    step: int
    weights: Checkpoint
    averages: Sequence[Selection] = ()
    lag: float | None = None
    rounding: float | None = None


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
      ignored_steps: The steps in the names of a list's checkpoints, which count from 1.
    """

    points: Sequence[Point]
    root: str | None
    inputs: Sequence[epath.Path]
    sigma_rels: Sequence[float] = ()
    every: int = 1
    is_snapshots: bool = False
    ignored_steps: Sequence[int] | None = None

    @property
    def steps(self) -> list[int]:
        return [point.step for point in self.points]

    def model(self, index: int) -> Selection:
        """The live weights at a point, as seen from the root."""
        return _roots.select(self.points[index].weights, self.root)

    def default_specs(self, index: int) -> dict[Key, Spec]:
        """The shapes and dtypes of a result that ends at a point."""
        return {
            key: Spec(x.shape, np.float32)
            if self.is_snapshots and x.dtype.itemsize < 4
            else x
            for key, x in self.model(index).specs.items()
        }

    def texts(self, index: int) -> dict[Key, str]:
        """The model's leaves that are strings."""
        texts = self.points[index].weights.texts()
        return {new: texts[old] for new, old in _roots.within(texts, self.root).items()}

    def tracked(self, index: int) -> Collection[Key]:
        """The paths of the model that have tracked averages."""
        return _roots.within(self.points[index].averages[0].keys(), self.root).keys()

    def source(self, index: int, column: int) -> Selection:
        """What the coefficient at this row and column of a `Fit` multiplies."""
        if column == len(self.sigma_rels):
            return self.model(index)
        average = self.points[index].averages[column]
        stored = _roots.within(average.keys(), self.root)
        return Selection(
            average.source, {k: average.stored[v] for k, v in stored.items()}
        )
