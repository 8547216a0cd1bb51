"""The public face of a run."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ema_ext._io import _hosts
from optax_ema_ext._io._storage import Location
from optax_ema_ext._io.engine._executor import NotFinite, Progress
from optax_ema_ext._tree._keys import Tree
from optax_ema_ext._tree._matching import Rename
from optax_ema_ext.posthoc import (
    _exporting,
    _file_search,
    _fitting,
    _mixing,
    _rebuilding,
    _report,
    _search,
)
from optax_ema_ext.posthoc._exporting import Form
from optax_ema_ext.posthoc._search import Search
from optax_ema_ext.posthoc._series import _opening
from optax_ema_ext.posthoc._series._opening import Inputs
from optax_ema_ext.posthoc._series._types import Series
from optax_ema_ext.posthoc._solver import Fit


class Sweep(NamedTuple):
    """What `Run.sweep` returns.

    Attributes:
      sigma_rels: The widths that were tried.
      scores: The score of each.
      best: The width with the best score.

    Examples:
      >>> oe.posthoc.Sweep._fields
      ('sigma_rels', 'scores', 'best')
    """

    sigma_rels: list[float]
    scores: list[float]
    best: float


def load(
    directory: Inputs,
    *,
    root: str | None = None,
    strict: bool = True,
    memory: int | None = None,
) -> "Run":
    """Opens a series of checkpoints or snapshots. It reads no weights.

    Args:
      directory: A folder of checkpoints with steps in their names; a list of
        checkpoints, whose steps are then 1, 2, ...; or a dict from step to checkpoint.
        Or the folder of a `SnapshotWriter`, or one snapshot in it for the run that
        ends there. Each may be local or `gs://`, and a checkpoint may also be
        `hf://ORG/NAME[@REVISION]`.
      root: The subtree to average, such as "state/params". By default it is
        everything but subtrees with a name like "opt_state" or "optimizer".
      strict: Whether all checkpoints must have the same leaves and LoRA scales. If
        not, a leaf that one of them lacks comes from the last, with a warning.
      memory: The budget for data in flight, in bytes. By default it is 256 MiB, or
        1 GiB for a run in a bucket and for a pass that builds several averages.

    Returns:
      A `Run`. If the checkpoints hold the state of `track`, it uses those averages
      too, and counts steps as the tracker does.

    Examples:
      >>> import tempfile
      >>> folder = tempfile.TemporaryDirectory()
      >>> tx, params = oe.posthoc.track(), {"w": jnp.zeros(())}
      >>> state = tx.init(params)
      >>> with oe.posthoc.SnapshotWriter(folder.name) as writer:
      ...     for n in range(1, 9):
      ...         params = {"w": jnp.float32(n)}
      ...         _, state = tx.update(None, state, params)
      ...         if n % 2 == 0:
      ...             writer.save(state, params)
      >>> run = oe.posthoc.load(folder.name)
      >>> run.steps
      [2, 4, 6, 8]
      >>> print(f"{run.reconstruct(weights=[1] * 8)['w']:.2f}")  # The mean of 1 to 8.
      4.50
      >>> folder.cleanup()
    """
    return Run(directory, root=root, strict=strict, memory=memory)


class Run:
    """The checkpoints or snapshots of one training run; see `load`.

    Attributes:
      steps: The step of each checkpoint or snapshot, in order.
      sigma_rels: The tracked widths; empty if there is no tracker.
      every: The tracker's sampling interval.

    Examples:
      >>> oe.posthoc.Run("no/such/folder")  # doctest: +ELLIPSIS
      Traceback (most recent call last):
      FileNotFoundError: There is no folder ...
    """

    def __init__(
        self,
        directory: Inputs,
        *,
        root: str | None = None,
        strict: bool = True,
        memory: int | None = None,
    ) -> None:
        self._series = _opening.open_series(directory, root, strict, memory)
        self.steps: list[int] = self._series.steps
        self.sigma_rels: list[float] = list(self._series.sigma_rels)
        self.every: int = self._series.every

    @property
    def metrics(self) -> dict[int, dict[str, float]]:
        """What the trainer stored for each step, as `{step: {name: number}}`.

        They come from Orbax's metrics, or from the log in `trainer_state.json`.
        """
        return copy.deepcopy(self._series.metrics)

    def select(self, steps: Iterable[int]) -> "Run":
        """Returns a run of these checkpoints alone, with their real steps.

        Args:
          steps: Some of this run's `steps`.
        """
        return self._with(self._series.select(steps))

    def best(
        self, k: int, metric: str, *, mode: Literal["min", "max"] | None = None
    ) -> "Run":
        """Returns a run of the k checkpoints with the best stored metric.

        It skips checkpoints that lack the metric or have NaN for it. Of two equal
        ones, it prefers the later.

        Args:
          k: How many to pick. It is an error if there are fewer.
          metric: A name in `metrics`.
          mode: Whether the best is the lowest or the highest. It may be left out if the
            name has "loss" in it.
        """
        return self._with(self._series.best(k, metric, mode))

    def _with(self, series: Series) -> "Run":
        run = copy.copy(self)
        run._series, run.steps = series, series.steps
        return run

    def fit(
        self,
        sigma_rel: float | None = None,
        *,
        decay: optax.ScalarOrSchedule | None = None,
        weights: ArrayLike | Sequence[float] | None = None,
        last: int | None = None,
        anneal: optax.Schedule | None = None,
        step: int | None = None,
    ) -> Fit:
        """Plans an average and estimates its error. It reads no weights.

        Give one of the first five arguments. With none, a selection, a list or a dict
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
          step: Where the average ends: one of `steps`, by default the last.

        Returns:
          A `Fit`.
        """
        return _fitting.fit(
            self._series,
            sigma_rel,
            decay=decay,
            weights=weights,
            last=last,
            anneal=anneal,
            step=step,
        )

    def reconstruct(
        self,
        sigma_rel: float | None = None,
        *,
        decay: optax.ScalarOrSchedule | None = None,
        weights: ArrayLike | Sequence[float] | None = None,
        last: int | None = None,
        anneal: optax.Schedule | None = None,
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
            sigma_rel, decay=decay, weights=weights, last=last, anneal=anneal, step=step
        )
        return next(self.reconstruct_all([fit], like=like, rename=rename, at_once=1))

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
        return _rebuilding.rebuild_all(self._series, fits, like, rename, at_once)

    def export(
        self,
        fit: Fit,
        output: Location,
        *,
        dtype: DTypeLike | None = None,
        overwrite: bool = False,
        drop_in: bool = False,
        optimizer: bool = True,
    ) -> None:
        """Writes an average, whole or not at all, under the run's budget of memory.

        Args:
          fit: A result of `fit`.
          output: A local or `gs://` path. If it ends in ".safetensors", ".npz" or
            ".msgpack", it is that one file. Otherwise it is a folder in the inputs' own
            format.
          dtype: The dtype of the weights. By default it is the last input's, or float32
            from snapshots.
          overwrite: Whether to replace a checkpoint at a local `output`. The old one
            stays until the new one is complete.
          drop_in: Whether to write a run that the trainer can open and resume. It holds
            one checkpoint: a copy of the last input in which only the weights differ.
            Otherwise the output is the averaged subtree alone.
          optimizer: If false, the output never has the optimizer's state.
        """
        self._export(fit, output, Form(dtype, overwrite, drop_in, optimizer))

    def search(
        self,
        evaluate: Callable[[Tree], Any],
        *,
        like: Tree = None,
        rename: Rename = None,
        mode: Literal["min", "max"] = "min",
        fits: Mapping[str, Fit] | None = None,
        budget: int = 12,
        at_once: int | None = None,
    ) -> Search:
        """Finds the average with the best score.

        It tries the last checkpoint first, so the result never scores worse than that,
        which also wins a tie. Then it tries means of the last k checkpoints from short
        to long, until they get worse, and a few more around the best. With a tracker,
        it tries widths in the same way. It skips averages that hold NaN, and warns.

        Args:
          evaluate: Takes what `reconstruct` returns, and gives one number. If `like`
            spans several processes, the score of process 0 counts.
          like: As in `reconstruct`.
          rename: As in `reconstruct`.
          mode: Whether the best score is the lowest or the highest. NaN never wins.
          fits: Your own candidates by name, to try after the last checkpoint.
          budget: The most calls of `evaluate`.
          at_once: As in `reconstruct_all`.

        Returns:
          A `Search`.
        """
        series = dataclasses.replace(self._series, is_searched=True)
        end = len(self.steps) - 1
        builder = _rebuilding.Builder(series, end, like, rename, at_once)

        def score(average: Tree) -> float | NotFinite:
            if isinstance(average, NotFinite):
                return average
            found = _search.score(evaluate, average)
            # All processes must take the same turns, even if their scores differ.
            return _hosts.from_first(found) if builder.is_shared else found

        def scorer(fits: Sequence[Fit]) -> Iterator[float | NotFinite]:
            return map(score, builder.build(fits))

        return _search.search(self._series, scorer, mode=mode, fits=fits, budget=budget)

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
        _search.check_mode(mode)
        widths = list(map(float, sigma_rels))
        if not widths:
            raise ValueError("`sigma_rels` is empty. Pass widths such as [0.05, 0.15].")
        fits = [self.fit(width, step=step) for width in widths]
        averages = self.reconstruct_all(fits, like=like, at_once=at_once)
        scores = list(map(functools.partial(_search.score, evaluate), averages))
        if (best := _search.best_of(scores, mode)) is None:
            raise ValueError("`evaluate` returned NaN for every width.")
        return Sweep(widths, scores, widths[best])

    # The command needs more than the public methods give: progress, and reports.

    def _describe(self, step: int | None) -> str:
        return _report.describe(self._series, step)

    def _describe_inputs(self, fit: Fit) -> str:
        return _report.inputs(self._series, fit)

    def _export(
        self, fit: Fit, output: Location, form: Form, progress: Progress | None = None
    ) -> tuple[Location, list[str]]:
        """Exports, and returns the full path and the names of what was left out."""
        path = _exporting.locate(output)
        try:
            return path, _exporting.export(self._series, fit, path, form, progress)
        except NotFinite as error:
            raise _mixing.with_advice(self._series, error) from None

    def _search_files(
        self,
        evaluate: Callable[[str, Location], float],
        output: Location | None,
        form: Form,
        *,
        mode: str,
        budget: int,
        progress: Progress | None = None,
    ) -> Search:
        return _file_search.search(
            self._series,
            evaluate,
            output,
            form,
            mode=mode,
            budget=budget,
            progress=progress,
        )
