"""What a run stored at each step, whatever it was read from."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from optax_ema_ext._checkpoints.rules import _averages
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.rules._selection import Selection
from optax_ema_ext._checkpoints.storage import _concurrency
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._checkpoints.stored._contents import FileKind
from optax_ema_ext._checkpoints.stored._leaves import Stored
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key

_MOST_LISTED = 40  # The most steps that an error lists one by one.


class Tracked(NamedTuple):
    """What a tracker kept at one step.

    Attributes:
      averages: By width, narrowest first: the checkpoint that holds that average, and
        its leaves by the paths of the weights, or None for all that it holds.
      every: The averages' sampling interval.
      lag: The narrowest average's squared distance to the live weights, if known.
      rounding: The expected squared rounding error of each average, if known.
    """

    averages: Mapping[float, tuple[Checkpoint, Mapping[Key, Stored] | None]]
    every: int = 1
    lag: float | None = None
    rounding: float | None = None


class Saves(Protocol):
    """Knows each save of a run by the hash of its weights, also after a rollback."""

    def is_live(self, step: int, weights: str | None) -> bool:
        """Whether the run still descends from this save."""
        ...

    def knows(self, step: int, weights: str | None) -> bool:
        """Whether the run ever had this save."""
        ...


class Point(Selection):
    """A trainer's checkpoint at one step. A run lists its points in order of step.

    Other kinds of step are subclasses, each in the folder of its feature. They differ
    only in the attributes and the methods below, so no other code asks for their type.

    Attributes:
      step: The step.
      named_step: The step in its name. In a list of checkpoints, `step` counts from 1.
      noun: What messages call it.
      tracked: A tracker's averages. Only a `TrackedPoint` has any.
      is_the_trainers: Whether a trainer wrote it, so that it has more than weights.
      is_only_tracked: Whether it holds no leaf but those that a tracker averages.
      is_vetted: Whether it is already known to be of the same model as its run.
      has_known_order: Whether it is already known to continue the step before it.
      is_gone: Whether its own files are deleted, and only `lasting` holds it.
      saves: If the run is remembered beyond its checkpoints, what knows its saves.
      save_hash: The hash by which `saves` knows this save.
    """

    noun = "checkpoint"
    tracked = Tracked({})
    is_the_trainers = True
    is_only_tracked = False
    is_vetted = False
    has_known_order = False
    is_gone = False
    saves: Saves | None = None
    save_hash: str | None = None

    def __init__(
        self,
        step: int,
        checkpoint: Checkpoint,
        options: Options,
        named_step: int | None = None,
    ) -> None:
        super().__init__(checkpoint, options)
        self.step = step
        self.named_step = step if named_step is None else named_step

    @property
    def lasting(self) -> "Point":
        """A copy of this step that the trainer cannot delete, or else this point."""
        return self

    def check_drop_in(self) -> None:
        """Raises if a drop-in output cannot be a copy of this step."""

    def check_stored_averages(self) -> None:
        """Raises if the averages that the optimizer kept at this step are lost."""

    def windows(self, run: Sequence["Point"]) -> list[int]:
        """The values that `last` can have in a run that ends with this step."""
        return list(range(1, len(run) + 1))

    def stand_ins(
        self, run: Sequence["Point"], shares: Mapping["Point", float], name: str
    ) -> Mapping["Point", float] | None:
        """Other points that give the sum of `shares`, if those must be read instead.

        Args:
          run: The run, which ends with this step.
          shares: The coefficient of each step.
          name: What the average is called.
        """

    def rows(self, run: Sequence["Point"], is_whole_run: bool) -> list[tuple[int, str]]:
        """The step and the name of each row that `info` shows for such a run."""
        return [(point.step, point.checkpoint.name) for point in run]

    def source(
        self, column: float | str | None
    ) -> tuple[Checkpoint, Mapping[Key, Stored]]:
        """A tracked average by width, a stored average by name, or the live leaves.

        It gives the checkpoint to read, and the leaves by the paths of the weights.
        """
        if column is None:
            return self.checkpoint, self.checkpoint.leaves
        if isinstance(column, str):
            _, leaves = _averages.follow(self, self.checkpoint.leaves.values(), column)
            return self.checkpoint, leaves
        checkpoint, leaves = self.tracked.averages[column]
        if leaves is None:
            return checkpoint, checkpoint.leaves
        return checkpoint, leaves

    @once
    def identity(self) -> str:
        """A text that changes if the checkpoint is written again."""
        checkpoint = self.checkpoint
        versions = []
        for name, file in checkpoint.files.items():
            if file.kind is not FileKind.UNRELATED:
                versions.append((name, file.entry.version))
        if not versions:
            versions.append(("", checkpoint.entry.version))
        return repr((checkpoint.path.name, checkpoint.checksum, versions))

    @once
    def metrics(self) -> dict[str, float]:
        """The numbers among the trainer's metrics. Nested names are joined by "/"."""
        try:
            stored = self.checkpoint.metrics()
        except FileNotFoundError:  # The trainer has deleted the checkpoint.
            return {}
        except Unreadable as error:
            _messages.warn(f"The metrics of step {self.step} are left out. {error}")
            return {}
        by_name = {}
        for path, value in _keys.walk(stored, lists=False):
            if path and type(value) in (int, float):
                by_name[_keys.spell(path)] = value
        return by_name


