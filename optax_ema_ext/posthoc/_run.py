"""The public face of a run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ema_ext._io._locations import Location
from optax_ema_ext._tree._paths import Tree
from optax_ema_ext.posthoc import _exporting, _fitting, _opening, _rebuilding
from optax_ema_ext.posthoc._opening import Inputs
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


def load(directory: Inputs, *, root: str | None = None) -> "Run":
    """Opens a series of checkpoints or snapshots. It reads no weights.

    Args:
      directory: A folder of Orbax checkpoints, safetensors files or Hugging Face
        folders, with step numbers in their names; a list of such checkpoints, whose
        steps are then 1, 2, ...; or a dict from step to checkpoint. Or the folder of
        a `SnapshotWriter`, or one snapshot in it for the run that ends there.
      root: The subtree to average, such as "state/params". By default it is
        everything but subtrees named "opt_state" or "optimizer".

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
    return Run(directory, root=root)


class Run:
    """The checkpoints or snapshots of one training run; see `load`.

    Attributes:
      steps: The updates at which there is one, in order.
      sigma_rels: The tracked widths; empty if there is no tracker.
      every: The tracker's sampling interval.

    Examples:
      >>> oe.posthoc.Run("no/such/folder")  # doctest: +ELLIPSIS
      Traceback (most recent call last):
      FileNotFoundError: There is no folder ...
    """

    def __init__(self, directory: Inputs, *, root: str | None = None) -> None:
        self._series = _opening.open_series(directory, root)
        self.steps: list[int] = self._series.steps
        self.sigma_rels: list[float] = list(self._series.sigma_rels)
        self.every: int = self._series.every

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
        """Works out how to build an average, and how well. It reads no weights.

        Give exactly one of the first five arguments. Without a tracker, it warns if
        much of the window lies before the first checkpoint.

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
    ) -> Tree:
        """Builds an average, and holds little more than that in memory.

        With a tracker, it warns if the estimated error is above 0.1. The other
        arguments are those of `fit`.

        Args:
          like: A pytree or an NNX Module, real or abstract. As in `get_ema`, it gives
            the result its structure, dtypes and sharding, and every leaf that was not
            stored. If it spans several processes, all must call, and each reads only
            its own shards.

        Returns:
          A copy of `like`; without it, nested dicts of NumPy arrays.
        """
        fit = self.fit(
            sigma_rel, decay=decay, weights=weights, last=last, anneal=anneal, step=step
        )
        return next(self.reconstruct_all([fit], like=like, at_once=1))

    def reconstruct_all(
        self, fits: Iterable[Fit], *, like: Tree = None, at_once: int | None = None
    ) -> Iterator[Tree]:
        """Builds several averages, and reads each stored array once for `at_once`.

        Args:
          fits: Results of `fit`.
          like: As in `reconstruct`.
          at_once: How many results to hold in host memory. By default, as many as fit
            in half of what is free.

        Returns:
          An iterator over the averages, in the order of `fits`.
        """
        return _rebuilding.rebuild_all(self._series, fits, like, at_once)

    def export(
        self,
        fit: Fit,
        output: Location,
        *,
        dtype: DTypeLike | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes an average to disk, a few arrays at a time, whole or not at all.

        Args:
          fit: A result of `fit`.
          output: If it ends in ".safetensors", that one file. Or else a folder in the
            inputs' own format, which their loader opens.
          dtype: The dtype of the floating-point leaves. By default the last input's;
            from snapshots, float32.
          overwrite: Whether to replace a checkpoint at `output`. The old one stays
            until the new one is complete.
        """
        _exporting.export(self._series, fit, output, dtype=dtype, overwrite=overwrite)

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
        if mode not in ("min", "max"):
            raise ValueError(f"`mode` must be 'min' or 'max'; got {mode!r}.")
        widths = list(map(float, sigma_rels))
        if not widths:
            raise ValueError("`sigma_rels` is empty. Pass widths such as [0.05, 0.15].")
        fits = [self.fit(width, step=step) for width in widths]
        averages = self.reconstruct_all(fits, like=like, at_once=at_once)
        scores = list(map(float, map(evaluate, averages)))
        if np.isnan(scores).all():
            raise ValueError("`evaluate` returned NaN for every width.")
        best = np.nanargmin(scores) if mode == "min" else np.nanargmax(scores)
        return Sweep(widths, scores, widths[best])
