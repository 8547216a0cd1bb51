"""Levanter's checkpoints: zarr3 arrays in one OCDBT store, named by their paths.

`metadata.json` is written last and marks a finished checkpoint. `manifest.json` lists
the arrays.
"""

import datetime
import json
from collections.abc import Collection, Mapping
from typing import Any

from etils import epath

from optax_ema_ext._checkpoints.formats.zarr import _zarr, _zarr_writer
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import (
    Checkpoint,
    SaveTime,
    Unreadable,
)
from optax_ema_ext._checkpoints.stored._contents import (
    PROVENANCE,
    Contents,
    File,
    FileKind,
)
from optax_ema_ext._checkpoints.stored._leaves import Stored
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Tree

_METADATA = "metadata.json"
_MANIFEST = "manifest.json"


class Levanter(Checkpoint):
    """One step, such as `step-300/`."""

    @classmethod
    def recognises(cls, entry: Entry) -> bool:
        names = entry.children.keys()
        return _zarr.MANIFEST in names and bool(names & {_METADATA, _MANIFEST})

    def unfinished(self) -> str | None:
        return None if _METADATA in self.entry.children else f"it has no {_METADATA}"

    def _read_tree(self) -> Tree:
        if self.unfinished():
            raise Unreadable(
                self.path,
                "has not been saved to the end. Wait for that, or leave it out.",
            )
        listed = self._listed_arrays()
        store = _zarr.open_store(self.path, "zarr3", ocdbt=True, is_complete=False)
        leaves = {}
        for name in listed or _stored_arrays(store):
            key = tuple(name.split("/"))
            leaves[key] = Stored(key, _zarr.Array(store, name))
        return _keys.nest(leaves)

    def _listed_arrays(self) -> list[str]:
        """The names of the arrays that the manifest lists, if there is a manifest."""
        manifest = self.read_json(_MANIFEST, {"format_version": int})
        if not manifest:
            return []
        if manifest["format_version"] != 1:
            raise Unreadable(
                self.path,
                f"has Levanter's format {manifest['format_version']}, and this release "
                "reads format 1. Upgrade optax_ema_ext.",
            )
        self.expect(manifest, {"arrays": [{"path": str}]}, _MANIFEST)
        return [array["path"] for array in manifest["arrays"]]

    def provenance(self) -> Any:
        metadata = self.read_json(_METADATA, dict) or {}
        return metadata.get(PROVENANCE)

    def saved_at(self) -> SaveTime | None:
        metadata = self.read_json(_METADATA, dict) or {}
        try:
            time = datetime.datetime.fromisoformat(str(metadata.get("timestamp")))
            return SaveTime(time.timestamp(), is_recorded=True)
        except ValueError:
            return None

    def own_files(self) -> Collection[str]:
        return {_METADATA, _MANIFEST, *_zarr.store_files(self.entry.files())}

    def _list_files(self) -> Mapping[str, File]:
        store = self.own_files()
        files = {}
        for name, entry in self.entry.files().items():
            kind = FileKind.STORE if name in store else FileKind.COMPANION
            files[name] = File(entry, kind)
        return files

    def sink(self, path: epath.Path, contents: Contents) -> "_Sink":
        return _Sink(path, contents, self.read_json(_METADATA, dict))


def _stored_arrays(store: _zarr.Store) -> list[str]:
    """The names of the arrays in a store, from a listing of its keys."""
    keys = store.kvstore.list().result()
    descriptions = [key.decode() for key in keys if key.endswith(b"/zarr.json")]
    return [name.removesuffix("/zarr.json") for name in descriptions]


class _Sink(_zarr_writer.Writer):
    """Writes the arrays, then the manifest, and the template's metadata last."""

    def __init__(
        self, folder: epath.Path, contents: Contents, metadata: dict[str, Any]
    ) -> None:
        names = {k: x for k, x in contents.names("/").items() if k in contents.specs}
        super().__init__(folder, contents, names, driver="zarr3", ocdbt=True)
        # Levanter deletes a temporary checkpoint once it has saved a later one.
        self._metadata = metadata | {
            "is_temporary": False,
            PROVENANCE: contents.provenance,
        }

    def commit(self) -> None:
        super().commit()
        arrays = [
            {
                "path": self._names[key],
                "shape": spec.shape,
                "dtype": spec.dtype.name,
                "chunk_shape": self.layout[key],
            }
            for key, spec in self._contents.specs.items()
        ]
        manifest = {
            "format_version": 1,
            "array_driver": "zarr3",
            "kvstore_driver": "ocdbt",
            "arrays": arrays,
        }
        _storage.write(
            self._folder / _MANIFEST, json.dumps(manifest, indent=2).encode()
        )
        _storage.write(self._folder / _METADATA, json.dumps(self._metadata).encode())
