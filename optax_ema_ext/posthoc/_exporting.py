"""Averages as files."""

import numpy as np
from etils import epath
from jax.typing import DTypeLike

from optax_ema_ext._io import _locations, _output, _safetensors, _streaming
from optax_ema_ext._io._locations import Location
from optax_ema_ext._io._sources import Spec
from optax_ema_ext._tree import _arrays, _messages
from optax_ema_ext.posthoc import _folder, _mixing
from optax_ema_ext.posthoc._series import Series
from optax_ema_ext.posthoc._solver import Fit

_DTYPES = ("bfloat16", "float16", "float32", "float64")


def export(
    series: Series,
    fit: Fit,
    output: Location,
    *,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    progress: _streaming.Progress | None = None,
) -> epath.Path:
    """See `Run.export`. Returns the output's full path."""
    table = _mixing.coefficients(series, fit)
    end, path = len(table) - 1, _locations.locate(output)
    last = series.points[end].weights
    if any(_folder.parse(x.name) for x in (path, *path.parents)):
        raise ValueError(f"{path} is part of a snapshot. Choose another output.")
    used = [series.points[n].weights for n in np.flatnonzero(table.any(1)).tolist()]
    _output.check(
        path, [*series.inputs, *(x for c in used for x in c.files())], overwrite
    )
    specs = series.default_specs(end)
    if dtype is not None:
        wanted = _checked(dtype)
        specs = {
            key: Spec(x.shape, wanted)
            if _arrays.is_weight(x) and x.dtype.kind != "c"
            else x
            for key, x in specs.items()
        }
    job = _streaming.Pass(_mixing.mix(series, [table]), specs, progress=progress)
    _mixing.warn_if_rough(series, fit)
    with _mixing.naming_the_last_clean_step(series), _output.replacing(path) as work:
        if path.suffix == _safetensors.SUFFIX:
            if texts := series.texts(end):
                _messages.warn(
                    f"safetensors holds no strings, so {_messages.listing(texts)} is "
                    "left out."
                )
            _safetensors.write_one(work, last.metadata(), specs, job.only())
        elif _locations.is_remote(path) and not last.writes_remotely:
            raise ValueError(
                f"Write safetensors to a local disk, and copy them to {path}."
            )
        else:
            last.write_like(work, series.root, specs, job.only())
        job.warn()
    return path


def _checked(dtype: DTypeLike) -> np.dtype:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in _DTYPES:
        raise ValueError(f"`dtype` must be one of {', '.join(_DTYPES)}; got {name}.")
    return np.dtype(dtype)
