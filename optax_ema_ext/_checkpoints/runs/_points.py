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


class Tracked(NamedTuple):
    """What a tracker kept at one step.

    Attributes:
      averages: By width, narrowest first: the checkpoint that holds that average, and
        its leaves by the paths of the weights, or None for all that it holds.
      every: Their sampling interval.
      lag: The squared distance from the narrowest to the live weights, if it is known.
      rounding: The expected squared rounding error of each, if it is known.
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
    """A trainer's checkpoint at one step. A run is a list of these, in order of step.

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
      save_hash: The hash by which `saves` knows this one.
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
        """A copy of this step that the trainer cannot delete, or else this one."""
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
        """A tracked average by width, a stored one by name, or the live leaves."""
        checkpoint = self.checkpoint
        leaves = None
        if isinstance(column, str):
            _, leaves = _averages.follow(self, checkpoint.leaves.values(), column)
        elif column is not None:
            checkpoint, leaves = self.tracked.averages[column]
        return checkpoint, checkpoint.leaves if leaves is None else leaves

    @once
    def identity(self) -> str:
        """Changes if the checkpoint is written again."""
        checkpoint = self.checkpoint
        files = {
            k: x.entry
            for k, x in checkpoint.files.items()
            if x.kind is not FileKind.UNRELATED
        }
        versions = [
            (k, x.version) for k, x in (files or {"": checkpoint.entry}).items()
        ]
        return repr((checkpoint.path.name, checkpoint.checksum, versions))

    @once
    def metrics(self) -> dict[str, float]:
        """The numbers among the trainer's metrics. Nested names are joined by "/"."""
        try:
            stored = self.checkpoint.metrics()
        except FileNotFoundError:  # The trainer has deleted it.
            return {}
        except Unreadable as error:
            _messages.warn(f"The metrics of step {self.step} are left out. {error}")
            return {}
        flat = _keys.walk(stored, lists=False)
        return {_keys.spell(k): x for k, x in flat if k and type(x) in (int, float)}


class TrackedPoint(Point):
    """A step with the averages of a tracker. Its step is the tracker's count."""

    def __init__(
        self, step: int, checkpoint: Checkpoint, options: Options, tracked: Tracked
    ) -> None:
        super().__init__(step, checkpoint, options)
        self.tracked = tracked


def newest_readable(points: Sequence[Point]) -> Point:
    """The last point that opens. Later ones may be half written."""
    errors = []
    for point in (x.lasting if x.is_gone else x for x in reversed(points)):
        try:
            _ = point.paths, point.specs
            return point
        except (Unreadable, FileNotFoundError) as error:
            errors.append(error)
    raise errors[0]


def index(points: Sequence[Point], step: int) -> int:
    """The position of a step. It is an error if there is no such step."""
    if step not in (steps := [point.step for point in points]):
        span = f"the {len(steps)} from {steps[0]} to {steps[-1]}"
        raise ValueError(
            f"Step {step!r} has no {points[0].noun}. Pick one of "
            f"{steps if len(steps) <= 40 else span}."
        )
    return steps.index(step)


def indices(points: Sequence[Point], steps: Iterable[int]) -> list[int]:
    """The positions of these steps, in order and each once."""
    positions = {point.step: n for n, point in enumerate(points)}
    return sorted({positions[x] if x in positions else index(points, x) for x in steps})


def metrics(points: Sequence[Point]) -> dict[int, dict[str, float]]:
    return dict(_concurrency.each(lambda x: (x.step, dict(x.metrics)), points))


def best(points: Sequence[Point], k: int, metric: str, mode: str | None) -> list[int]:
    """The steps that `Run.best` picks."""
    stored, noun = metrics(points), points[0].noun
    known = sorted({name for own in stored.values() for name in own})
    if metric not in known:
        raise ValueError(
            f"No {noun} has the metric {metric!r}. "
            + (
                f"The known ones are {', '.join(known)}."
                if known
                else "They store no metrics. Those come from Orbax's `metrics` item, "
                "or from the Trainer's trainer_state.json."
            )
        )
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
    return sorted(steps, key=lambda x: (sign * values[x], -x))[:k]
