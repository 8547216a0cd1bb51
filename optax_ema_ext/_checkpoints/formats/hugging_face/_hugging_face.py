"""A model's folder, as transformers, diffusers and PEFT save it."""

import collections
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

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
_READS = 8  # The most files whose lists of arrays are read at once.


class _Model(NamedTuple):
    """The names of a model's weight files, and the path of its index if it has one."""

    files: list[str]
    index_name: str | None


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
    ending = re.compile(rf"\{suffix}((\.\w+)?\.index.*\.json)?$", re.IGNORECASE)
    names = []
    for name, entry in folder.children.items():
        is_candidate = ending.search(name) and not entry.is_dir
        if is_candidate and _kinds.of_file(name, entry.size) is FileKind.WEIGHTS:
            names.append(name)
    return names


def model_of(file: str, suffix: str) -> str:
    """The name of the model that a weight file or an index belongs to."""
    name = file.replace(suffix, "").replace(".index", "").removesuffix(".json")
    return SHARD.sub("", name)


def without_variants(models: Collection[str]) -> list[str]:
    """The sorted names, without a variant such as "model.fp16" if "model" is there.

    transformers prefers the default to a variant in the same way.
    """
    return sorted(name for name in models if name.rpartition(".")[0] not in models)


def _file_format(entry: Entry) -> Any:
    """The first of `FILE_FORMATS` in which any component has weights, or None."""
    for kind in FILE_FORMATS:
        if any(_weights(folder, kind.SUFFIX) for _, folder in components(entry)):
            return kind
    return None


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
        """Whether the folder is a model itself, whatever checkpoints it also holds."""
        names = {*_CONFIGS, "model_index.json", "model.safetensors"}
        return not names.isdisjoint(self.entry.children)

    def _shards(self, index: str, folder: Entry) -> list[str]:
        """The files that an index names."""
        places = self.read_json(index, {"weight_map": {str: str}})["weight_map"]
        if not places:
            raise self.damaged(f"{index} has no `weight_map`")
        names = sorted(set(map(str, places.values())))
        outside = [name for name in names if re.search(r"[/\\]", name)]
        if outside:
            raise Unreadable(
                self.path / index,
                f"names {outside[0]!r}, which is not a file in its own folder. Put the "
                "shards beside it.",
            )
        return names

    def _models(self, prefix: str, folder: Entry, suffix: str) -> dict[str, _Model]:
        """The models in one component's folder, by name."""
        names = _weights(folder, suffix)
        stems = {x: x[: -len(suffix)] for x in names if not x.endswith(".json")}
        models: dict[str, _Model] = {}
        for index in set(names) - set(stems):
            name = model_of(index, suffix)
            # As in transformers, a single file wins over an index that was left over.
            if name not in stems.values():
                shards = self._shards(prefix + index, folder)
                models[name] = _Model(shards, prefix + index)
        indexed = set()
        for model in models.values():
            indexed.update(model.files)
        # A shard that no index names may be left over too, so single files come first.
        for file in sorted(stems, key=_is_shard):
            if file not in indexed:
                name = SHARD.sub("", stems[file])
                models.setdefault(name, _Model(_siblings(file), index_name=None))
        if not models:
            _refuse_pickles(folder)
        return {name: models[name] for name in without_variants(models)}

    @once
    def _parts(self) -> list[Part]:
        """The weight files of every model in every component."""
        kind = _file_format(self.entry)
        parts = []
        for prefix, folder in components(self.entry):
            models = self._models(prefix, folder, kind.SUFFIX)
            folder_key = tuple(prefix.split("/")[:-1])
            for name, model in models.items():
                key = (*folder_key, name) if len(models) > 1 else folder_key
                for file in model.files:
                    weights = kind(_weight_file(folder, file))
                    parts.append(Part(prefix + file, weights, key, model.index_name))
        return parts

    def _read_tree(self) -> Tree:
        _concurrency.each(lambda part: part.file.tree, self._parts, _READS)
        leaves = {}
        for part in self._parts:
            for inner, leaf in part.file.leaves.items():
                key = part.prefix + inner
                if key in leaves:
                    raise part.file.damaged(
                        f"another shard holds {_keys.spell(inner)!r} too"
                    )
                leaves[key] = Stored(key, leaf.value, leaf.is_number)
        self._check_indexes()
        return _keys.nest(leaves)

    def _check_indexes(self) -> None:
        """Raises if an index lists an array that none of its shards holds."""
        held = set()
        for part in self._parts:
            for key in part.file.leaves:
                held.add((part.index_name, _names.parts(key)))
        for index in filter(None, {part.index_name for part in self._parts}):
            for name, file in self.read_json(index, dict)["weight_map"].items():
                if (index, _names.parts([name])) not in held:
                    raise self.damaged(f"{file} lacks {name!r}, which its index lists")

    def _list_files(self) -> Mapping[str, File]:
        used = {part.name for part in self._parts}
        indexes = {part.index_name for part in self._parts}
        model_size = sum(part.file.entry.size for part in self._parts)
        entries = self.entry.files(
            lambda folder: _kinds.of_folder(folder) is not FileKind.UNRELATED
        )
        files = {}
        for name, entry in entries.items():
            if name in used or name in indexes:
                kind = FileKind.STORE
            else:
                kind = _kinds.of_path(self.entry, name, model_size)
            files[name] = File(entry, kind)
        return files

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

    def _kept_parts(self, contents: Contents) -> list[Part]:
        """The weight files of which the output has at least one leaf."""
        return [part for part in self._parts if part.kept(contents)]

    def fates(self, contents: Contents) -> dict[str, Fate]:
        fates = super().fates(contents)
        component = self.component(contents)
        if contents.is_file:
            return fates
        for name, file in self.files.items():
            if file.kind is FileKind.STORE or not name.startswith(component):
                fates[name] = Fate.LEFT_OUT
        for part in self._kept_parts(contents):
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
        fates = self.fates(contents)
        parts = self._kept_parts(contents)
        component = self.component(contents)
        documents = {}
        for name, fate in fates.items():
            if fate is Fate.WRITTEN and name.endswith(".json"):
                documents[name] = self.read_json(name, dict)
        return _hugging_face_writer.Sink(path, contents, parts, component, documents)

    def names_in_one_file(self) -> Mapping[Key, Key] | None:
        """The default model keeps its own names, and a second copy of it is dropped."""
        # A prefix that is longer than the file's folder ends with the model's name.
        named = [x.prefix for x in self._parts if len(x.prefix) > x.name.count("/")]
        default_by_folder = {}
        for prefix in named:
            if _vocabulary.DEFAULT_MODEL.fullmatch(prefix[-1]):
                default_by_folder[prefix[:-1]] = prefix
        if not default_by_folder:
            return None
        paths = {}
        for part in self._parts:
            prefix = part.prefix
            default = default_by_folder.get(prefix[:-1]) if prefix in named else None
            if prefix == default:
                prefix = prefix[:-1]
            elif default and _vocabulary.SAME_MODEL.fullmatch(prefix[-1]):
                continue
            paths |= {part.prefix + key: prefix + key for key in part.file.leaves}
        return None if _have_a_clash(paths.values()) else paths

    def saved_at(self) -> SaveTime:
        latest = max(part.file.entry.time for part in self._parts)
        return SaveTime(latest, is_recorded=False)

    def settings(self) -> Mapping[str, Any]:
        settings = collections.defaultdict(dict)
        for part in self._parts:
            for name, values in part.file.settings().items():
                # A folder with one model has no prefix, and so the name stands alone.
                place = f"{name} of {_keys.spell(part.prefix)}".removesuffix(" of ")
                settings[place] |= values
        return settings

    def metrics(self) -> Mapping[str, Any]:
        """Joins the Trainer's log rows for this step, of training and evaluation."""
        state = self.read_json("trainer_state.json", dict) or {}
        rows = state.get("log_history") or [{}]
        self.expect(rows, [dict], "trainer_state.json")
        step = state.get("global_step", rows[-1].get("step"))
        metrics = {}
        for row in rows:
            if row.get("step") == step:
                metrics |= row
        metrics.pop("step", None)
        return metrics

    def provenance(self) -> Any:
        _ = self.tree  # Reading the tree raises `Unreadable` for any damage.
        for part in self._parts:
            provenance = part.file.provenance()
            if provenance:
                return provenance
        return None

    def header(self) -> Mapping[str, str]:
        return self._parts[0].file.header()


