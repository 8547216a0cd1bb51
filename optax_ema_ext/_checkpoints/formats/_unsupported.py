"""Says why something that looks like a checkpoint cannot be read."""

import pathlib
from collections.abc import Iterable

from etils import epath

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints.formats import _kinds
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._checkpoints.stored._contents import Contents, FileKind, Sink
from optax_ema_ext._util._keys import Tree

_CONVERT = "Load it with its own library, and save it with Orbax or as safetensors."
_FORMATS = {
    ".eqx": "an Equinox file",
    ".h5": "an HDF5 file",
    ".hdf5": "an HDF5 file",
    ".keras": "a Keras file",
    ".distcp": "a PyTorch distributed checkpoint",
    ".gguf": "a GGUF file",
    ".onnx": "an ONNX file",
}
SUFFIXES = (*_vocabulary.PICKLE_SUFFIXES, *_FORMATS)
_EARLY_ORBAX = {"checkpoint", "manifest.ocdbt", "_sharding"}
_LATER_ORBAX = {"_METADATA", "_CHECKPOINT_METADATA"}


def _foreign(names: Iterable[str]) -> list[str]:
    """The files that hold weights in another format, likeliest first."""
    candidates = [name for name in names if name.lower().endswith(SUFFIXES)]
    weights = [x for x in candidates if _kinds.of_file(x, 0) is FileKind.WEIGHTS]
    return sorted(weights, key=lambda name: "model" not in name)


def error(path: epath.Path, names: Iterable[str] = ()) -> Unreadable:
    """The error for a file, or for a folder that holds files of these names."""
    foreign = _foreign(names)
    file = path / foreign[0] if foreign else path
    suffix = pathlib.PurePath(file.name).suffix.lower()
    if suffix in _vocabulary.PICKLE_SUFFIXES:
        return Unreadable(
            file,
            "is a pickle, which can run code, so it is not opened. Convert it where "
            "torch is installed: model.save_pretrained(folder), or safetensors.torch."
            "save_file(torch.load(path, weights_only=True), 'model.safetensors').",
        )
    if suffix in _FORMATS:
        return Unreadable(
            file, f"is {_FORMATS[suffix]}, which is not supported. {_CONVERT}"
        )
    return Unreadable(
        path,
        "has no weights that can be read: it holds no finished snapshot or checkpoint. "
        "Expected Orbax, Levanter, safetensors, .npz or Flax msgpack, or a folder of "
        "those with steps in their names. If a save is under way, wait for it or move "
        "it out of the folder.",
    )


def _is_early_orbax(entry: Entry) -> bool:
    """Whether the folder or its subfolders hold Orbax's files, but no metadata."""
    subfolders = [child for child in entry.children.values() if child.is_dir]
    names = set()
    for folder in (entry, *subfolders):
        names.update(name for name, file in folder.children.items() if not file.is_dir)
    return bool(names & _EARLY_ORBAX) and names.isdisjoint(_LATER_ORBAX)


def _is_early_levanter(entry: Entry) -> bool:
    """Whether the folder has Levanter's metadata, and a subfolder for each array."""
    return "metadata.json" in entry.children and any(
        name.endswith((".zarray", "zarr.json")) for name in entry.files()
    )


class Unsupported(Checkpoint):
    """Stands for an unreadable checkpoint in a run, and fails only if it is used."""

    @classmethod
    def recognises(cls, entry: Entry) -> bool:
        """Whether the entry is known as another format, and not just unknown."""
        is_foreign = bool(_foreign([entry.path.name, *entry.children]))
        return is_foreign or _is_early_orbax(entry) or _is_early_levanter(entry)

    def _read_tree(self) -> Tree:
        if _is_early_orbax(self.entry) and not _foreign(self.entry.children):
            raise Unreadable(
                self.path,
                "has no _METADATA file, so it is from an early Orbax, which is not "
                "supported. Restore it, and save it again with "
                "ocp.StandardCheckpointer.",
            )
        if _is_early_levanter(self.entry):
            raise Unreadable(
                self.path,
                "is from a Levanter before OCDBT, which is not supported. Load it with "
                "Levanter, and save it again.",
            )
        inner = [x for x in self.entry.children if _vocabulary.RUN_FOLDER.fullmatch(x)]
        if inner and not _foreign(self.entry.children):
            raise Unreadable(
                self.path,
                f"holds no steps itself. Did you mean {self.path / inner[0]}?",
            )
        raise error(self.path, self.entry.children)

    def sink(self, path: epath.Path, contents: Contents) -> Sink:
        raise error(self.path, self.entry.children)
