"""The public face of a run."""

from __future__ import annotations

import contextlib
import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from optax_ema_ext._checkpoints import _opening
from optax_ema_ext._checkpoints._opening import Inputs
from optax_ema_ext._checkpoints.engine._executor import NotFinite, Progress
from optax_ema_ext._checkpoints.following import _elsewhere
from optax_ema_ext._checkpoints.history import _reading
from optax_ema_ext._checkpoints.outputs import _exporting, _report
from optax_ema_ext._checkpoints.outputs._exporting import Export
from optax_ema_ext._checkpoints.rules import _options
from optax_ema_ext._checkpoints.rules._options import Globs
from optax_ema_ext._checkpoints.runs import _fitting, _mixing, _points
from optax_ema_ext._checkpoints.runs._points import Point
from optax_ema_ext._checkpoints.runs._solver import Fit
from optax_ema_ext._checkpoints.search import _running, _strategies
from optax_ema_ext._checkpoints.search._trials import Search, Trials
from optax_ema_ext._checkpoints.storage import _storage, _team
from optax_ema_ext._checkpoints.storage._storage import Location
from optax_ema_ext._util._keys import Tree

if TYPE_CHECKING:  # These import JAX, which an export does not need.
    import optax
    from jax.typing import ArrayLike, DTypeLike

    from optax_ema_ext._checkpoints.outputs._rebuilding import Builder
    from optax_ema_ext._tree._matching import Rename


Strategy = Literal["window", "soup", "interpolate"]
_T = TypeVar("_T")
_MEAN = "the plain mean"


class Sweep(NamedTuple):
    """What `Run.sweep` returns.

    Attributes:
      sigma_rels: The widths that were tried.
      scores: The score of each.
      best: The width with the best score.

    Examples:
      >>> run = oe.posthoc.load("ckpts")
      >>> run.sweep(lambda params: abs(params["w"][0] - 340), [0.05, 0.1, 0.2]).best
      0.1
    """

    sigma_rels: list[float]
    scores: list[float]
    best: float


def load(
    directory: Inputs,
    *,
    root: str | None = None,
    include: Globs = None,
    exclude: Globs = None,
    strict: bool = True,
    memory: int | None = None,
    history: Location | None = None,
) -> Run:
    """Opens a series of checkpoints or snapshots. It reads no weights.

    Args:
      directory: A folder of checkpoints with steps in their names; a list of
        checkpoints, whose steps are then 1, 2, ...; or a dict from step to checkpoint.
        Or the folder of a `SnapshotWriter`, or one snapshot in it for the run that
        ends there. Each may be local, `gs://` or `s3://`, and a checkpoint may also be
        `hf://ORG/NAME[@REVISION]`.
      root: The subtree to read, such as "state/params". By default it is everything
        but the optimizer's state.
      include: A glob or several, on the paths that `Run.describe` shows. These leaves
        are averaged whatever their role. A glob that matches no leaf names files that
        an output copies.
      exclude: Likewise, the leaves to copy from the last input, or the files to leave
        out. It wins over `include`.
      strict: Whether to refuse inputs whose mean would be wrong, as when their LoRA
        scales differ. If not, what differs comes from the last, with a warning.
      memory: The budget for data in flight, in bytes. By default it is 256 MiB, or
        1 GiB for a run in a bucket and for a pass that builds several averages.
      history: The run's history; see `update_history`. Then `steps` has every step that
        entered it, and `last` can reach back to checkpoints that have been deleted.
        No average crosses one of its breaks, unless `strict` is false.

    Returns:
      A `Run`. If the checkpoints hold the state of `track`, it uses those averages
      too, and counts steps as the tracker does.

    Examples:
      >>> run = oe.posthoc.load("ckpts")
      >>> run.steps
      [100, 200, 300, 400]
      >>> run.reconstruct(last=2)
      {'w': array([350.], dtype=float32)}
    """
    return Run(
        directory,
        root=root,
        include=include,
        exclude=exclude,
        strict=strict,
        memory=memory,
        history=history,
    )


