"""What each file in a model's folder is, which decides whether an output gets it."""

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._contents import FileKind

_LARGEST_COMPANION = 10**8  # Bytes. A larger file is weights, whatever it is called.


def is_optimizers(name: str) -> bool:
    """Whether a file or a folder has the name of an optimizer's state."""
    name = name.lower()
    stem = name.partition(".")[0]
    if _vocabulary.TEXT_FILE.fullmatch(name):  # Such as "modeling_opt.py".
        return stem.startswith("optimizer") and name.endswith(".json")
    return stem.startswith("optimizer") or bool(_vocabulary.OPTIMIZER.fullmatch(stem))


def of_file(name: str, size: int, model_size: int = 0) -> FileKind:
    """A file's kind. `model_size` is the bytes of the weights beside it, if known."""
    name = name.lower()
    if _vocabulary.UNRELATED_FILE.fullmatch(name):
        return FileKind.UNRELATED
    if is_optimizers(name):
        return FileKind.OPTIMIZER
    if _vocabulary.TRAINER_FILE.fullmatch(name):
        return FileKind.TRAINER
    if _vocabulary.STATISTICS_FILE.fullmatch(name):
        return FileKind.COMPANION
    is_tiny_beside_the_model = size < model_size / 100
    if is_tiny_beside_the_model and _vocabulary.SMALL_DATA_FILE.fullmatch(name):
        return FileKind.COMPANION if name.endswith(".npz") else FileKind.SMALL_PICKLE
    if _vocabulary.WEIGHTS_FILE.fullmatch(name) or size > _LARGEST_COMPANION:
        return FileKind.WEIGHTS
    return FileKind.COMPANION


def of_folder(entry: Entry) -> FileKind:
    """A subfolder's kind. The files in a companion folder each have their own kind."""
    name = entry.path.name.lower()
    if _vocabulary.UNRELATED_FILE.fullmatch(name):
        return FileKind.UNRELATED
    if "adapter_config.json" in entry.children:  # A PEFT adapter may have any name.
        return FileKind.COMPANION
    if _vocabulary.WEIGHTS_FOLDER.fullmatch(name):
        return FileKind.WEIGHTS
    if _vocabulary.STEP_FOLDER.fullmatch(name) or ".orbax-checkpoint-tmp" in name:
        return FileKind.UNRELATED
    if is_optimizers(name):
        return FileKind.OPTIMIZER
    if _vocabulary.TRAINER_FILE.fullmatch(name):
        return FileKind.TRAINER
    return FileKind.COMPANION


def of_path(top: Entry, relative: str, model_size: int) -> FileKind:
    """The kind of a file at any depth. A folder's kind holds for all that is in it."""
    kind = FileKind.COMPANION
    entry = top
    for name in relative.split("/"):
        entry = entry.children[name]
        if kind is FileKind.COMPANION and entry.is_dir:
            kind = of_folder(entry)
        elif kind is FileKind.COMPANION:
            kind = of_file(name, entry.size, model_size)
        elif kind is FileKind.TRAINER and is_optimizers(name):
            kind = FileKind.OPTIMIZER
    return kind
