"""What each file in a model's folder is, which decides whether an output gets it."""

import re

from optax_ema_ext._io import _names
from optax_ema_ext._io._contents import FileKind
from optax_ema_ext._io._storage import Entry

PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_LARGEST_COMPANION = 10**8  # Bytes. A larger file is weights, whatever it is called.
_WEIGHTS = re.compile(
    r".*\.(safetensors|msgpack|npz|bin|pt|pth|ckpt|pkl|pickle|h5|hdf5|keras|pb|tflite"
    r"|onnx\w*|ot|gguf|ggml|distcp|eqx|nemo|mlmodel|pdparams|engine|pte)(\.data.*)?"
    r"|.*\.index.*\.json|latest|zero_to_fp32\.py"
)
# Such as class_counts.npz or value_head.pt, if they are too small to be the weights.
_SMALL_DATA = re.compile(r"(?!.*model).*\.(npz|pt|pth|pkl)")
_WEIGHTS_FOLDER = re.compile(
    r"onnx|openvino|coreml|pytorch_model_fsdp.*|global_step\d+"
)
_TRAINER = re.compile(
    r"train(er|ing)_state(\.json)?|(scheduler|scaler|sampler|rng_state|random_states"
    r"|training_args|dl_state_dict|dataloader|custom_checkpoint)(_\d+)?"
    r"\.(pt|pth|bin|pkl|safetensors)"
)
# A model cannot run without these, and their mean has no meaning.
STATISTICS = re.compile(r".*(norm_stats|normalizer_processor).*")
_UNRELATED = re.compile(r"\..*|events\.out\..*|runs|logs|wandb|(tmp-)?checkpoint-.*")
_STEP_FOLDER = re.compile(r"(.*[-_])?(steps?|ckpt|epochs?)[-_=]?\d.*|\d+")


def is_optimizers(name: str) -> bool:
    """Whether a file or a folder has the name of an optimizer's state."""
    stem = name.partition(".")[0].lower()
    return stem.startswith("optimizer") or bool(_names.OPTIMIZER.fullmatch(stem))


def of_file(name: str, size: int, model_size: int = 0) -> FileKind:
    """A file's kind. `model_size` is the bytes of the weights beside it, if known."""
    name = name.lower()
    if _UNRELATED.fullmatch(name):
        return FileKind.UNRELATED
    if is_optimizers(name):
        return FileKind.OPTIMIZER
    if _TRAINER.fullmatch(name):
        return FileKind.TRAINER
    if STATISTICS.fullmatch(name):
        return FileKind.COMPANION
    if size < model_size / 100 and _SMALL_DATA.fullmatch(name):
        return FileKind.COMPANION if name.endswith(".npz") else FileKind.SMALL_PICKLE
    if _WEIGHTS.fullmatch(name) or size > _LARGEST_COMPANION:
        return FileKind.WEIGHTS
    return FileKind.COMPANION


def of_folder(entry: Entry) -> FileKind:
    name = entry.path.name.lower()
    if _UNRELATED.fullmatch(name):
        return FileKind.UNRELATED
    if "adapter_config.json" in entry.children:  # A PEFT adapter may have any name.
        return FileKind.COMPANION
    if _WEIGHTS_FOLDER.fullmatch(name):
        return FileKind.WEIGHTS
    if _STEP_FOLDER.fullmatch(name) or ".orbax-checkpoint-tmp" in name:
        return FileKind.UNRELATED
    if is_optimizers(name):
        return FileKind.OPTIMIZER
    return FileKind.TRAINER if _TRAINER.fullmatch(name) else FileKind.COMPANION


def of_path(top: Entry, relative: str, model_size: int) -> FileKind:
    """The kind of a file at any depth. A folder's kind holds for all that is in it."""
    kind, entry = FileKind.COMPANION, top
    for name in relative.split("/"):
        entry = entry.children[name]
        if kind is FileKind.COMPANION and entry.is_dir:
            kind = of_folder(entry)
        elif kind is FileKind.COMPANION:
            kind = of_file(name, entry.size, model_size)
        elif kind is FileKind.TRAINER and is_optimizers(name):
            kind = FileKind.OPTIMIZER
    return kind
