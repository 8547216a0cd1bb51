"""Orbax checkpoints, v0 and v1: one tree, or a manager's step with its named items.

An item's `_METADATA` file lists its leaves, and each array is a zarr array. The arrays
are read here and not by Orbax, which opens every array anew for each call, decodes
whole chunks, and waits for every process.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from etils import epath

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints.formats import _kinds
from optax_ema_ext._checkpoints.formats.orbax import _orbax_writer
from optax_ema_ext._checkpoints.formats.orbax._orbax_writer import (
    COMMIT,
    EMPTY_NODES,
    INDEX,
    LIST_INDEX,
    METRICS,
    STEP_METADATA,
    Item,
)
from optax_ema_ext._checkpoints.formats.zarr import _zarr
from optax_ema_ext._checkpoints.storage import _buckets, _storage
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored import _limits, _names
from optax_ema_ext._checkpoints.stored._checkpoint import (
    Checkpoint,
    SaveTime,
    Unreadable,
)
from optax_ema_ext._checkpoints.stored._contents import (
    Contents,
    Fate,
    File,
    FileKind,
    Sink,
)
from optax_ema_ext._checkpoints.stored._leaves import Stored
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Key, Path, Tree

TEMPORARY = ".orbax-checkpoint-tmp"
METADATA_FILES = (
    rf"([^/]+/)?({INDEX}|{COMMIT}|_sharding|_strings\.json|orbax\.checkpoint"
    rf"|array_metadatas/process_\d+|{STEP_METADATA})|{METRICS}"
)
_METADATA_FILE = re.compile(METADATA_FILES)
_ROW = {
    "key_metadata": [{"key": str | int, "key_type": int}],
    "value_metadata": {"value_type": str, "skip_deserialize": bool},
}
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_LARGEST_NOTE = 2**16  # Bytes.


class Orbax(Checkpoint):
    """One tree, or a manager's step.

    A leaf's path starts with the name of its item, unless that name is `default`.
    """

    @classmethod
    def recognises(cls, entry: Entry) -> bool:
        return INDEX in entry.children or any(
            INDEX in child.children
            for name, child in entry.children.items()
            if TEMPORARY not in name
        )

    @once
    def _step_metadata(self) -> dict[str, Any]:
        return self.read_json(STEP_METADATA, dict) or {}

    def unfinished(self) -> str | None:
        """Why Orbax's manager would take this save for unfinished, if it would.

        A save to gs:// ends with the commit file. On a local disk a save ends with a
        rename, or else with that file or the time of the commit. Releases before 0.12.3
        write no such file there. Orbax cannot save to s3://, so a step there is a copy
        of a local step.
        """
        if COMMIT in self.entry.children:
            return None
        if _buckets.scheme(self.entry.path) == "gs":
            return f"it has no {COMMIT}"
        return self._under_way()

    def _under_way(self) -> str | None:
        """The reason to give if the metadata records a start but no commit."""
        has_started = self._step_metadata.get("init_timestamp_nsecs")
        has_ended = self._step_metadata.get("commit_timestamp_nsecs")
        if has_started and not has_ended:
            return f"it has neither {COMMIT} nor the time of a commit"
        return None

    @once
    def _items(self) -> list[Item]:
        if COMMIT not in self.entry.children and self._under_way():
            raise Unreadable(
                self.path,
                "has not been saved to the end. Wait for that, or leave it out.",
            )
        if INDEX in self.entry.children:
            return [self._item("", self.entry, ())]
        items = []
        for name, child in self.entry.children.items():
            if INDEX in child.children and TEMPORARY not in name:
                prefix = () if name == "default" else (name,)
                items.append(self._item(f"{name}/", child, prefix))
        return items

    def _item(self, folder: str, entry: Entry, prefix: Key) -> Item:
        """Reads the metadata of one item. See `Item` for `folder` and `prefix`."""
        index = self.read_json(folder + INDEX, {"tree_metadata": {str: _ROW}})
        if index.get("use_ocdbt") is None:
            index["use_ocdbt"] = _zarr.MANIFEST in entry.children
        store = _zarr.open_store(
            entry.path,
            "zarr3" if index.get("use_zarr3") else "zarr",
            ocdbt=index["use_ocdbt"],
            is_complete=bool(index.get("store_array_data_equal_to_fill_value")),
        )
        texts = self.read_json(f"{folder}_strings.json", dict)
        key_impls = self._key_impls(folder)
        leaves = {}
        for row in index["tree_metadata"].values():
            path = _path_of(row)
            key = tuple(map(str, path))
            name = ".".join(key)
            kind = row["value_metadata"]["value_type"]
            _limits.check_path(key)
            if folder and not key:  # A bare leaf needs a name, even that of `default`.
                prefix = (folder.removesuffix("/"),)
            if kind in EMPTY_NODES:
                leaves[path] = EMPTY_NODES[kind]()
                continue
            self._check_support(prefix + key, row["value_metadata"])
            if kind == "string":
                text = self.expect(_text(texts, name), str, "_strings.json")
                leaves[path] = Stored(prefix + key, text)
            else:
                leaves[path] = Stored(
                    prefix + key,
                    _zarr.Array(store, name),
                    is_number=kind == "scalar",
                    key_impl=key_impls.get(name),
                )
        return Item(folder, prefix, index, _names.build_tree(leaves))

    def _check_support(self, key: Key, value_metadata: Mapping[str, Any]) -> None:
        """Raises unless the leaf is a string, or is stored as a zarr array."""
        if value_metadata["skip_deserialize"]:
            raise Unreadable(
                self.path,
                "has an early Orbax format, with arrays in a msgpack file. Restore "
                "it, and save it again with ocp.StandardCheckpointer.",
            )
        kind = value_metadata["value_type"]
        if kind != "string" and kind not in _ARRAY_TYPES:
            raise Unreadable(
                self.path,
                f"holds {_keys.spell(key)!r} as {kind!r}, which is not "
                "supported: only its own TypeHandler can read it. Restore the "
                "checkpoint, and save it again with arrays, numbers and strings.",
            )

    def _key_impls(self, folder: str) -> dict[str, str | None]:
        """The generator of each typed PRNG key in an item, by the name of its array."""
        form = {"array_metadatas": [{"array_metadata": {"param_name": str}}]}
        metadata = self.read_json(f"{folder}array_metadatas/process_0", form) or {}
        key_impls = {}
        for row in metadata.get("array_metadatas", ()):
            array = row["array_metadata"]
            extension = array.get("ext_metadata") or {}
            key_impls[array["param_name"]] = extension.get("random_key_impl")
        return key_impls

    def _read_tree(self) -> Tree:
        named = {item.prefix[0]: item.tree for item in self._items if item.prefix}
        unnamed = next((item.tree for item in self._items if not item.prefix), {})
        if not named:
            return unnamed
        if isinstance(unnamed, list):
            unnamed = {str(n): x for n, x in enumerate(unnamed)}
        clashes = sorted(unnamed.keys() & named.keys())
        if clashes:
            raise Unreadable(
                self.path,
                f"has an item {clashes[0]!r}, and that name in its item `default` too. "
                "Pass the folder of one item in each checkpoint.",
            )
        return unnamed | named

    def settings(self) -> Mapping[str, Any]:
        return {"custom_metadata": self._step_metadata.get("custom_metadata")}

    def saved_at(self) -> SaveTime | None:
        nanoseconds = self._step_metadata.get("init_timestamp_nsecs")
        if isinstance(nanoseconds, int):
            return SaveTime(nanoseconds / 1e9, is_recorded=True)
        index = self.entry.find(self._items[0].folder + INDEX)
        return SaveTime(index.time, is_recorded=False) if index else None

    def side_files(self) -> Mapping[str, Entry]:
        if INDEX in self.entry.children:
            return {}
        # To list the items' own files too would take many requests in a bucket.
        files = self.entry.files(lambda folder: INDEX not in folder.children)
        return {name: x for name, x in files.items() if not x.is_dir}

    def metrics(self) -> Mapping[str, Any]:
        metrics = self.read_json(METRICS, object)
        if metrics:
            return metrics
        return self._step_metadata.get("metrics") or {}

    def provenance(self) -> Any:
        _ = self.tree  # Reading the tree raises `Unreadable` for any damage.
        for item in self._items:
            if item.provenance:
                return item.provenance
        return None

    def own_files(self) -> Collection[str]:
        if self.entry.children.keys().isdisjoint([INDEX, STEP_METADATA]):
            return ()  # What looks like its items may be the steps of a run.
        return _store_files(self.entry.files())

    def run_files(self, run: Entry | None) -> Mapping[str, Entry | None]:
        """Orbax's root metadata, and small notes such as the ID of the run's log."""
        folder = _storage.listing(self.path.parent / "metadata")
        names = folder.keys() & {"_ROOT_METADATA", "metadata"}
        files: dict[str, Entry | None] = {}
        if run:
            files |= {name: x for name, x in run.children.items() if _is_note(name, x)}
        if names:
            files[f"metadata/{COMMIT}"] = None
        for name in names:
            files[f"metadata/{name}"] = folder[name]
        return files

    def _list_files(self) -> Mapping[str, File]:
        files = self.entry.files()
        store = _store_files(files)

        def kind(name: str) -> FileKind:
            if name.startswith("metrics/") and METRICS in files:
                return FileKind.UNRELATED  # The metrics describe other weights.
            if name in store:
                return FileKind.STORE
            is_optimizers = _kinds.is_optimizers(name.partition("/")[0])
            return FileKind.OPTIMIZER if is_optimizers else FileKind.TRAINER

        return {name: File(x, kind(name)) for name, x in files.items()}

    def fates(self, contents: Contents) -> dict[str, Fate]:
        fates = super().fates(contents)
        if contents.drop_in:
            store = [k for k, x in self.files.items() if x.kind is FileKind.STORE]
            fates |= _orbax_writer.drop_in_fates(store, self._items, contents)
        return fates

    def sink(self, path: epath.Path, contents: Contents) -> Sink:
        if "[" in str(path) and any(x.key_impl for x in contents.leaves.values()):
            raise ValueError(
                "Under a path with '[' in it, Orbax would restore this checkpoint's "
                "PRNG keys as plain integers. Choose another output."
            )
        if contents.drop_in:
            fates = self.fates(contents)
            files = [name for name, fate in fates.items() if fate is not Fate.LEFT_OUT]
            return _orbax_writer.DropIn(
                path, contents, self._items, self._step_metadata, files
            )
        custom_metadata = self._step_metadata.get("custom_metadata")
        # The output takes its layout from the item that holds its first leaf.
        first = next(iter(contents.leaves.values()))
        item = next((x for x in self._items if first.key in x.keys), self._items[0])
        return _orbax_writer.Plain(path, contents, item.metadata, custom_metadata)


def _path_of(row: Mapping[str, Any]) -> Path:
    """The path in a row of `tree_metadata`, with an int for each index in a list."""
    return tuple(
        int(level["key"]) if level["key_type"] == LIST_INDEX else level["key"]
        for level in row["key_metadata"]
    )


def _store_files(names: Collection[str]) -> set[str]:
    """The files among `names` that hold the leaves or Orbax's metadata."""
    metadata = {name for name in names if _METADATA_FILE.fullmatch(name)}
    return metadata | _zarr.store_files(names)


def _is_note(name: str, entry: Entry) -> bool:
    """Whether an entry of a run's folder is a small file that describes the run."""
    is_small_file = not entry.is_dir and entry.size <= _LARGEST_NOTE
    return is_small_file and bool(_vocabulary.RUN_NOTE.fullmatch(name))


def _text(texts: Any, name: str) -> Any:
    """Looks a string up in the content of `_strings.json`. A missing one is None.

    Orbax uses a string's name as a JSON pointer, so "/" in the name makes a level.
    """
    for part in name.split("/"):
        texts = texts.get(part) if isinstance(texts, dict) else None
    return texts