def _refuse_pickles(folder: Entry) -> None:
    """Raises if the folder holds a model as a pickle."""
    for name in folder.children:
        if _vocabulary.PICKLED_MODEL.fullmatch(name):
            raise _unsupported.error(folder.path / name)


def _weight_file(folder: Entry, name: str) -> Entry:
    """The entry of a file that a model needs. It raises if the file is missing."""
    if name not in folder.children:
        raise Unreadable(
            folder.path / name,
            "is missing. Copy that shard in, or leave its checkpoint out.",
        )
    return folder.children[name]


def _is_shard(name: str) -> bool:
    return bool(SHARD.search(name))


def _have_a_clash(paths: Collection[Key]) -> bool:
    """Whether two of these would have one name, or one would lie below another."""
    names = {_names.parts(path) for path in paths}
    return len(names) < len(paths) or not names.isdisjoint(_names.ancestors(names))


def _siblings(name: str) -> list[str]:
    """All the shards of the model that this file is a shard of."""
    shard = SHARD.search(name)
    if not shard:
        return [name]
    number, count = shard.groups()
    _limits.check("a model with a count of shards", int(count), _limits.ITEMS)
    digits = len(number)
    numbers = range(1, int(count) + 1)
    return [name.replace(shard[0], f"-{n:0{digits}}-of-{count}") for n in numbers]
