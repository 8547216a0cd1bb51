"""From coefficients to a pass over the stored arrays, and what can go wrong with it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from optax_ema_ext._io import _sources, _streaming
from optax_ema_ext._io._sources import Selection, Spec
from optax_ema_ext._io._streaming import Mix
from optax_ema_ext._tree import _arrays, _messages, _paths
from optax_ema_ext._tree._paths import Key
from optax_ema_ext.posthoc._series import Series
from optax_ema_ext.posthoc._solver import Fit

_ROUGH = 0.1  # The estimated error above which a tracked run warns.
_NEGLIGIBLE = 1e-8  # A coefficient below this is not worth reading its arrays.


def coefficients(series: Series, fit: Fit) -> np.ndarray:
    """Those of `fit`, checked, and cut off after the last point that it uses."""
    if not isinstance(fit, Fit):
        raise TypeError(f"Expected a Fit, such as run.fit(last=5); got {fit!r}.")
    x, columns = np.asarray(fit.coefficients, np.float64), len(series.sigma_rels) + 1
    fits_run = x.ndim == 2 and len(x) <= len(series.points) and x.shape[1] == columns
    if not (fits_run and abs(x.sum() - 1) < 1e-6):
        raise ValueError(
            f"A Fit for this run has up to {len(series.points)} rows of {columns} "
            f"coefficients, which sum to 1; got {x.shape}, with the sum {x.sum():g}. "
            "Use this run's own fit()."
        )
    x = np.where(abs(x) > _NEGLIGIBLE, x, 0)
    return x if series.sigma_rels else x[: np.flatnonzero(x.any(1))[-1] + 1]


def warn_if_rough(series: Series, fit: Fit) -> None:
    if series.sigma_rels and fit.error > _ROUGH:
        _messages.warn(
            f"This average is rebuilt with an estimated error of {fit.error:.2f} of "
            "its distance to the live weights. Choose a wider window, or save "
            "snapshots more often."
        )


def mix(series: Series, tables: Sequence[np.ndarray]) -> Mix:
    """The sum for each table of `coefficients`. It checks that the inputs agree."""
    end, live = max(map(len, tables)) - 1, len(series.sigma_rels)
    padded = np.array([np.pad(x, ((0, end + 1 - len(x)), (0, 0))) for x in tables])
    bases = [(len(x) - 1, live) for x in tables]
    used = sorted({*map(tuple, np.argwhere(padded.any(0)).tolist()), *bases})
    model = series.model(end)
    summed = {key for key, spec in model.specs.items() if _arrays.is_weight(spec)}
    if series.sigma_rels:
        summed &= set(series.tracked(end))
    sources = [series.source(*place) for place in used]
    if not series.is_snapshots:  # Their records were compared when they were opened.
        sources = [
            _aligned(source, model, summed if column < live else model.specs.keys())
            for source, (_, column) in zip(sources, used, strict=True)
        ]
    if not summed:
        raise ValueError(
            f"{model.path} has no floating-point array to average; it holds "
            f"{_messages.listing(model.keys())}. Check the root."
        )
    weights = np.array([padded[:, row, column] for row, column in used]).T
    bases = [used.index(base) for base in bases]
    return Mix(sources, weights, bases, summed, inspect=not series.sigma_rels)


def _aligned(source: Selection, model: Selection, keys: Collection[Key]) -> Selection:
    """`source` by the model's paths. Formats differ in where a path has its joints."""
    stored = source.stored
    if stored.keys() != set(keys):
        wanted = {_sources.dotted(key): key for key in keys}
        stored = {wanted.get(_sources.dotted(k), k): old for k, old in stored.items()}
    found = Selection(source.source, stored)

    def describe(specs: Mapping[Key, Spec], key: Key) -> str:
        if key not in specs:
            return "missing"
        kind = "floats" if _arrays.is_weight(specs[key]) else "integers"
        return f"{kind} of shape {specs[key].shape}"

    expected = {key: model.specs[key] for key in keys}
    for key in sorted(expected.keys() | found.specs.keys()):
        ours, theirs = describe(found.specs, key), describe(expected, key)
        if ours != theirs:
            raise ValueError(
                f"The checkpoints differ: {_paths.spell(key)!r} is {ours} in "
                f"{found.path}, and {theirs} in {model.path}. Average checkpoints of "
                "one model, or pass a root that they share."
            )
    return found


@contextlib.contextmanager
def naming_the_last_clean_step(series: Series) -> Iterator[None]:
    try:
        yield
    except _streaming.NotFinite as error:
        paths = [point.weights.path for point in series.points]
        earlier = reversed(range(paths.index(error.source.path)))
        clean = next((n for n in earlier if _is_clean(series, n)), None)
        advice = "No earlier step is clean."
        if clean is not None:
            step = series.points[clean].step
            advice = f"The last clean step is {step}: end there, with step={step}."
        raise ValueError(f"{error} {advice}") from None


def _is_clean(series: Series, index: int) -> bool:
    """Whether a point sums with the first, whose infinities are taken as meant."""
    table = np.zeros((index + 1, len(series.sigma_rels) + 1))
    table[0, -1] = table[index] = 1
    try:
        job = mix(series, [table])
        specs = {
            key: Spec(x.shape, np.complex128 if x.dtype.kind == "c" else np.float64)
            for key, x in job.sources[-1].specs.items()
            if key in job.summed
        }
        for _ in _streaming.Pass(job, specs):
            pass
    except ValueError:
        return False
    return True
