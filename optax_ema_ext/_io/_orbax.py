"""Orbax checkpoints as sources."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from optax_ema_ext._io import _orbax_writing, _roots, _sources
from optax_ema_ext._io._sources import Box, Spec, Stream
from optax_ema_ext._tree import _paths
from optax_ema_ext._tree._paths import Key, Leaf, Tree

_INDEX = "_METADATA"
# TensorStore reports every failure as a ValueError, with a status. These are not
# damage.
_IO_TROUBLE = re.compile(
    "PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED"
    "|RESOURCE_EXHAUSTED|os_error_code='(?!2')"
)


def is_checkpoint(path: epath.Path) -> bool:
    return path.is_dir() and (
        (path / _INDEX).exists() or any((x / _INDEX).exists() for x in path.iterdir())
    )


@contextlib.contextmanager
def reading(source: _sources.Source, what: str) -> Iterator[None]:
    """Tells damage from trouble with the storage, and names the checkpoint."""
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError) as error:
        missing = isinstance(error, (FileNotFoundError, NotADirectoryError))
        if (isinstance(error, OSError) and not missing) or _IO_TROUBLE.search(
            str(error)
        ):
            raise OSError(
                f"Could not read {what} in {source.path}; check the storage and try "
                f"again. {str(error).split(' [')[0]}"
            ) from error
        if not source.path.exists():
            raise FileNotFoundError(
                f"{source.path} was removed while it was being read. Open the run "
                "again."
            ) from error
        raise source.damaged(f"{what} cannot be read") from error


@functools.cache
def _context() -> tensorstore.Context:
    """One for every checkpoint, since each has its own threads and cache."""
    return ocp.type_handlers.get_ts_context(file_io_concurrency_limit=16)


class Item:
    """One tree that Orbax saved, in a folder of its own."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._first_opened: list[tensorstore.TensorStore] = []

    @functools.cached_property
    def tree(self) -> Tree:
        """The stored structure, with Orbax's description of each leaf."""
        return ocp.PyTreeCheckpointHandler().metadata(self._folder).tree

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        index = json.loads((self._folder / _INDEX).read_text())
        leaves = [x["value_metadata"] for x in index.pop("tree_metadata").values()]
        index["packed"] = any(
            x["skip_deserialize"] and x["value_type"] in ("jax.Array", "np.ndarray")
            for x in leaves
        )
        if index.get("use_ocdbt") is None:
            index["use_ocdbt"] = ocp.type_handlers.is_ocdbt_checkpoint(self._folder)
        return index

    def is_packed(self) -> bool:
        """Whether it keeps arrays in one msgpack file, as early Orbax did."""
        return self._settings["packed"]

    def open(self, name: str) -> tensorstore.TensorStore:
        """One array, from the specification that Orbax gives for it.

        A restore would parse the whole tree for each leaf, wait for every process, and
        read a part of an array only onto a device.
        """
        settings = self._settings
        info = ocp.type_handlers.ParamInfo(
            name=name,
            parent_dir=self._folder,
            use_zarr3=bool(settings.get("use_zarr3")),
            ts_context=_context(),
        )
        # Checkpoints from before this setting leave out a chunk that is all zeros.
        complete = bool(settings.get("store_array_data_equal_to_fill_value"))
        spec = ocp.type_handlers.get_json_tspec_read(
            info, settings["use_ocdbt"], raise_array_data_missing_error=complete
        )
        store = tensorstore.open(spec, open=True, context=_context()).result()
        # While one array is open, the others share its copy of the checkpoint's index.
        # Otherwise each reads the index again, and the cache keeps every copy.
        self._first_opened = self._first_opened or [store]
        return store

    def restore(self, keys: Collection[Key]) -> dict[Key, Any]:
        """Small leaves in their own types: strings, Python numbers and PRNG keys."""
        device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])

        def how(leaf: Leaf) -> Any:
            if getattr(leaf.value, "sharding", None) is not None:
                return ocp.ArrayRestoreArgs(sharding=device)
            return ocp.RestoreArgs()

        wanted = _paths.map_leaves(
            lambda x: x.value if x.key in keys or x.value is None else ocp.PLACEHOLDER,
            self.tree,
        )
        args = ocp.args.PyTreeRestore(wanted, _paths.map_leaves(how, self.tree))
        found = ocp.PyTreeCheckpointHandler().restore(self._folder, args=args)
        return {key: x for key, x in _paths.by_key(found).items() if key in keys}


def read_box(store: tensorstore.TensorStore, box: Box) -> np.ndarray:
    return np.asarray(store[_sources.slices(box)].read().result())


def chunk_of(store: tensorstore.TensorStore) -> tuple[int, ...]:
    return tuple(size or 1 for size in store.chunk_layout.read_chunk.shape or ())


@dataclasses.dataclass(frozen=True)
class Stored:
    """Stands for a leaf in `Checkpoint.outline`."""

    key: Key
    shape: tuple[int, ...]


