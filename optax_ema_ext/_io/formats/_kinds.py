"""What each file in a model's folder is, which decides whether an output gets it."""

import enum
import re

from optax_ema_ext._io._storage import Entry


class Role(enum.Enum):
    COMPANION = "A config, a tokenizer or the like. Every output gets it."
    TRAINER = "The trainer's state. A drop-in output gets it."
    WEIGHTS = "Weights, or their index. They are averaged or left out, never copied."
    UNRELATED = "Hidden files, logs and other checkpoints. They are ignored."


PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_LARGEST_COMPANION = 10**8  # Bytes. A larger file is weights, whatever it is called.
_WEIGHTS = re.compile(
    r".*\.(safetensors|msgpack|npz|bin|pt|pth|ckpt|pkl|pickle|h5|hdf5|keras|pb|tflite"
    r"|onnx\w*|ot|gguf|ggml|distcp|eqx|nemo|mlmodel|pdparams|engine|pte)(\.data.*)?"
    r"|.*\.index.*\.json|latest|zero_to_fp32\.py"
)
# Such as norm_stats.npz or dataloader.pt, if they are too small to be the weights.
_SMALL_DATA = re.compile(r"(?!.*model).*\.(npz|pt|pth|pkl)")
_WEIGHTS_FOLDER = re.compile(
    r"onnx|openvino|coreml|pytorch_model_fsdp.*|global_step\d+"
)
_TRAINER = re.compile(
    r"optimizer.*|trainer_state\.json|(scheduler|scaler|sampler|rng_state|random_states"
    r"|training_args|dl_state_dict|custom_checkpoint)(_\d+)?\.(pt|pth|bin|pkl)"
)
_UNRELATED = re.compile(r"\..*|events\.out\..*|runs|logs|wandb|(tmp-)?checkpoint-.*")
_STEP_FOLDER = re.compile(r"(.*step|ckpt|epoch).*\d|\d+")


def of_file(name: str, size: int, model_size: int = 0) -> Role:
    """A file's role. `model_size` is the bytes of the weights beside it, if known."""
    name = name.lower()
    if _UNRELATED.fullmatch(name):
        return Role.UNRELATED
    if _TRAINER.fullmatch(name):
        return Role.TRAINER
    if size < model_size / 100 and _SMALL_DATA.fullmatch(name):
        return Role.COMPANION if name.endswith(".npz") else Role.TRAINER
    if _WEIGHTS.fullmatch(name) or size > _LARGEST_COMPANION:
        return Role.WEIGHTS
    return Role.COMPANION


def of_folder(entry: Entry) -> Role:
    name = entry.path.name.lower()
    if _UNRELATED.fullmatch(name):
        return Role.UNRELATED
    if "adapter_config.json" in entry.children:  # A PEFT adapter may have any name.
        return Role.COMPANION
    if _WEIGHTS_FOLDER.fullmatch(name):
        return Role.WEIGHTS
    if _STEP_FOLDER.fullmatch(name) or ".orbax-checkpoint-tmp" in name:
        return Role.UNRELATED
    return Role.TRAINER if _TRAINER.fullmatch(name) else Role.COMPANION
