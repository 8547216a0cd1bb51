"""Folders as transformers, diffusers and PEFT save them."""

import fnmatch
import functools
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from optax_ema_ext._io import _roots, _safetensors, _sources
from optax_ema_ext._io._safetensors import SUFFIX
from optax_ema_ext._io._sources import Box, Spec, Stream
from optax_ema_ext._tree._paths import Key

SHARD = re.compile(r"-(\d+)-of-(\d+)")
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_INDEX = f"*{SUFFIX}.index*.json"  # A variant goes after "index".
_PICKLED_MODELS = ("*pytorch_model*.bin", "adapter_model.bin")
_USUAL = (
    f"*model{SUFFIX}*", f"*model-*-of-*{SUFFIX}", f"*model.*{SUFFIX}", "*config.json",
    "tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt", "chat_template.*",
)  # fmt: skip
# What the trainer keeps, and the same weights in other formats, which would be stale.
_LEFT_OUT = (
    ".*", "trainer_state.json", "optimizer*", "latest", "zero_to_fp32.py",
    "runs", "logs", "wandb", "events.out.*", "pytorch_model_fsdp*", "*.distcp",
    "checkpoint-*", "*step*[0-9]", "ckpt*[0-9]", "epoch*[0-9]",
    "onnx", "openvino", "coreml", "*.h5", "*.msgpack", "*.onnx*", "*.ot", "*.gguf",
    "*.tflite", "*.index*.json", f"*{SUFFIX}", *(f"*{x}" for x in PICKLES),
)  # fmt: skip


def pickle_error(path: epath.Path) -> ValueError:
    return ValueError(
        f"{path} is a pickle, which can run code, so it is not opened. Convert it "
        "where torch is installed: model.save_pretrained(folder), or safetensors.torch."
        "save_file(torch.load(path, weights_only=True), 'model.safetensors')."
    )


def _listed(folder: epath.Path, *patterns: str) -> list[epath.Path]:
    paths = sorted(x for x in folder.iterdir() if not x.name.startswith("."))
    return [x for x in paths if any(fnmatch.fnmatch(x.name, p) for p in patterns)]


def _kept(folder: epath.Path) -> list[epath.Path]:
    return sorted(set(_listed(folder, "*")) - set(_listed(folder, *_LEFT_OUT)))


def _components(folder: epath.Path) -> list[epath.Path]:
    return [folder, *(x for x in _kept(folder) if x.is_dir())]


def is_checkpoint(path: epath.Path) -> bool:
    patterns = f"*{SUFFIX}", _INDEX
    return path.is_dir() and any(_listed(x, *patterns) for x in _components(path))


def has_own_weights(path: epath.Path) -> bool:
    """Whether the folder is a model itself, whatever checkpoints it also holds."""
    patterns = (
        "config.json",
        "adapter_config.json",
        "model_index.json",
        f"model{SUFFIX}",
    )
    return is_checkpoint(path) and bool(_listed(path, *patterns))


def holds_only_a_model(path: epath.Path, others: Iterable[epath.Path]) -> bool:
    """Whether all in a folder is a model's, or is in one of the `others` as well."""
    usual = _listed(path, *_USUAL)
    shared = {x.name for other in others if is_checkpoint(other) for x in _kept(other)}
    return is_checkpoint(path) and all(
        x in usual or x.name in shared or x.name == ".DS_Store" for x in path.iterdir()
    )


