"""Writes an Orbax checkpoint whose arrays arrive one by one."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from optax_ema_ext._io import _pieces, _sources
from optax_ema_ext._io._sources import Spec, Stream
from optax_ema_ext._tree import _paths
from optax_ema_ext._tree._paths import Key, Leaf, Tree

_BATCH_BYTES = 2**24  # Each write is a commit, so small arrays go together.


@dataclasses.dataclass(frozen=True)
class _Awaited:
    """A leaf whose array is still to come."""

    key: Key


class _AwaitedHandler(ocp.type_handlers.NumpyHandler):
    """Saves such leaves as ordinary arrays, and holds only a few at a time."""

    def __init__(self, pieces: Stream) -> None:
        super().__init__(deepcopy_host_arrays=False)
        self._pieces = pieces

    def memory_size(self, values: Sequence[Any]) -> Sequence[tuple[int, int]]:
        return [(0, 0)] * len(values)

    def _batches(self) -> Iterator[dict[Key, np.ndarray]]:
        batch, size = {}, 0
        for piece, array in _pieces.join(self._pieces):
            batch[piece.key], size = array, size + array.nbytes
            del array
            if size >= _BATCH_BYTES:
                yield batch
                batch.clear()
                size = 0
        yield batch

    async def serialize(
        self, values: Sequence[Any], infos: Any, args: Any = None
    ) -> Any:
        places = {value.key: n for n, value in enumerate(values)}
        for batch in self._batches():
            if chosen := [places[key] for key in batch if key in places]:
                futures = await super().serialize(
                    [batch[values[n].key] for n in chosen],
                    [infos[n] for n in chosen],
                    [args[n] for n in chosen],
                )
                while futures := list(futures):
                    futures.pop().result()
        return []


def write(folder: epath.Path, tree: Tree, pieces: Stream) -> None:
    """Saves `tree`, with the array from `pieces` in place of each `Spec`."""

    def awaited(leaf: Leaf) -> Any:
        return _Awaited(leaf.key) if isinstance(leaf.value, Spec) else leaf.value

    _sources.names(_paths.present(tree))
    tree = _paths.map_leaves(awaited, tree)
    if jax.tree_util.all_leaves([tree]):  # Orbax saves trees, not a bare array.
        tree = {"params": tree}
    kinds = {type(x) for x in jax.tree.leaves(tree)} - {_Awaited}
    registry = ocp.type_handlers.create_type_handler_registry(
        *(
            (kind, ocp.type_handlers.get_type_handler(kind))
            for kind in kinds | {jax.Array}
        ),
        (_Awaited, _AwaitedHandler(pieces)),
    )
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.PyTreeCheckpointHandler(
        type_handler_registry=registry, multiprocessing_options=alone
    )
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        checkpointer.save(folder, args=ocp.args.PyTreeSave(tree))