class TrackedPoint(Point):
    """A step with the averages of a tracker. Its step is the tracker's count."""

    def __init__(
        self, step: int, checkpoint: Checkpoint, options: Options, tracked: Tracked
    ) -> None:
        super().__init__(step, checkpoint, options)
        self.tracked = tracked


def newest_readable(points: Sequence[Point]) -> Point:
    """The last point that opens. Later points may be half written."""
    errors = []
    for point in reversed(points):
        if point.is_gone:
            point = point.lasting
        try:
            # These properties open the checkpoint, and raise if they cannot.
            _ = point.paths
            _ = point.specs
            return point
        except (Unreadable, FileNotFoundError) as error:
            errors.append(error)
    raise errors[0]


def index(points: Sequence[Point], step: int) -> int:
    """The position of a step. It is an error if there is no such step."""
    steps = [point.step for point in points]
    if step not in steps:
        span = f"the {len(steps)} from {steps[0]} to {steps[-1]}"
        choices = steps if len(steps) <= _MOST_LISTED else span
        raise ValueError(
            f"Step {step!r} has no {points[0].noun}. Pick one of {choices}."
        )
    return steps.index(step)


def indices(points: Sequence[Point], steps: Iterable[int]) -> list[int]:
    """The positions of these steps, in order and each once."""
    positions = {point.step: n for n, point in enumerate(points)}
    chosen = set()
    for step in steps:
        if step in positions:
            chosen.add(positions[step])
        else:
            chosen.add(index(points, step))  # This raises the error for such a step.
    return sorted(chosen)


def metrics(points: Sequence[Point]) -> dict[int, dict[str, float]]:
    """A copy of each point's metrics, by step."""
    pairs = _concurrency.each(lambda point: (point.step, dict(point.metrics)), points)
    return dict(pairs)


def metric_names(by_step: Mapping[int, Mapping[str, float]]) -> set[str]:
    """The names of the metrics that any step has."""
    names = set()
    for of_step in by_step.values():
        names.update(of_step)
    return names


def _unknown_metric(metric: str, known: Sequence[str], noun: str) -> ValueError:
    if known:
        advice = f"The known ones are {', '.join(known)}."
    else:
        advice = (
            "They store no metrics. Those come from Orbax's `metrics` item, "
            "or from the Trainer's trainer_state.json."
        )
    return ValueError(f"No {noun} has the metric {metric!r}. {advice}")


def best(points: Sequence[Point], k: int, metric: str, mode: str | None) -> list[int]:
    """The `k` steps with the best `metric`, best first. The later step wins a tie."""
    stored = metrics(points)
    noun = points[0].noun
    known = sorted(metric_names(stored))
    if metric not in known:
        raise _unknown_metric(metric, known, noun)
    is_loss = mode is None and "loss" in metric.lower()
    if mode not in ("min", "max") and not is_loss:
        raise ValueError(
            f"Say whether the best {metric!r} is the lowest or the highest, with "
            f"--mode=min or --mode=max (in Python, mode=); got {mode!r}."
        )
    values = {step: x[metric] for step, x in stored.items() if metric in x}
    steps = [step for step, value in values.items() if not math.isnan(value)]
    if not isinstance(k, numbers.Integral) or not 1 <= k <= len(steps):
        raise ValueError(
            f"Cannot pick the best {k!r}: {len(steps)} {noun}s have a number for "
            f"{metric!r}. Ask for a whole number from 1 to that."
        )
    sign = -1 if mode == "max" else 1
    return sorted(steps, key=lambda step: (sign * values[step], -step))[:k]
