"""Writes the weight files of a model's folder, with their indexes and configs."""

import collections
import dataclasses
import json
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from optax_ema_ext._checkpoints.formats.single_files._file import SingleFile
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.stored import _contents, _leaves, _names
from optax_ema_ext._checkpoints.stored._contents import Contents
from optax_ema_ext._checkpoints.stored._regions import Box
from optax_ema_ext._util._keys import Key


class Part(NamedTuple):
    """One weight file of a folder.

    Attributes:
      name: Its path in the folder.
      file: The file.
      prefix: What the folder adds to the paths of its leaves.
      index_name: The path of the index that lists it, if one does.
    """

    name: str
    file: SingleFile
    prefix: Key
    index_name: str | None

    def kept(self, contents: Contents) -> dict[Key, Key]:
        """Maps the paths in this file that the output has to those in the folder."""
        paths = {key: self.prefix + key for key in self.file.leaves}
        return {key: path for key, path in paths.items() if path in contents.leaves}

    def is_same(self, contents: Contents) -> bool:
        """Whether the output can have a plain copy of this file."""
        kept = self.kept(contents).values()
        return (
            len(kept) == len(self.file.leaves)
            and all(key in contents.unchanged for key in kept)
            and not self.file.provenance()  # That would describe an earlier output.
        )


def _with_dtype(config: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """The config with the dtype of the weights. That of quantized ones stays."""
    new = dict(config)
    for name, value in config.items():
        if name in ("dtype", "torch_dtype"):
            new[name] = dtype.name
        elif isinstance(value, dict) and "quant" not in name:
            new[name] = _with_dtype(value, dtype)
    return new


class Sink(_contents.Sink):
    """Passes each array to the sink of its file. Processes share out whole files.

    Args:
      folder: The output.
      contents: What it holds.
      parts: The template's weight files that it has.
      component: The template's subfolder that becomes the output.
      documents: The template's indexes and configs to bring up to date, by path.
    """

    def __init__(
        self,
        folder: epath.Path,
        contents: Contents,
        parts: Sequence[Part],
        component: str,
        documents: Mapping[str, dict[str, Any]],
    ) -> None:
        self._contents, self._parts = contents, parts
        self._documents = documents
        self._place = lambda name: folder / name.removeprefix(component)
        self._open: dict[str, _contents.Sink] = {}
        self._targets: dict[Key, tuple[str, Key]] = {}
        self._left: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()
        new = {part.name: part for part in parts if not part.is_same(contents)}
        for name in contents.team.share({k: x.file.entry.size for k, x in new.items()}):
            self._start(new[name])
        self.wanted = list(self._targets)

    def _start(self, part: Part) -> None:
        contents, kept = self._contents, part.kept(self._contents)
        own = dataclasses.replace(
            contents,
            tree=_leaves.pruned(part.file.tree, kept),
            specs={
                k: contents.specs[x] for k, x in kept.items() if x in contents.specs
            },
        )
        sink = self._open[part.name] = part.file.create(
            self._place(part.name), own, part.file
        )
        self._targets |= {kept[key]: (part.name, key) for key in sink.wanted}
        self._left[part.name] = sum(math.prod(x.shape) for x in own.specs.values())

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        name, inner = self._targets[key]
        self._open[name].write(inner, box, array)
        # A finished file goes to its bucket now, which frees the local disk. Process
        # 0's last one waits for `commit`, so that an unfinished output does not load.
        with self._lock:
            self._left[name] -= array.size
            is_done = not self._left[name] and len(self._open) > 1
            finished = self._open.pop(name) if is_done else None
        if finished:
            finished.commit()

    def _index(self, name: str, index: dict[str, Any]) -> dict[str, Any]:
        kept = {
            _names.parts(inner): self._contents.specs[key]
            for part in self._parts
            if part.index_name == name
            for inner, key in part.kept(self._contents).items()
        }
        size = sum(spec.nbytes for spec in kept.values())
        places = index["weight_map"].items()
        return index | {
            "metadata": (index.get("metadata") or {}) | {"total_size": size},
            "weight_map": {k: x for k, x in places if _names.parts([k]) in kept},
        }

    def finish(self) -> None:
        for sink in self._open.values() if self._contents.team.index else ():
            sink.commit()

    def commit(self) -> None:
        indexes = {part.index_name for part in self._parts}
        for name, old in self._documents.items():
            if name in indexes or self._contents.dtype is None:
                new = self._index(name, old)
            else:
                new = _with_dtype(old, self._contents.dtype)
            _storage.write(self._place(name), f"{json.dumps(new, indent=2)}\n".encode())
        for sink in self._open.values():
            sink.commit()
