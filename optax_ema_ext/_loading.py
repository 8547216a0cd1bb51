"""The average in a training checkpoint on disk."""

from collections.abc import Mapping

import numpy as np
from etils import epath

from optax_ema_ext._access import _placement, _view
from optax_ema_ext._io import (
    _discovery,
    _like,
    _locations,
    _orbax,
    _orbax_writing,
    _output,
    _pieces,
    _safetensors,
    _streaming,
)
from optax_ema_ext._io._locations import Location
from optax_ema_ext._io._orbax import Stored
from optax_ema_ext._io._sources import Selection
from optax_ema_ext._tree import _overlay, _paths
from optax_ema_ext._tree._paths import Key, Tree


def _find(path: Location, name: str | None) -> tuple[_orbax.Checkpoint, _view.Average]:
    *_, checkpoint = _discovery.checkpoints_in(_locations.locate(path)).values()
    if not isinstance(checkpoint, _orbax.Checkpoint) or not _view.averagers(
        checkpoint.outline()
    ):
        raise ValueError(
            f"{checkpoint.path} holds no averager's state. Pass an Orbax checkpoint "
            "that has the optimizer's state; to average plain checkpoints, use "
            "posthoc.load or `optax-ema average`."
        )
    average = _view.Average(checkpoint.outline(), name)
    _placement.warn(average)
    return checkpoint, average


def _select(checkpoint: _orbax.Checkpoint, leaves: Mapping[Key, Stored]) -> Selection:
    return Selection(checkpoint, {key: leaf.key for key, leaf in leaves.items()})


def _copy(source: Selection) -> _streaming.Mix:
    return _streaming.Mix([source], np.ones((1, 1)), bases=[0], summed=())


def load_ema(
    checkpoint: Location, params: Tree = None, *, name: str | None = None
) -> Tree:
    """Returns the averaged weights in an Orbax training checkpoint, as `get_ema` would.

    It reads only that average, and needs neither the optimizer nor the run's devices.

    Args:
      checkpoint: A checkpoint that holds the optimizer's state, or the folder of a
        `CheckpointManager` for its latest step.
      params: A pytree or an NNX Module, real or abstract. It gives the result its
        structure, dtypes and sharding, and the leaves that have no average.
      name: The average to read; see `get_ema`.

    Returns:
      A copy of `params`; without it, the stored averages as NumPy arrays.

    Examples:
      >>> import tempfile, orbax.checkpoint as ocp
      >>> state = oe.ema_params().init({"w": jnp.ones(2)})
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     ocp.PyTreeCheckpointer().save(f"{folder}/run", {"opt_state": state})
      ...     oe.load_ema(f"{folder}/run")
      {'w': array([1., 1.], dtype=float32)}
    """
    stored, average = _find(checkpoint, name)
    if params is None:
        tree = average.tree()
        source = _select(stored, _paths.present(tree))
        pieces = _streaming.Pass(_copy(source), source.specs).only()
        arrays = {piece.key: array for piece, array in _pieces.join(pieces)}
        return _paths.map_leaves(lambda leaf: arrays.get(leaf.key), tree)
    source = _select(stored, average.arrays(_overlay.values(params)))
    form = _like.Like(params, source.specs, {key: key for key in source.keys()})
    (result,) = _streaming.Pass(_copy(source), form.specs, form.shards).collect()
    return form.build(result, {})


def extract(
    checkpoint: Location,
    output: Location,
    *,
    name: str | None,
    overwrite: bool,
    progress: _streaming.Progress | None,
) -> tuple[str, epath.Path]:
    """Writes what `load_ema` returns. Gives the average's name and the full path."""
    stored, average = _find(checkpoint, name)
    path, tree = _locations.locate(output), average.tree()
    _output.check(path, [checkpoint, stored.path], overwrite)
    source = _select(stored, _paths.present(tree))
    pieces = _streaming.Pass(_copy(source), source.specs, progress=progress).only()
    with _output.replacing(path) as work:
        if path.suffix == _safetensors.SUFFIX:
            _safetensors.write_one(work, stored.metadata(), source.specs, pieces)
        else:
            _orbax_writing.write(work, _paths.nest(source.specs), pieces)
    return average.name, path
