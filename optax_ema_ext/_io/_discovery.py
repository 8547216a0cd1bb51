"""Finds the checkpoints in a folder, their steps and their formats."""

import collections
import re
from collections.abc import Sequence

import orbax.checkpoint as ocp
from etils import epath

from optax_ema_ext._io import _hugging_face, _locations, _orbax, _safetensors, _sources

_IGNORED = re.compile(
    r"^(\.|(best|latest|last|final|tmp)(\b|_))|\.orbax-checkpoint-tmp"
    r"|\.(tmp|partial|unfinished|replaced)\b",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(?<!\d)(?<!\bfp)(?<!\bbf)(?<!_fp)(?<!_bf)\d+")  # Not "fp16".
_LABELLED = re.compile(r"(?:steps?|iter|iteration)[-_=]?(\d+)", re.IGNORECASE)
_PIPELINES = ("model_index.json", "modules.json")  # They have folders like "2_Dense".


def _pickles(path: epath.Path) -> list[epath.Path]:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    found = [x for x in files if x.suffix in _hugging_face.PICKLES]
    return sorted(found, key=lambda x: "model" not in x.name)


def is_checkpoint(path: epath.Path) -> bool:
    if not path.is_dir():
        return path.suffix == _safetensors.SUFFIX
    return _orbax.is_checkpoint(path) or _hugging_face.is_checkpoint(path)


def is_finished(path: epath.Path) -> bool:
    """In a bucket, Orbax writes under the final name, and adds a file at the end."""
    return not _locations.is_remote(path) or ocp.path.step.is_path_finalized(path)


def open_checkpoint(path: epath.Path) -> _sources.Checkpoint:
    """One checkpoint of any format. Nothing but names is read."""
    if not path.exists():
        raise FileNotFoundError(f"There is no folder or file {path}. Check the path.")
    if _orbax.is_checkpoint(path):
        return _orbax.Checkpoint(path)
    if _hugging_face.is_checkpoint(path):
        return _hugging_face.Folder(path)
    if pickles := _pickles(path):
        raise _hugging_face.pickle_error(pickles[0])
    if not path.is_dir():  # The hub's cache keeps its files under names with no suffix.
        return _safetensors.File(path)
    raise ValueError(
        f"{path} holds no finished snapshot or checkpoint. Expected an Orbax "
        "checkpoint, safetensors files, or a folder of those with step numbers in "
        "their names."
    )


def _stem(path: epath.Path) -> str:
    suffixes = (_safetensors.SUFFIX, *_hugging_face.PICKLES)
    return path.stem if path.suffix in suffixes else path.name


def _unclear(paths: Sequence[epath.Path], cause: str) -> ValueError:
    a, b = paths[0], paths[-1]
    return ValueError(
        f"The steps of {a.name!r} and {b.name!r} in {a.parent} are unclear: {cause}. "
        "Name the checkpoints that you want, in order; in Python, "
        "load({step: checkpoint, ...}) gives each its step."
    )


def steps_of(paths: Sequence[epath.Path]) -> list[int] | None:
    """The step in each name, if they are alike and it is clear which number it is."""
    names = list(map(_stem, paths))
    labelled = [_LABELLED.findall(name) for name in names]
    if len({_NUMBER.sub("#", name) for name in names}) > 1:
        return None
    if all(len(found) == 1 for found in labelled):
        return [int(found[0]) for found in labelled]
    columns = list(zip(*(map(int, _NUMBER.findall(x)) for x in names), strict=True))
    if len(columns) > 1:
        columns = [column for column in columns if len(set(column)) > 1]
    return list(columns[0]) if len(columns) == 1 else None


def numbered(folder: epath.Path) -> dict[int, epath.Path]:
    """The checkpoints in a folder, in order of step; none if it holds no such."""
    if not folder.is_dir():
        return {}
    paths = sorted(folder.iterdir())
    is_model = any(
        path.name in (*_PIPELINES, "_METADATA", "_CHECKPOINT_METADATA")
        for path in paths
    )
    families = collections.defaultdict(list)
    for path in paths:
        name = _stem(path)
        if _IGNORED.search(path.name) or _hugging_face.SHARD.search(name):
            continue
        if _NUMBER.search(name) and (not is_model or name.startswith("checkpoint-")):
            families[_NUMBER.sub("#", name), path.name[len(name) :]].append(path)
    # A family's member that is no checkpoint stays in it, so that it fails by name.
    found = [x for x in families.values() if any(map(is_checkpoint, x))]
    if not found and not is_checkpoint(folder):
        found = [x for x in families.values() if any(map(_pickles, x))][:1]
    if len(found) > 1:
        raise _unclear([found[0][0], found[1][0]], "they are named differently")
    if not found:
        return {}
    paths = [path for path in found[0] if is_finished(path)]
    steps = steps_of(paths) if paths else []
    if steps is None:
        raise _unclear(paths, "their names hold several numbers")
    by_step: dict[int, epath.Path] = {}
    for step, path in sorted(zip(steps, paths, strict=True)):
        if by_step.setdefault(step, path) != path:
            raise _unclear([by_step[step], path], f"both are {step}")
    return by_step


def checkpoints_in(path: epath.Path) -> dict[int, _sources.Checkpoint]:
    """The numbered checkpoints in a folder; or else the one that `path` is."""
    paths = numbered(path)
    for x in paths.values():
        if x.is_dir() and not is_checkpoint(x) and not _pickles(x):
            raise ValueError(
                f"{x} has no weights, as if its save were unfinished. Wait for that, "
                "or move it out of the folder."
            )
    paths = paths or {(steps_of([path]) or [1])[0]: path}
    return {step: open_checkpoint(x) for step, x in paths.items()}
