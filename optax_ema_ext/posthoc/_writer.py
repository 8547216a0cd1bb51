"""Saves snapshots of the tracked averages during training."""

import os
import uuid
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.typing import DTypeLike

from optax_ema_ext._access import _placement, _view
from optax_ema_ext._averaging import _checks
from optax_ema_ext._tree import _memory, _overlay, _paths
from optax_ema_ext._tree._paths import Key, Tree
from optax_ema_ext.posthoc import _folder, _tracker


class SnapshotWriter:
    """Writes snapshots of `track`'s averages and of the live weights.

    Each is an Orbax checkpoint, written in the background and atomically. In a
    multi-process run, every process makes the same calls.

    Args:
      directory: The run's folder, or any path that Orbax takes. It is created if
        missing. A resumed run passes the same one.
      dtype: A narrower dtype to store, such as float16. By default nothing is
        rounded.

    Examples:
      >>> import tempfile
      >>> params = {"w": jnp.ones(2)}
      >>> state = oe.posthoc.track().init(params)
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     with oe.posthoc.SnapshotWriter(folder) as writer:
      ...         writer.save(state, params)
      ...     oe.posthoc.load(folder).steps
      [0]
    """

    def __init__(
        self, directory: str | os.PathLike[str], dtype: DTypeLike | None = None
    ) -> None:
        _checks.storage("dtype", dtype)
        self._dtype = None if dtype is None else np.dtype(dtype)
        self._folder = _folder.locate(directory)
        self._folder.mkdir(parents=True, exist_ok=True)
        _folder.scan(self._folder)  # A bad folder fails now, not hours into training.
        self._checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def save(self, opt_state: Any, params: Tree) -> None:
        """Starts a snapshot. Once this returns, the arguments may be donated.

        Snapshots at this step or later, which a resumed run has left behind, are
        set aside: they stay on disk, and no longer count.

        Args:
          opt_state: The state that holds the tracker, an `nnx.Optimizer` or a
            `ModelEMA`.
          params: The live weights after the latest update: a pytree or a Module.

        Raises:
          ValueError: If the folder holds another run.
        """
        tracked, live = _tracker.read(opt_state), _overlay.values(params)
        name = _tracker.name_of(min(tracked.averages))
        _placement.warn(_view.Average(opt_state, name))
        tables = [average.arrays(live) for average in tracked.averages.values()]
        # Orbax refuses empty arrays, and there is nothing in them to rebuild.
        paths = sorted(key for key, array in tables[0].items() if array.size)
        columns = [[table[path] for path in paths] for table in tables]
        columns.append([live[path] for path in paths])
        measures = jax.device_get(list(map(_measure, columns[0], columns[-1])))
        lag, square = np.array(measures, np.float64).sum(0).tolist()
        names = [*map(_tracker.name_of, tracked.averages), "live"]
        items = {
            name: list(map(self._narrow, paths, column))
            for name, column in zip(names, columns, strict=True)
        }
        eps = max(float(jnp.finfo(x.dtype).eps) for x in items[names[0]])

        self._checkpointer.wait_until_finished()
        records = _folder.scan(self._folder)
        record = _folder.Record(
            run=records[-1].run if records else uuid.uuid4().hex,
            origin=tracked.origin,
            sigma_rels=list(tracked.averages),
            every=tracked.every,
            paths=[list(path) for path in paths],
            shapes=[list(x.shape) for x in columns[0]],
            step=tracked.step,
            serial=records[-1].serial + 1 if records else 0,
            earlier=[x.name for x in _folder.current(records) if x.step < tracked.step],
            checksums={name: _checksum(item) for name, item in items.items()},
            lag=lag,
            rounding=square * eps**2 / 24,  # An ulp is about 0.7 eps |x|.
        )
        if records and (cause := _folder.difference(record, records[-1])):
            raise ValueError(
                f"This state and the snapshots in {self._folder} are of different "
                f"runs: {cause}. Use a new folder, or restore that run's state first."
            )
        # `force` can only meet the remains of an unfinished save: the serial is new.
        self._checkpointer.save(
            self._folder / record.name,
            args=_folder.save_args(record, items),
            force=True,
        )

    def _narrow(self, path: Key, array: Any) -> Any:
        if not isinstance(array, jax.Array):
            array = np.array(array, jax.dtypes.canonicalize_dtype(array.dtype))
        dtype = self._dtype
        if dtype is None or jnp.iscomplexobj(array) or array.itemsize <= dtype.itemsize:
            return array
        array = _memory.move(array, host=False)
        if jnp.any(jnp.isfinite(array) & (abs(array) > float(jnp.finfo(dtype).max))):
            raise ValueError(
                f"{_paths.spell(path)!r} has values too large for {dtype}. "
                "Use dtype=None."
            )
        return array.astype(dtype)

    def close(self) -> None:
        """Waits for the last snapshot, and raises if it could not be written."""
        self._checkpointer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@jax.jit
def _measure(average: jax.Array, live: jax.Array) -> jax.Array:
    """The squared distance between the two, and the average's squared norm.

    Frozen weights are left out: their rounding is the same in every item, so it
    cancels, and a constant such as an attention mask would swamp the norm.
    """
    average = _memory.move(average, host=False)
    lag = average - live.astype(average.dtype)
    moved = jnp.isfinite(lag) & (lag != 0)
    return jnp.stack([jnp.sum(abs(x) ** 2, where=moved) for x in (lag, average)])


def _checksum(arrays: list[Any]) -> int:
    return sum(map(int, jax.device_get(list(map(_tracker.checksum, arrays))))) % 2**32
