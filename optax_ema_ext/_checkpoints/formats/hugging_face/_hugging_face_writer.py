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
        """Maps the path in this file to the path in the folder, for each kept leaf."""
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
    """The config with the dtype of the weights. A quantization config stays as is."""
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
      contents: What the output holds.
      parts: The template's weight files that the output has.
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
        self._folder = folder
        self._contents = contents
        self._parts = parts
        self._component = component
        self._documents = documents
        self._open_sinks: dict[str, _contents.Sink] = {}
        # For each array, the name of its file and its path in that file.
        self._targets: dict[Key, tuple[str, Key]] = {}
        self._elements_left: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()
        changed = {part.name: part for part in parts if not part.is_same(contents)}
        sizes = {name: part.file.entry.size for name, part in changed.items()}
        for name in contents.team.share(sizes):
            self._start(changed[name])
        self.wanted = list(self._targets)

    def _place(self, name: str) -> epath.Path:
        """Where a file of the template goes in the output."""
        return self._folder / name.removeprefix(self._component)

    def _start(self, part: Part) -> None:
        """Opens the sink of one weight file, and directs its arrays there."""
        kept = part.kept(self._contents)
        tree = _leaves.pruned(part.file.tree, kept)
        specs = {
            inner: self._contents.specs[key]
            for inner, key in kept.items()
            if key in self._contents.specs
        }
        file_contents = dataclasses.replace(self._contents, tree=tree, specs=specs)
        sink = part.file.create(self._place(part.name), file_contents, part.file)
        self._open_sinks[part.name] = sink
        self._targets |= {kept[inner]: (part.name, inner) for inner in sink.wanted}
        self._elements_left[part.name] = sum(math.prod(x.shape) for x in specs.values())

    def write(self, key: Key, box: Box, array: np.ndarray) -> None:
        name, inner = self._targets[key]
        self._open_sinks[name].write(inner, box, array)
        # A finished file goes to its bucket now, which frees the local disk. Process
        # 0's last file waits for `commit`, so that an unfinished output does not load.
        with self._lock:
            self._elements_left[name] -= array.size
            is_last_file = len(self._open_sinks) <= 1
            if self._elements_left[name] or is_last_file:
                return
            finished = self._open_sinks.pop(name)
        finished.commit()

    def _index(self, name: str, index: dict[str, Any]) -> dict[str, Any]:
        """The template's index, with only the kept arrays and their total size."""
        specs = {}
        for part in self._parts:
            if part.index_name == name:
                for inner, key in part.kept(self._contents).items():
                    specs[_names.parts(inner)] = self._contents.specs[key]
        total_size = sum(spec.nbytes for spec in specs.values())
        metadata = index.get("metadata") or {}
        weight_map = {
            array: file
            for array, file in index["weight_map"].items()
            if _names.parts([array]) in specs
        }
        return index | {
            "metadata": metadata | {"total_size": total_size},
            "weight_map": weight_map,
        }

    def finish(self) -> None:
        if self._contents.team.index > 0:  # Process 0 ends its files in `commit`.
            for sink in self._open_sinks.values():
                sink.commit()

    def commit(self) -> None:
        indexes = {part.index_name for part in self._parts}
        for name, old in self._documents.items():
            if name in indexes or self._contents.dtype is None:
                new = self._index(name, old)
            else:
                new = _with_dtype(old, self._contents.dtype)
            text = json.dumps(new, indent=2) + "\n"
            _storage.write(self._place(name), text.encode())
        for sink in self._open_sinks.values():
            sink.commit()
