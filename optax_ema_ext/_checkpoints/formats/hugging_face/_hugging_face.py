"""A model's folder, as transformers, diffusers and PEFT save it."""

import collections
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from etils import epath

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints.formats import _kinds, _unsupported
from optax_ema_ext._checkpoints.formats.hugging_face import _hugging_face_writer
from optax_ema_ext._checkpoints.formats.hugging_face._hugging_face_writer import Part
from optax_ema_ext._checkpoints.formats.single_files import _msgpack, _npz, _safetensors
from optax_ema_ext._checkpoints.storage import _concurrency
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
from optax_ema_ext._util._keys import Key, Tree

SHARD = re.compile(r"-(\d+)-of-(\d+)")
# A model with one of these files has a folder for each component.
PIPELINES = {"model_index.json", "modules.json"}
# If a folder has several of these formats, the first is used.
FILE_FORMATS = _safetensors.Safetensors, _msgpack.Msgpack, _npz.Npz

_CONFIGS = ("config.json", "adapter_config.json")


def components(
    entry: Entry, prefix: str = "", depth: int = 3
) -> Iterator[tuple[str, Entry]]:
    """The folder and the subfolders that may hold weights, with relative paths."""
    yield prefix, entry
    for name, child in entry.children.items():
        if depth and child.is_dir and _kinds.of_folder(child) is FileKind.COMPANION:
            yield from components(child, f"{prefix}{name}/", depth - 1)


def _weights(folder: Entry, suffix: str) -> list[str]:
    """The names of the weight files and indexes of one format."""
    return [
        name
        for name, x in folder.children.items()
        if re.search(rf"\{suffix}((\.\w+)?\.index.*\.json)?$", name, re.IGNORECASE)
        and not x.is_dir
        and _kinds.of_file(name, x.size) is FileKind.WEIGHTS
    ]


def model_of(file: str, suffix: str) -> str:
    """The name of the model that a weight file or an index belongs to."""
    name = file.replace(suffix, "").replace(".index", "").removesuffix(".json")
    return SHARD.sub("", name)


def without_variants(models: Collection[str]) -> list[str]:
    """As in transformers, a variant such as "model.fp16" yields to the default."""
    return sorted(name for name in models if name.rpartition(".")[0] not in models)


def _file_format(entry: Entry) -> Any:
    for kind in FILE_FORMATS:
        if any(_weights(x, kind.SUFFIX) for _, x in components(entry)):
            return kind