class Checkpoint(_sources.Checkpoint):
    """One tree, or a step of a `CheckpointManager` with its named items."""

    writes_remotely = True

    @functools.cached_property
    def _items(self) -> dict[Key, Item]:
        """Each item, by what it adds to the paths of its leaves."""
        if (self.path / _INDEX).exists():
            return {(): Item(self.path)}
        folders = [x for x in sorted(self.path.iterdir()) if (x / _INDEX).exists()]
        return {() if x.name == "default" else (x.name,): Item(x) for x in folders}

    @functools.cached_property
    def _leaves(self) -> dict[Key, tuple[Item, Key, Any]]:
        """Each leaf's item, its path in that item, and Orbax's description of it."""
        with reading(self, "its list of arrays"):
            packed = any(item.is_packed() for item in self._items.values())
            leaves = {
                prefix + key: (item, key, value)
                for prefix, item in self._items.items()
                for key, value in _paths.present({} if packed else item.tree).items()
            }
        if packed:
            raise ValueError(
                f"{self.path} has an early Orbax format, with arrays in a msgpack "
                "file. Restore it, and save it again with ocp.StandardCheckpointer."
            )
        return leaves

    def _read_specs(self) -> Mapping[Key, Spec]:
        return {
            key: Spec(value.shape, value.dtype)
            for key, (_, _, value) in self._leaves.items()
            if not isinstance(value, ocp.metadata.StringMetadata)
        }

    def outline(self) -> Tree:
        """The tree as a restore without a target gives it, with `Stored` leaves."""

        def outline_of(prefix: Key, item: Item) -> Tree:
            def stand_in(leaf: Leaf) -> Stored | None:
                if leaf.value is None:
                    return None
                key = prefix + leaf.key
                return Stored(key, getattr(self._leaves[key][2], "shape", ()))

            return _paths.map_leaves(stand_in, item.tree)

        self.keys()  # Raises if the checkpoint cannot be read.
        trees = {prefix: outline_of(prefix, x) for prefix, x in self._items.items()}
        unnamed, named = trees.pop((), {}), _paths.nest(trees)
        if not isinstance(unnamed, dict):
            unnamed = {str(n): x for n, x in enumerate(unnamed)} if named else unnamed
        return unnamed | named if named else unnamed

    def _open(self, key: Key) -> tensorstore.TensorStore:
        item, _, value = self._leaves[key]
        return item.open(value.name)

    def read(self, key: Key, box: Box) -> np.ndarray:
        with reading(self, repr(_paths.spell(key))):
            return read_box(self._open(key), box)

    def chunk(self, key: Key) -> tuple[int, ...]:
        with reading(self, repr(_paths.spell(key))):
            return chunk_of(self._open(key))

    def _restore(self, keys: Collection[Key]) -> dict[Key, Any]:
        found = {}
        for prefix, item in self._items.items():
            if own := {self._leaves[k][1] for k in keys if self._leaves[k][0] is item}:
                with reading(self, "its strings, numbers and keys"):
                    found |= {prefix + k: v for k, v in item.restore(own).items()}
        return found

    def texts(self) -> dict[Key, str]:
        return self._restore(self._leaves.keys() - self.specs.keys())

    def _has_own_type(self, key: Key) -> bool:
        """Whether a leaf may be something that a NumPy array cannot stand for."""
        value = self._leaves[key][2]
        if isinstance(value, ocp.metadata.ScalarMetadata):
            return np.dtype(value.dtype).kind in "biu"
        return key not in self.specs or _sources.may_be_prng_key(self.specs[key])

    def write_like(
        self,
        folder: epath.Path,
        root: str | None,
        specs: Mapping[Key, Spec],
        pieces: Stream,
    ) -> None:
        shown = {old: new for new, old in _roots.within(self._leaves, root).items()}
        kept = self._restore([key for key in shown if self._has_own_type(key)])
        leaves = {new: kept.get(old, specs.get(new)) for old, new in shown.items()}
        old, new = next(iter(shown.items()))
        above = old[: len(old) - len(new)]
        if above + new == old:  # Keep the lists and empty nodes, for a target's sake.
            tree = _subtree(self.outline(), above, drop_optimizer=root is None)
            tree = jax.tree.map(lambda leaf: leaves[shown[leaf.key]], tree)
        else:  # The root ends inside a name that has dots or slashes.
            tree = _paths.nest(leaves)
        _orbax_writing.write(folder, tree, pieces)


def _subtree(tree: Tree, path: Key, *, drop_optimizer: bool) -> Tree:
    for part in path:
        tree = tree[part] if isinstance(tree, dict) else tree[int(part)]
    return _without_optimizer(tree) if drop_optimizer else tree


def _without_optimizer(tree: Tree) -> Tree:
    if isinstance(tree, dict):
        names = [name for name in tree if name not in _roots.OPTIMIZER_NAMES]
        return {name: _without_optimizer(tree[name]) for name in names}
    if isinstance(tree, (list, tuple)):
        return list(map(_without_optimizer, tree))
    return tree
