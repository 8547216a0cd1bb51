"""Rebuilds averages from a folder of snapshots."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_ema_ext._tree import _messages, _overlay, _paths
from optax_ema_ext._tree._paths import Tree
from optax_ema_ext.posthoc import _folder, _solver, _targets
from optax_ema_ext.posthoc._solver import Fit

_ROUGH = 0.1  # The estimated error above which `reconstruct` warns.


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


def load(directory: str | os.PathLike[str]) -> "Run":
    """Opens the folder that a `SnapshotWriter` wrote. It reads no weights.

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
    return Run(directory)


class Run:
    """The snapshots of one training run; see `load`.

    Attributes:
      steps: The updates at which there is a snapshot, in order.
      sigma_rels: The tracked widths.
      every: The tracker's sampling interval.

    Examples:
      >>> oe.posthoc.Run("no/such/folder")  # doctest: +ELLIPSIS
      Traceback (most recent call last):
      FileNotFoundError: There is no folder ...
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._folder = folder = _folder.locate(directory)
        if not folder.is_dir():
            raise FileNotFoundError(
                f"There is no folder {folder}. Pass the one given to SnapshotWriter."
            )
        self._records = _folder.current(_folder.scan(folder))
        if not self._records:
            fix = "Save one with SnapshotWriter, and close the writer."
            if _folder.is_snapshot(folder):
                fix = "It is a snapshot itself: pass the folder above it."
            raise ValueError(f"{folder} holds no finished snapshot. {fix}")
        self.steps = [record.step for record in self._records]
        self.sigma_rels = self._records[0].sigma_rels
        self.every = self._records[0].every

    def fit(
        self,
        sigma_rel: float | None = None,
        *,
        decay: optax.ScalarOrSchedule | None = None,
        weights: ArrayLike | Sequence[float] | None = None,
        step: int | None = None,
    ) -> Fit:
        """Works out how to rebuild an average, and how well. It reads no weights.

        Give exactly one of `sigma_rel`, `decay` and `weights`.

        Args:
          sigma_rel: Aim at `power_ema(sigma_rel)`, with the tracker's `every`.
          decay: Aim at `ema_params(decay)`, likewise. A number or a schedule.
          weights: Aim at the mean with these weights, one for each update.
          step: Where the average ends: one of `steps`, by default the last.

        Returns:
          A `Fit`.
        """
        given = {"sigma_rel": sigma_rel, "decay": decay, "weights": weights}
        names = [name for name, value in given.items() if value is not None]
        if len(names) != 1:
            raise ValueError(f"Give exactly one of {list(given)}; got {names}.")
        step = self.steps[-1] if step is None else step
        if step not in self.steps:
            raise ValueError(
                f"Step {step!r} has no snapshot. Pick one of {self.steps}."
            )
        records = self._records[: self.steps.index(step) + 1]
        step = records[-1].step
        if sigma_rel is not None:
            target = _targets.power(sigma_rel, step, self.every)
        elif decay is not None:
            target = _targets.debiased(decay, step, self.every)
        else:
            target = _targets.explicit(weights, step)
        return _solver.solve(records, target)

    def reconstruct(
        self,
        sigma_rel: float | None = None,
        *,
        decay: optax.ScalarOrSchedule | None = None,
        weights: ArrayLike | Sequence[float] | None = None,
        step: int | None = None,
        like: Tree = None,
    ) -> Tree:
        """Rebuilds an average, reading one copy of the weights at a time.

        It warns if the estimated error is above 0.1. The other arguments are those
        of `fit`.

        Args:
          like: A pytree or an NNX Module. As in `get_ema`, it gives the result its
            structure, dtypes and sharding, and every leaf that was not tracked.

        Returns:
          A copy of `like`; without it, nested dicts of NumPy arrays.
        """
        fit = self.fit(sigma_rel, decay=decay, weights=weights, step=step)
        return rebuild(self, fit, like)

    def sweep(
        self,
        evaluate: Callable[[Tree], Any],
        sigma_rels: Iterable[float],
        *,
        like: Tree = None,
        mode: Literal["min", "max"] = "min",
        step: int | None = None,
    ) -> Sweep:
        """Scores the power average of each width.

        Args:
          evaluate: Takes what `reconstruct` returns, and gives one number.
          sigma_rels: The widths to try.
          like: As in `reconstruct`.
          mode: Whether the best score is the lowest or the highest. NaN never wins.
          step: As in `fit`.

        Returns:
          A `Sweep`.
        """
        if mode not in ("min", "max"):
            raise ValueError(f"`mode` must be 'min' or 'max'; got {mode!r}.")
        widths = list(map(float, sigma_rels))
        if not widths:
            raise ValueError("`sigma_rels` is empty. Pass widths such as [0.05, 0.15].")
        scores = []
        for fit in [self.fit(width, step=step) for width in widths]:
            scores.append(float(evaluate(rebuild(self, fit, like))))
        if np.isnan(scores).all():
            raise ValueError("`evaluate` returned NaN for every width.")
        best = np.nanargmin(scores) if mode == "min" else np.nanargmax(scores)
        return Sweep(widths, scores, widths[best])


def rebuild(
    run: Run, fit: Fit, like: Tree, progress: Callable[[list], Iterable] = iter
) -> Tree:
    """Sums the snapshots of `run` with the coefficients of `fit`."""
    records = run._records[: len(fit.coefficients)]
    last = records[-1]
    keys = list(map(tuple, last.paths))
    if like is not None:  # Fail before the reading, not after.
        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in last.shapes)
        live = _overlay.values(like)
        for key, shape in zip(keys, shapes, strict=True):
            _messages.require_match(key, shape, live)
    if fit.error > _ROUGH:
        warnings.warn(
            f"This average is rebuilt with an estimated error of {fit.error:.2f} of "
            "its distance to the live weights. Choose a wider window, or save "
            "snapshots more often.",
            stacklevel=3,
        )
    terms = [
        (record, item, float(x))
        for record, row in zip(records, fit.coefficients, strict=True)
        for item, x in zip(record.items, row, strict=True)
    ]
    # Summing differences from the live weights keeps large coefficients from
    # cancelling, and leaves a frozen weight exact.
    base = _folder.read_item(run._folder, last, "live")
    sums = [np.zeros(x.shape, x.dtype if x.itemsize >= 4 else np.float32) for x in base]
    for record, item, x in progress([t for t in terms[:-1] if abs(t[2]) > 1e-8]):
        _accumulate(sums, _folder.read_item(run._folder, record, item), base, x)
    for total in sums:
        total += base.pop(0)
    arrays = dict(zip(keys, sums, strict=True))
    return _paths.nest(arrays) if like is None else _overlay.overlay(arrays, like)


def _accumulate(
    sums: list[np.ndarray], arrays: list[np.ndarray], base: list[np.ndarray], x: float
) -> None:
    """`sums += x * (arrays - base)`, in pieces, so that temporaries stay small."""
    for leaf in zip(sums, arrays, base, strict=True):
        for start in range(0, leaf[0].size, 2**18):
            total, a, b = (y.reshape(-1)[start : start + 2**18] for y in leaf)
            a, b = a.astype(total.dtype), b.astype(total.dtype)
            total += x * np.subtract(a, b, out=np.zeros_like(a), where=a != b)