class Folder(Checkpoint):
    """A model, an adapter, or a pipeline with a folder for each component.

    A path is an array's name, after its component's folder if it has one, and after
    its model's name if that folder holds several.
    """

    @classmethod
    def recognises(cls, entry: Entry) -> bool:
        return _file_format(entry) is not None

    @once
    def is_weak_match(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return _file_format(self.entry).is_weak_match

    def is_named_as_a_model(self) -> bool:
        """Whether it is a model itself, whatever checkpoints it also holds."""
        names = {*_CONFIGS, "model_index.json", "model.safetensors"}
        return not names.isdisjoint(self.entry.children)

    def _shards(self, index: str, folder: Entry) -> list[str]:
        """The files that an index names."""
        places = self.read_json(index, {"weight_map": {str: str}})["weight_map"]
        if not places:
            raise self.damaged(f"{index} has no `weight_map`")
        names = sorted(set(map(str, places.values())))
        if outside := [name for name in names if re.search(r"[/\\]", name)]:
            raise Unreadable(
                self.path / index,
                f"names {outside[0]!r}, which is not a file in its own folder. Put the "
                "shards beside it.",
            )
        return names

    def _models(
        self, prefix: str, folder: Entry, suffix: str
    ) -> dict[str, tuple[list[str], str | None]]:
        """The files and the index of each model in one folder, by the model's name."""
        found, models = _weights(folder, suffix), {}
        files = {x: x[: -len(suffix)] for x in found if not x.endswith(".json")}
        for index in set(found) - set(files):
            name = model_of(index, suffix)
            # As in transformers, a single file wins over an index that was left over.
            if name not in files.values():
                models[name] = self._shards(prefix + index, folder), prefix + index
        indexed = {file for shards, _ in models.values() for file in shards}
        for file, stem in sorted(files.items(), key=lambda x: bool(SHARD.search(x[0]))):
            if file not in indexed:  # A shard that no index names may be left over too.
                models.setdefault(SHARD.sub("", stem), (_siblings(file), None))
        if not models and (
            pickles := [*filter(_vocabulary.PICKLED_MODEL.fullmatch, folder.children)]
        ):
            raise _unsupported.error(folder.path / pickles[0])
        return {name: models[name] for name in without_variants(models)}

    @once
    def _parts(self) -> list[Part]:
        kind, parts = _file_format(self.entry), []
        for prefix, folder in components(self.entry):
            models = self._models(prefix, folder, kind.SUFFIX)
            for name, (files, index) in models.items():
                key = (*prefix.split("/")[:-1], *[name] * (len(models) > 1))
                for file in files:
                    if file not in folder.children:
                        raise Unreadable(
                            folder.path / file,
                            "is missing. Copy that shard in, or leave its checkpoint "
                            "out.",
                        )
                    parts.append(
                        Part(prefix + file, kind(folder.children[file]), key, index)
                    )
        return parts

    def _read_tree(self) -> Tree:
        _concurrency.each(lambda part: part.file.tree, self._parts, 8)
        leaves = {}
        for part in self._parts:
            for inner, x in part.file.leaves.items():
                if (key := part.prefix + inner) in leaves:
                    raise part.file.damaged(
                        f"another shard holds {_keys.spell(inner)!r} too"
                    )
                leaves[key] = Stored(key, x.value, x.is_number)
        held = {
            (x.index_name, _names.parts(k)) for x in self._parts for k in x.file.leaves
        }
        for index in filter(None, {part.index_name for part in self._parts}):
            for name, file in self.read_json(index, dict)["weight_map"].items():
                if (index, _names.parts([name])) not in held:
                    raise self.damaged(f"{file} lacks {name!r}, which its index lists")
        return _keys.nest(leaves)

    def _list_files(self) -> Mapping[str, File]:
        used = {name for part in self._parts for name in (part.name, part.index_name)}
        size = sum(part.file.entry.size for part in self._parts)
        files = self.entry.files(
            lambda x: _kinds.of_folder(x) is not FileKind.UNRELATED
        )
        return {
            k: File(
                x, FileKind.STORE if k in used else _kinds.of_path(self.entry, k, size)
            )
            for k, x in files.items()
        }

    def component(self, contents: Contents) -> str:
        is_whole = contents.drop_in or contents.is_file
        root = () if is_whole else _names.parts([contents.root or ""])
        for prefix, _ in components(self.entry):
            if _names.parts([prefix]) == root:
                return prefix
        raise ValueError(
            f"The root {contents.root!r} takes part of a model, which its config would "
            "not describe. Write a file that ends in .safetensors, or drop the root."
        )

    def fates(self, contents: Contents) -> dict[str, Fate]:
        fates, component = super().fates(contents), self.component(contents)
        if contents.is_file:
            return fates
        for name, file in self.files.items():
            if file.kind is FileKind.STORE or not name.startswith(component):
                fates[name] = Fate.LEFT_OUT
        for part in filter(lambda x: x.kept(contents), self._parts):
            fates[part.name] = Fate.COPIED if part.is_same(contents) else Fate.WRITTEN
            if part.index_name:
                fates[part.index_name] = Fate.WRITTEN
            # transformers would round the weights to the dtype that the config names.
            config = part.name.removesuffix(part.file.path.name) + "config.json"
            is_cast = contents.dtype is not None and fates[part.name] is Fate.WRITTEN
            if is_cast and fates.get(config) is Fate.COPIED:
                fates[config] = Fate.WRITTEN
        return fates

    def sink(self, path: epath.Path, contents: Contents) -> Sink:
        written = [k for k, x in self.fates(contents).items() if x is Fate.WRITTEN]
        return _hugging_face_writer.Sink(
            path,
            contents,
            [part for part in self._parts if part.kept(contents)],
            self.component(contents),
            {
                name: self.read_json(name, dict)
                for name in written
                if name.endswith(".json")
            },
        )

    def names_in_one_file(self) -> Mapping[Key, Key] | None:
        """The default model keeps its own names, and a second copy of it is dropped."""
        sizes: collections.Counter[Key] = collections.Counter()
        for part in self._parts:
            sizes[part.prefix] += sum(
                math.prod(x.shape) for x in part.file.leaves.values()
            )
        named = [x.prefix for x in self._parts if len(x.prefix) > x.name.count("/")]
        defaults = {
            x[:-1]: x for x in named if _vocabulary.DEFAULT_MODEL.fullmatch(x[-1])
        }
        if not defaults:
            return None
        paths = {}
        for part in self._parts:
            prefix = part.prefix
            default = defaults.get(prefix[:-1]) if prefix in named else None
            if prefix == default:
                prefix = prefix[:-1]
            elif default and _is_a_second_copy(sizes[prefix], sizes[default]):
                continue
            paths |= {part.prefix + key: prefix + key for key in part.file.leaves}
        return paths

    def saved_at(self) -> SaveTime:
        return SaveTime(max(part.file.entry.time for part in self._parts), False)

    def settings(self) -> Mapping[str, Any]:
        found = collections.defaultdict(dict)
        for part in self._parts:
            for name, header in part.file.settings().items():
                found[f"{name} of {_keys.spell(part.prefix)}".removesuffix(" of ")] |= (
                    header
                )
        return found

    def metrics(self) -> Mapping[str, Any]:
        """Joins the Trainer's log rows for this step, of training and evaluation."""
        state = self.read_json("trainer_state.json", dict) or {}
        rows = self.expect(
            state.get("log_history") or [{}], [dict], "trainer_state.json"
        )
        step = state.get("global_step", rows[-1].get("step"))
        own = [row for row in rows if row.get("step") == step]
        return {k: x for row in own for k, x in row.items() if k != "step"}

    def provenance(self) -> Any:
        _ = self.tree
        return next(
            filter(None, (part.file.provenance() for part in self._parts)), None
        )

    def header(self) -> Mapping[str, str]:
        return self._parts[0].file.header()


def _is_a_second_copy(size: int, default_size: int) -> bool:
    """Two copies may differ by tied embeddings. A head or an adapter is far smaller."""
    return 2 / 3 <= size / max(default_size, 1) <= 3 / 2


def _siblings(name: str) -> list[str]:
    """All the shards of the model that this file is a shard of."""
    if not (shard := SHARD.search(name)):
        return [name]
    number, count = shard.groups()
    _limits.check("a model with a count of shards", int(count), _limits.ITEMS)
    return [
        name.replace(shard[0], f"-{n:0{len(number)}}-of-{count}")
        for n in range(1, int(count) + 1)
    ]
