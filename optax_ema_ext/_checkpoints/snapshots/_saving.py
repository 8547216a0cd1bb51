"""Writes the files of a snapshot: with Orbax, or in its format where it cannot.

`save` takes the arrays off the devices, and `finish` runs in a background thread.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from optax_ema_ext._checkpoints.formats.orbax import _orbax_writer
from optax_ema_ext._checkpoints.formats.orbax._orbax_writer import (
    COMMIT,
    HANDLER,
    STEP_METADATA,
)
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Pending
from optax_ema_ext._checkpoints.storage._team import Team
from optax_ema_ext._checkpoints.stored import _leaves, _regions
from optax_ema_ext._checkpoints.stored._contents import Contents
from optax_ema_ext._checkpoints.stored._leaves import Spec, Stored
from optax_ema_ext._checkpoints.stored._regions import Box, Shape

Items = Mapping[str, Sequence[Any]]
_JSON_HANDLER = HANDLER.replace("pytree", "json").replace("PyTree", "Json")
_MEMORY = 2**29  # The bytes that an upload may hold beside the arrays.
_PATIENCE = 1_200_000  # The milliseconds that a process waits for the others.


class WithOrbax:
    """Saves snapshots with Orbax's asynchronous checkpointer."""

    def __init__(self) -> None:
        # With its folder made at once, another writer can see that a save is under way.
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(),
            async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
        )
        self.finish = self._checkpointer.wait_until_finished
        self.close = self._checkpointer.close

    def save(self, path: epath.Path, record: Mapping[str, Any], items: Items) -> None:
        arrays = {key: ocp.args.PyTreeSave(item) for key, item in items.items()}
        args = ocp.args.Composite(record=ocp.args.JsonSave(record), **arrays)
        self._checkpointer.save(path, args=args)


class _Shards(_leaves.Array):
    """Host copies of the shards of an array that this process is to write."""

    def __init__(self, array: Any, team: Team) -> None:
        self._spec = Spec(array.shape, array.dtype)
        self._chunk = array.shape
        self.parts: dict[Box, np.ndarray] = {}
        if isinstance(array, jax.Array):
            self._chunk = array.sharding.shard_shape(array.shape)
            for shard in array.addressable_shards:
                if shard.replica_id == 0:
                    box = _regions.of_slices(shard.index, array.shape)
                    self.parts[box] = np.array(shard.data)
        elif team.index == 0:
            self.parts[_regions.whole(array.shape)] = np.array(array)

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def chunk(self) -> Shape:
        return self._chunk

    def read(self, box: Box) -> Pending:
        shard = next(x for x in self.parts if _regions.contains(x, box))
        return lambda: self.parts[shard][_regions.slices(box, shard)]


class _Item(_orbax_writer.Plain):
    """Writes one item of a snapshot, as an Orbax checkpoint."""

    def chunk_of(self, source: _leaves.Array) -> Shape:
        """A chunk that divides a shard, as the next shard may be another process's."""
        piece = _regions.piece_shape(source.spec.shape, source.chunk)
        return tuple(map(_regions.nearest_divisor, source.chunk, piece))


class ToS3:
    """Orbax cannot write to s3://, so the sinks of an export write the items."""

    def save(self, path: epath.Path, record: Mapping[str, Any], items: Items) -> None:
        team = Team(is_shared=True)
        data = json.dumps(record).encode()
        team.first(lambda: _storage.write(path / "record/metadata", data))
        self._path = path
        self._team = team
        copies = {}
        for name, arrays in items.items():
            copies[name] = [_Shards(array, team) for array in arrays]
        self._items = copies

    def _upload(self, name: str, arrays: Sequence[_Shards]) -> _Item:
        """Writes this process's part of an item, and returns the sink to commit."""
        tree = [Stored((str(index),), array) for index, array in enumerate(arrays)]
        specs = {leaf.key: leaf.array.spec for leaf in tree}
        contents = Contents(tree, specs, (), {}, _MEMORY, team=self._team)
        sink = _Item(self._path / name, contents, {"use_ocdbt": True}, {})
        for key, array in zip(specs, arrays, strict=True):
            for shard in array.parts:
                for box in _regions.tiles(shard, sink.chunks[key]):
                    pending = array.read(box)
                    sink.write(key, box, pending())
        sink.finish()
        return sink

    def _meet(self, stage: str) -> None:
        """Waits for the other processes to reach this stage.

        Unlike a collective, this barrier is safe while the main thread trains.
        """
        wait = ocp.multihost.get_barrier_sync_fn()
        wait(key=f"{self._path}:{stage}", timeout_ms=_PATIENCE)

    def finish(self) -> None:
        """Uploads the items. Process 0 then marks the snapshot as complete."""
        path = self._path
        items = self._items
        self._items = {}  # So that the copies are freed when this returns.
        # A process that fails still meets the others.
        with contextlib.ExitStack() as stack:
            stack.callback(self._meet, "committed")
            try:
                sinks = [self._upload(name, arrays) for name, arrays in items.items()]
            finally:
                self._meet("uploaded")
            if self._team.index == 0:
                for sink in sinks:
                    sink.commit()  # It raises if any process's part is missing.
                handlers = dict.fromkeys(items, HANDLER) | {"record": _JSON_HANDLER}
                metadata = json.dumps({"item_handlers": handlers}).encode()
                _storage.write(path / STEP_METADATA, metadata)
                _storage.write(path / COMMIT, b"")
        if not _storage.look_up(path / COMMIT):
            raise OSError("Another process could not write its part.")

    def close(self) -> None:
        pass