def _read_json(path: epath.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(
            f"{path} is not JSON ({error}). Restore it from a copy."
        ) from None


def _read_index(index: epath.Path) -> list[_safetensors.File]:
    """The shards that an index names, checked against it."""
    content = _read_json(index)
    places = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(places, dict) or not all(type(x) is str for x in places.values()):
        raise ValueError(
            f"{index} has no `weight_map` of files. Restore it from a copy."
        )
    files = {}
    for name in sorted(set(places.values())):
        if re.search(r"[/\\]", name) or not name.endswith(SUFFIX):
            raise ValueError(
                f"{index} names {name!r}, which is not a safetensors file in its own "
                "folder. Put the shards beside it."
            )
        files[name] = _safetensors.File(index.parent / name)
        if not files[name].path.exists():
            raise _missing(files[name].path)
    for name, place in places.items():
        if (name,) not in files[place].specs:
            raise files[place].damaged(f"it lacks {name!r}, which its index lists")
    return list(files.values())


def _missing(shard: epath.Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"The shard {shard} is missing. Copy it in, or leave that checkpoint out."
    )


def _require_siblings(path: epath.Path, shard: re.Match[str]) -> None:
    number, count = shard.groups()
    for n in range(1, int(count) + 1):
        name = path.name.replace(shard[0], f"-{n:0{len(number)}}-of-{count}")
        if not path.with_name(name).exists():
            raise _missing(path.with_name(name))


def _models(folder: epath.Path) -> dict[str, list[_safetensors.File]]:
    """The files of each model in one folder, by its name, such as "model.fp16"."""
    models: dict[str, list[_safetensors.File]] = {}
    for index in _listed(folder, _INDEX):
        name = index.name.replace(f"{SUFFIX}.index", "").removesuffix(".json")
        models[name] = _read_index(index)
    indexed = {file.path for files in models.values() for file in files}
    named = set(models)
    for path in _listed(folder, f"*{SUFFIX}"):
        name, shard = SHARD.sub("", path.stem), SHARD.search(path.name)
        if path in indexed or name.startswith("optimizer") or (shard and name in named):
            continue  # A shard that no index names is left over from an earlier save.
        if name in named:
            raise ValueError(
                f"{folder} holds both {path.name} and shards of that name. Remove "
                "whichever is left over from an earlier save."
            )
        models.setdefault(name, []).append(_safetensors.File(path))
        if shard:
            _require_siblings(path, shard)
    if not models and (pickles := _listed(folder, *_PICKLED_MODELS)):
        raise pickle_error(pickles[0])
    return models


class Folder(_sources.Checkpoint):
    """A model, an adapter, or a pipeline with a folder for each component.

    A path is an array's name, after its component's folder if it has one, and after
    its model's name if that folder holds several.
    """

    @functools.cached_property
    def _places(self) -> dict[Key, _safetensors.File]:
        places = {}
        for component in _components(self.path):
            models = _models(component)
            for name, files in models.items():
                prefix = (component.name,) * (component != self.path)
                prefix += (name,) * (len(models) > 1)
                for file in files:
                    for key in file.specs:
                        if places.setdefault(prefix + key, file) is not file:
                            raise file.damaged(f"another shard holds {key[0]!r} too")
        return places

    def _read_specs(self) -> Mapping[Key, Spec]:
        return {key: file.specs[key[-1:]] for key, file in self._places.items()}

    def read(self, key: Key, box: Box) -> np.ndarray:
        return self._places[key].read(key[-1:], box)

    def chunk(self, key: Key) -> tuple[int, ...]:
        return self._places[key].chunk(key[-1:])

    def metadata(self) -> dict[str, str]:
        return next(iter(self._places.values())).metadata()

    def files(self) -> list[epath.Path]:
        return [self.path, *{file.path for file in self._places.values()}]

    def write_like(
        self,
        folder: epath.Path,
        root: str | None,
        specs: Mapping[Key, Spec],
        pieces: Stream,
    ) -> None:
        source = self.path / (root or "").strip("/")
        if source not in _components(self.path):
            raise ValueError(
                f"The root {root!r} takes part of a model, which its config would not "
                f"describe. Write a file that ends in {SUFFIX}, or drop the root."
            )
        names: dict[_safetensors.File, dict[Key, str]] = {}
        for key, stored in _roots.within(self._places, root).items():
            names.setdefault(self._places[stored], {})[key] = stored[-1]
        layouts = [
            _safetensors.Layout(
                folder / file.path.relative_to(source), own, file.metadata()
            )
            for file, own in names.items()
        ]
        for path in [*_companions(source), *(file.path for file in names)]:
            (folder / path.relative_to(source)).parent.mkdir(
                parents=True, exist_ok=True
            )
        for path in _companions(source):
            shutil.copyfile(path, folder / path.relative_to(source))
        for component in {file.path.parent for file in names}:
            own = [
                x
                for x in layouts
                if x.path.parent == folder / component.relative_to(source)
            ]
            _describe(component, own, specs)
        _safetensors.write(layouts, specs, pieces)


def _companions(folder: epath.Path) -> Iterator[epath.Path]:
    """The configs, tokenizers and the like."""
    for path in _kept(folder):
        yield from _companions(path) if path.is_dir() else [path]


def _describe(
    component: epath.Path, layouts: list[_safetensors.Layout], specs: Mapping[Key, Spec]
) -> None:
    """Writes a component's indexes, and its config's dtype, for the new arrays."""
    folder = layouts[0].path.parent
    for index in _listed(component, _INDEX):
        content = _read_json(index)
        shards = [x for x in layouts if x.path.name in content["weight_map"].values()]
        size = sum(_safetensors.nbytes(specs[key]) for x in shards for key in x.names)
        content["metadata"] = (content.get("metadata") or {}) | {"total_size": size}
        (folder / index.name).write_text(json.dumps(content, indent=2) + "\n")
    dtypes = {specs[key].dtype for layout in layouts for key in layout.names}
    floats = [x.name for x in dtypes if jnp.issubdtype(x, jnp.floating)]
    before = {
        spec.dtype.name
        for layout in layouts
        for spec in _safetensors.File(component / layout.path.name).specs.values()
    }
    if (
        len(floats) == 1
        and not before >= {*floats}
        and (folder / "config.json").exists()
    ):
        # transformers loads in the config's dtype, and would round the weights again.
        config = _read_json(folder / "config.json")
        config |= {key: floats[0] for key in ("dtype", "torch_dtype") if key in config}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