class Run:
    """The checkpoints or snapshots of one training run; see `load`.

    Attributes:
      steps: The step of each checkpoint or snapshot, in order.
      sigma_rels: The tracked widths; empty if there is no tracker.
      every: The tracker's sampling interval.

    Examples:
      >>> run = oe.posthoc.load("ckpts").select([100, 400])
      >>> run.export(run.fit(), "soup").averaged
      ['w']
    """

    def __init__(
        self,
        directory: Inputs,
        *,
        root: str | None = None,
        include: Globs = None,
        exclude: Globs = None,
        strict: bool = True,
        memory: int | None = None,
        history: Location | None = None,
    ) -> None:
        options = _options.checked(root, include, exclude, strict, memory)
        self._history: _reading.Reader | None = None
        if history is None:
            self._points, self._paths = _opening.open_points(directory, options)
        elif isinstance(directory, str | os.PathLike):
            self._paths = [_storage.locate(directory)]
            folder = _storage.locate(history)
            self._history = _reading.Reader(self._paths[0], folder, options)
            self._points = self._history.points
        else:
            raise ValueError(
                "A history goes with a run's folder, and not with a list. Pass the "
                "folder."
            )
        # What the plain mean is called, once the user has picked the checkpoints.
        self._picked = None if isinstance(directory, str | os.PathLike) else _MEAN
        self.steps: list[int] = [point.step for point in self._points]
        self.sigma_rels: list[float] = list(self._points[-1].tracked.averages)
        self.every: int = self._points[-1].tracked.every

    @property
    def metrics(self) -> dict[int, dict[str, float]]:
        """What the trainer stored for each step, as `{step: {name: number}}`.

        They come from Orbax's metrics, or from the log in `trainer_state.json`.
        """
        return _points.metrics(self._points)

    @property
    def provenance(self) -> dict[str, Any] | None:
        """What made the newest checkpoint, if it is an output of this library."""
        return _points.newest_readable(self._points).checkpoint.provenance()

    def describe(self, step: int | None = None) -> str:
        """Returns the text of `optax-ema info`: the steps, and what would be averaged.

        Args:
          step: With a tracker, the step for which errors are estimated.
        """

        def describe() -> str:
            notes = self._history.describe(self._points) if self._history else ()
            is_whole_run = not self._picked
            return _report.describe(self._points, step, is_whole_run, notes)

        return self._retrying(describe)

    @contextlib.contextmanager
    def _pinned(self) -> Iterator[None]:
        """Keeps a history's follower from deleting what the points are read from."""
        if self._history is None:
            yield
            return
        with self._history.pinned(self._points) as points:
            self._points = points
            yield

    def _retrying(self, read: Callable[[], _T]) -> _T:
        """Calls `read`, and again if a follower or its trainer deleted an input."""
        if self._history is None:
            return read()

        def read_from(points: list[Point]) -> _T:
            self._points = points
            return read()

        return self._history.retrying(self._points, read_from)

    def select(self, steps: Iterable[int]) -> Run:
        """Returns a run of these checkpoints alone, with their real steps.

        Args:
          steps: Some of this run's `steps`.
        """
        chosen = _points.indices(self._points, steps)
        if not chosen:
            raise ValueError(
                f"The selection matches no {self._points[0].noun}. The steps here run "
                f"from {self.steps[0]} to {self.steps[-1]}."
            )
        run = copy.copy(self)
        run._points = [self._points[index] for index in chosen]
        run._picked = _MEAN
        run.steps = [point.step for point in run._points]
        return run

    def best(
        self, k: int, metric: str, *, mode: Literal["min", "max"] | None = None
    ) -> Run:
        """Returns a run of the k checkpoints with the best stored metric.

        It skips checkpoints that lack the metric or have NaN for it. Of two equal
        ones, it prefers the later.

        Args:
          k: How many to pick. It is an error if there are fewer.
          metric: A name in `metrics`.
          mode: Whether the best is the lowest or the highest. It may be left out if the
            name has "loss" in it.
        """
        run = self.select(_points.best(self._points, k, metric, mode))
        run._picked = f"the mean of the best {k} by {metric}"
        return run

    def fit(
        self,
        sigma_rel: float | None = None,
        *,
        decay: optax.ScalarOrSchedule | None = None,
        weights: ArrayLike | Sequence[float] | None = None,
        last: int | None = None,
        anneal: optax.Schedule | None = None,
        ema: str | None = None,
        step: int | None = None,
    ) -> Fit:
        """Plans an average and estimates its error. It reads no weights.

        Give one of the first six arguments. With none, a selection, a list or a dict
        gives its plain mean. Without a tracker, it warns if much of the window lies
        before the first checkpoint.

        Args:
          sigma_rel: Aim at `power_ema(sigma_rel)`, with the tracker's `every`.
          decay: Aim at `ema_params(decay)`, likewise. A number or a schedule.
          weights: Aim at the mean with these weights: one for each checkpoint, or one
            for each update.
          last: Aim at the plain mean of the last so many checkpoints.
          anneal: Aim at the weights had update n been multiplied by `anneal(n - 1)`,
            in [0, 1]: a learning-rate decay after the fact.
          ema: Take the average of this name that the optimizer kept, such as "ema".
            Weights that it leaves out keep their live values.
          step: Where the average ends: one of `steps`, by default the last.

        Returns:
          A `Fit`.
        """
        given = {
            "sigma_rel": sigma_rel,
            "decay": decay,
            "weights": weights,
            "last": last,
            "anneal": anneal,
            "ema": ema,
        }
        given = {name: value for name, value in given.items() if value is not None}
        if len(given) > 1 or not (given or self._picked):
            raise ValueError(
                "Give exactly one of sigma_rel, decay, weights, last, anneal and ema; "
                f"got {list(given)}. Only a selection, a list or a dict needs none."
            )
        points = self._up_to(step)
        if given:
            fit = _fitting.fit(points, *given.popitem())
        else:
            fit = _fitting.mean(points, self._picked or _MEAN)
        if self._history:
            _mixing.resolve(points, fit)  # This raises if the history cannot give it.
        return fit

    def _up_to(self, step: int | None) -> Sequence[Point]:
        """The points up to and including `step`, or all of them."""
        if step is None and self._history and not self._picked:
            self._history.require_clear_end()
        end = None if step is None else _points.index(self._points, step) + 1
        return self._points[:end]

    def reconstruct(
        self,
        sigma_rel: float | None = None,
        *,
        decay: optax.ScalarOrSchedule | None = None,
        weights: ArrayLike | Sequence[float] | None = None,
        last: int | None = None,
        anneal: optax.Schedule | None = None,
        ema: str | None = None,
        step: int | None = None,
        like: Tree = None,
        rename: Rename = None,
    ) -> Tree:
        """Builds an average, and holds little more than that in memory.

        With a tracker, it warns if the estimated error is above 0.1. The other
        arguments are those of `fit`.

        Args:
          like: A pytree or an NNX Module, real or abstract. As in `get_ema`, it gives
            the result its structure, dtypes and sharding, and every leaf that was not
            stored. If it spans several processes, all must call, and each reads only
            its own shards.
          rename: Maps stored paths to those of `like`, as in `set_ema`.

        Returns:
          A copy of `like`; without it, nested dicts of NumPy arrays.

        Warns:
          UnfilledWarning: If a weight of `like` gets no stored value.
        """
        fit = self.fit(
            sigma_rel,
            decay=decay,
            weights=weights,
            last=last,
            anneal=anneal,
            ema=ema,
            step=step,
        )

        def build() -> Tree:
            averages = self.reconstruct_all([fit], like=like, rename=rename, at_once=1)
            return next(averages)

        return self._retrying(build)

    def reconstruct_all(
        self,
        fits: Iterable[Fit],
        *,
        like: Tree = None,
        rename: Rename = None,
        at_once: int | None = None,
    ) -> Iterator[Tree]:
        """Builds averages in groups, and reads each stored array once for each group.

        Args:
          fits: Results of `fit`.
          like: As in `reconstruct`.
          rename: As in `reconstruct`.
          at_once: How many averages are in a group. By default, as many as fit in half
            of the host's free memory.

        Returns:
          An iterator over the averages, in the order of `fits`.
        """
        if isinstance(fits, Fit):
            raise TypeError(
                "`fits` must be a list of Fit objects; got one. Write [fit]."
            )
        recipes = [_mixing.resolve(self._points, fit) for fit in fits]
        if not recipes:
            return iter(())
        ends = [recipe.last for recipe in recipes]
        model = max(ends, key=lambda point: (point.named_step, point.step))
        results = _builder(model, like, rename, at_once).build(recipes)
        for recipe in recipes:
            _mixing.warn_if_rough(recipe)
        return map(_finite, results)

    def export(
        self,
        fit: Fit,
        output: Location,
        *,
        dtype: DTypeLike | None = None,
        overwrite: bool = False,
        drop_in: bool = False,
        optimizer: bool = True,
        progress: Progress | None = None,
        distributed: bool = False,
    ) -> Export:
        """Writes an average, whole or not at all, under the run's budget of memory.

        Args:
          fit: A result of `fit`.
          output: A local path or a bucket's URL. If it ends in ".safetensors", ".npz"
            or ".msgpack", it is that one file. Otherwise it is a folder in the inputs'
            own format.
          dtype: The dtype of the weights. By default it is the last input's, or float32
            from snapshots.
          overwrite: Whether to replace an earlier output at a local path. The old one
            stays until the new one is complete.
          drop_in: Whether to write a run that the trainer can open and resume. It holds
            one checkpoint: a copy of the last input in which only the weights differ.
            Otherwise the output is the averaged subtree alone.
          optimizer: If false, the output never has the optimizer's state.
          progress: Called now and then, with the bytes that this process has read,
            and those that it is to read.
          distributed: Whether the processes of a `jax.distributed` job share the work.
            Then all must make the same call, and all raise if one fails.

        Returns:
          An `Export`, which names what was averaged, copied and left out.
        """
        form = _exporting.Form(dtype, drop_in, optimizer)
        request = _exporting.Request(_opening.locate_output(output), form, overwrite)
        return self._write(fit, request, progress, distributed)

    def extract(
        self,
        output: Location,
        *,
        name: str | None = None,
        step: int | None = None,
        dtype: DTypeLike | None = None,
        overwrite: bool = False,
        drop_in: bool = False,
        progress: Progress | None = None,
    ) -> Export:
        """Writes the average that the optimizer kept during training.

        The other arguments are those of `export`.

        Args:
          output: As in `export`. It holds the whole model, with the live value of
            each leaf that has no average. The run's `exclude` leaves parts out.
          name: The average to write; see `get_ema`.
          step: The checkpoint to take it from. By default it is the last.
          drop_in: Whether to write a copy of that checkpoint instead, in which the
            average takes the place of the weights.

        Returns:
          An `Export`.
        """
        # These import JAX.
        from optax_ema_ext._checkpoints.outputs import _extracting
        from optax_ema_ext._checkpoints.runs import _embedded

        points = self._up_to(step)[-1:]
        points[0].check_stored_averages()
        name, tree = _embedded.stored_average(points[0].checkpoint, name)
        fit = _fitting.fit(points, "ema", name)
        request = _exporting.Request(
            _opening.locate_output(output),
            _exporting.Form(dtype, drop_in),
            overwrite,
            model=None if drop_in else _extracting.whole_model(points[0], name, tree),
        )
        return self._write(fit, request, progress)

    def _write(
        self,
        fit: Fit,
        request: _exporting.Request,
        progress: Progress | None,
        distributed: bool = False,
    ) -> Export:
        """Writes an average, alone or together with the job's other processes."""

        def plan() -> _exporting.Job:
            recipe = _mixing.resolve(self._points, fit)
            return _exporting.job(self._points, self._paths, recipe, request)

        if distributed and not _team.is_joined():
            raise ValueError(
                "With distributed=True, first call jax.distributed.initialize() in "
                "every process."
            )
        team = _team.Team(is_shared=distributed)
        if distributed:  # One process cannot start again without the others.
            with contextlib.ExitStack() as pin:
                team.everywhere(lambda: pin.enter_context(self._pinned()))
                return team.everywhere(plan).write(progress, team)
        return self._retrying(lambda: plan().write(progress, team))

    def search(
        self,
        evaluate: Callable[[Tree], Any],
        *,
        like: Tree = None,
        rename: Rename = None,
        mode: Literal["min", "max"] = "min",
        fits: Mapping[str, Fit] | None = None,
        budget: int | None = None,
        at_once: int | None = None,
        score: str | None = None,
        record: Location | None = None,
        strategy: Strategy = "window",
        plot: Location | None = None,
    ) -> Search:
        """Finds the average with the best score, and builds each one in memory.

        The result never scores worse than the last checkpoint alone. An average that
        holds NaN, or whose input has been deleted, is skipped with a warning.

        Args:
          evaluate: Takes what `reconstruct` returns, and gives a number or a dict of
            them. If `like` spans several processes, the score of process 0 counts.
          like: As in `reconstruct`.
          rename: As in `reconstruct`.
          mode: Whether the best score is the lowest or the highest. NaN never wins.
          fits: Your own candidates by name, to try after the last checkpoint.
          budget: The most evaluations, with those that are in the record. By default it
            is 12, or all that a soup needs.
          at_once: As in `reconstruct_all`, for `fits` and a soup's single inputs.
          score: The name of the score, if `evaluate` gives a dict.
          record: A JSON Lines file that gets each score. No evaluation that is in it is
            made again, so name a new file if `evaluate` has changed.
          strategy: "window" tries means of the last k checkpoints, a tracker's widths,
            and any average that the optimizer kept. "soup" adds the inputs from best to
            worst, and keeps each that helps. "interpolate" mixes two inputs.
          plot: A .png or .svg file to draw the scores in.

        Returns:
          A `Search`.
        """
        propose, default_budget = _strategies.choose(strategy, fits, self._points)
        budget = default_budget if budget is None else budget
        request = _running.Request(
            propose, mode, budget, score, record, plot, self._afterwards
        )
        with self._pinned():
            points = self._up_to(None)
            builder = _builder(points[-1].lasting, like, rename, at_once)
            return _running.in_memory(points, self._paths, builder, evaluate, request)

    def search_files(
        self,
        evaluate: str | Callable[[str], Any],
        output: Location | None = None,
        *,
        mode: Literal["min", "max"] = "min",
        budget: int | None = None,
        score: str | None = None,
        score_pattern: str | None = None,
        record: Location | None = None,
        strategy: Strategy = "window",
        plot: Location | None = None,
        jobs: int = 1,
        dtype: DTypeLike | None = None,
        overwrite: bool = False,
        drop_in: bool = False,
        optimizer: bool = True,
        progress: Progress | None = None,
        report: Callable[[str, float], object] | None = None,
    ) -> Search:
        """Like `search`, but writes each average for another program to score.

        The other arguments are those of `search` and `export`.

        Args:
          evaluate: A command, as for `optax-ema search --evaluate`. Or a function of a
            written average's path, which is called in another thread.
          output: Where to put the best. Candidates are written beside it, or else in
            the temporary folder.
          score_pattern: A regular expression with one group, which reads the score from
            what the command prints. `score` is then only its name.
          jobs: How many evaluations run at once.
          report: Called with each candidate's name and score as it arrives.

        Returns:
          A `Search`.
        """
        propose, default_budget = _strategies.choose(strategy, None, self._points)
        budget = default_budget if budget is None else budget
        request = _running.Request(
            propose, mode, budget, score, record, plot, self._afterwards
        )
        path = None if output is None else _opening.locate_output(output)
        with self._pinned():
            search = _running.OverFiles(
                self._up_to(None),
                self._paths,
                _running.Evaluation(evaluate, score, score_pattern, jobs),
                request,
                _exporting.Form(dtype, drop_in, optimizer),
                progress,
                beside=path,
            )
            search.trials.report = report
            return search.run(is_published=path is not None, overwrite=overwrite)

    def _afterwards(self, trials: Trials, result: Search) -> None:
        """Warns if the search's record has a better score at another step."""
        history = self._history.folder if self._history else None
        _elsewhere.warn_of_a_better_step(history, trials, result)

    def sweep(
        self,
        evaluate: Callable[[Tree], Any],
        sigma_rels: Iterable[float],
        *,
        like: Tree = None,
        mode: Literal["min", "max"] = "min",
        step: int | None = None,
        at_once: int | None = None,
    ) -> Sweep:
        """Scores the power average of each width.

        Args:
          evaluate: Takes what `reconstruct` returns, and gives one number.
          sigma_rels: The widths to try.
          like: As in `reconstruct`.
          mode: Whether the best score is the lowest or the highest. NaN never wins.
          step: As in `fit`.
          at_once: As in `reconstruct_all`.

        Returns:
          A `Sweep`.
        """
        widths = list(map(float, sigma_rels))
        if not widths:
            raise ValueError("`sigma_rels` is empty. Pass widths such as [0.05, 0.15].")
        points = self._up_to(step)
        fits = [self.fit(width, step=step) for width in widths]
        for fit in fits:
            _mixing.warn_if_rough(_mixing.resolve(points, fit))
        named = {fit.name: fit for fit in fits}
        request = _running.Request(lambda trials: trials.run(named), mode, len(fits))
        builder = _builder(points[-1], like, None, at_once)
        result = _running.in_memory(points, self._paths, builder, evaluate, request)
        scores = [result.scores.get(fit.name, math.nan) for fit in fits]
        best = widths[scores.index(result.score)]
        return Sweep(widths, scores, best)


def _builder(model: Point, like: Tree, rename: Rename, at_once: int | None) -> Builder:
    """Makes a `Builder`. Its module imports JAX, so it is imported only now."""
    from optax_ema_ext._checkpoints.outputs import _rebuilding

    return _rebuilding.Builder(model, like, rename, at_once)


def _finite(result: Tree) -> Tree:
    """A builder's result. If that is the error of an average with NaN, it is raised."""
    if isinstance(result, NotFinite):
        raise result
    return result
