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

_METADATA, _MANIFEST = "metadata.json", "manifest.json"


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
        manifest = self.read_json(_MANIFEST, {"format_version": int})
        manifest = manifest or {"format_version": 1, "arrays": []}
        if manifest["format_version"] != 1:
            raise Unreadable(
                self.path,
                f"has Levanter's format {manifest['format_version']}, and this release "
                "reads format 1. Upgrade optax_ema_ext.",
            )
        self.expect(manifest, {"arrays": [{"path": str}]}, _MANIFEST)
        store = _zarr.open_store(self.path, "zarr3", ocdbt=True, is_complete=False)
        names = [x["path"] for x in manifest["arrays"]] or [
            key.decode().removesuffix("/zarr.json")
            for key in store.kvstore.list().result()
            if key.endswith(b"/zarr.json")
        ]
        leaves = {}
        for name in names:
            key = tuple(name.split("/"))
            leaves[key] = Stored(key, _zarr.Array(store, name))
        return _keys.nest(leaves)

    def provenance(self) -> Any:
        return (self.read_json(_METADATA, dict) or {}).get(PROVENANCE)

    def saved_at(self) -> SaveTime | None:
        text = (self.read_json(_METADATA, dict) or {}).get("timestamp")
        try:
            return SaveTime(
                datetime.datetime.fromisoformat(str(text)).timestamp(), True
            )
        except ValueError:
            return None

    def own_files(self) -> Collection[str]:
        return {_METADATA, _MANIFEST, *_zarr.store_files(self.entry.files())}

    def _list_files(self) -> Mapping[str, File]:
        own = self.own_files()
        return {
            name: File(x, FileKind.STORE if name in own else FileKind.COMPANION)
            for name, x in self.entry.files().items()
        }

    def sink(self, path: epath.Path, contents: Contents) -> "_Sink":
        return _Sink(path, contents, self.read_json(_METADATA, dict))


class _Sink(_zarr_writer.Writer):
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
