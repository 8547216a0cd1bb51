"""Saves snapshots of the tracked averages during training."""

import contextlib
import threading
import uuid
from typing import Any

import jax
import numpy as np
from absl import logging
from etils import epath
from jax.typing import DTypeLike

from optax_ema_ext._arguments import _checks
from optax_ema_ext._checkpoints import _installation
from optax_ema_ext._checkpoints.snapshots import _contents, _folder, _retention, _saving
from optax_ema_ext._checkpoints.storage import _buckets, _storage
from optax_ema_ext._checkpoints.storage._storage import Location
from optax_ema_ext._checkpoints.storage._team import Team
from optax_ema_ext._util._keys import Tree

_UNDER_WAY: set[threading.Thread] = set()


def _finish_saves() -> None:
    for thread in list(_UNDER_WAY):
        thread.join()


# Orbax's save needs thread pools, and Python closes those before it calls `atexit`
# functions. This hook is the one that closes them, and it runs the latest first. Python
# has no public name for it; if it goes, this import fails, and so does a test.
threading._register_atexit(_finish_saves)  # pyright: ignore[reportAttributeAccessIssue]


class SnapshotWriter:
    """Writes snapshots of `track`'s averages and of the live weights.

    Each is an Orbax checkpoint, written in the background and atomically. In a
    multi-process run, every process makes the same calls.

    Args:
      directory: The run's folder, local or in a bucket. It is created if
        missing. A resumed run passes the same one.
      dtype: A narrower dtype to store, such as float16. By default nothing is
        rounded.
      max_to_keep: The most snapshots to keep. After each save, the run is thinned
        so that the rest stay about evenly spaced. By default none is deleted.

    Examples:
      >>> tx, params = oe.posthoc.track(), {"w": jnp.ones(2)}
      >>> _, state = tx.update(None, tx.init(params), params)
      >>> with oe.posthoc.SnapshotWriter("snapshots") as writer:
      ...     writer.save(state, params)
      >>> oe.posthoc.load("snapshots").steps
      [1]
    """

    def __init__(
        self,
        directory: Location,
        dtype: DTypeLike | None = None,
        *,
        max_to_keep: int | None = None,
    ) -> None:
        _installation.check_snapshots()
        _checks.storage("dtype", dtype)
        if max_to_keep is not None:
            _checks.integer("max_to_keep", max_to_keep, 1)
        self._dtype = None if dtype is None else np.dtype(dtype)
        self._folder = _storage.locate(directory)
        self._keeper = None
        if jax.process_index() == 0:  # A bad folder fails now, not hours into training.
            _require_writable(self._folder)
            self._keeper = _retention.Keeper(self._folder, max_to_keep)
        is_s3 = _buckets.scheme(self._folder) == "s3"
        self._saver = _saving.ToS3() if is_s3 else _saving.WithOrbax()
        self._thread: threading.Thread | None = None
        self._failures: list[Exception] = []

    def save(self, opt_state: Any, params: Tree) -> None:
        """Starts a snapshot. Once this returns, the arguments may be donated.

        Snapshots at this step or later, which a resumed run has left behind, are
        set aside: they no longer count, and `max_to_keep` deletes them first. If that
        is all of them, it deletes none.

        Args:
          opt_state: The state that holds the tracker, an `nnx.Optimizer` or a
            `ModelEMA`.
          params: The live weights after the latest update: a pytree or a Module.

        Raises:
          ValueError: If the folder holds another run, or another writer uses it.
          OSError: If the previous snapshot could not be written. This one is started
            all the same.
        """
        record, items = _contents.snapshot(opt_state, params, self._dtype)
        self._wait()
        earlier_failures = self._failures
        self._failures = []

        def choose_name() -> str:
            nonlocal record
            assert self._keeper
            record = self._keeper.admit(record)
            return str(record.name)

        try:  # Hosts may see different listings of a bucket, so process 0 decides.
            name = Team(is_shared=True).first(choose_name)
            self._start(name, record, items)
        except Exception:
            self._failures += earlier_failures
            raise
        if earlier_failures:
            raise earlier_failures[0]

    def _start(self, name: str, record: _folder.Record, items: dict[str, Any]) -> None:
        """Takes the arrays off the devices, and leaves the rest to a new thread."""
        try:
            self._saver.save(self._folder / name, vars(record), items)
        except Exception as error:
            raise self._give_up(record, error) from error
        self._thread = threading.Thread(target=self._finish, args=(record,))
        _UNDER_WAY.add(self._thread)
        self._thread.start()

    def _finish(self, record: _folder.Record) -> None:
        """Completes a save in the background, and keeps any error for the next call."""
        try:
            try:
                self._saver.finish()
            except Exception as error:
                raise self._give_up(record, error) from error
            if self._keeper:
                self._keeper.commit(record)
        except Exception as error:
            logging.error("%s", error)  # Now, as the next call may be hours away.
            self._failures.append(error)
        finally:
            _UNDER_WAY.discard(threading.current_thread())

    def _give_up(self, record: _folder.Record, error: Exception) -> OSError:
        """Removes what a failed save has left, and returns the error to raise."""
        if self._keeper:
            with contextlib.suppress(OSError):  # The first error says more.
                self._keeper.abandon(record.name)
        return OSError(
            f"The snapshot of step {record.step} could not be written to "
            f"{self._folder}; check its storage. The earlier ones are safe. {error}"
        )

    def _wait(self) -> None:
        if self._thread:
            self._thread.join()

    def close(self) -> None:
        """Waits for the last snapshot, and raises if it could not be written."""
        self._wait()
        self._saver.close()
        if self._failures:
            raise self._failures.pop(0)

    def __enter__(self) -> "SnapshotWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _require_writable(folder: epath.Path) -> None:
    probe = folder / f".probe-{uuid.uuid4().hex}"
    try:
        _storage.write(probe, b"x")
        _storage.remove(probe)
    except OSError as error:
        raise type(error)(
            f"Cannot write snapshots to {folder}, so choose another folder. {error}"
        ) from error
