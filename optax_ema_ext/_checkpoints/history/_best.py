"""The file in a history that says where the run's best model is. It is a stored format.

It also lists all that a follower has written for that, so that nothing else is deleted.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from optax_ema_ext._checkpoints.history._manifest import Manifest
from optax_ema_ext._checkpoints.storage import _concurrency, _failures, _storage
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored import _checkpoint

FORMAT = 1
NAME = "best.json"
Files = Mapping[str, str]  # A fingerprint of each file of an output, by relative path.

_SAMPLE = 2**16  # The bytes at each end of a file that go into its fingerprint.
_MODEL_FORM = {
    "path": str,
    "step": int,
    "name": str,
    "score": str,
    "label": str,
    "inputs": str,
    "step_hash": str | None,
    "token": str,
    "files": {str: str},
}
_FORM = {"output": str, "mode": str, "stale": {str: {str: str}}, "scratch": [str]}


class Model(NamedTuple):
    """A candidate that was scored, and is kept.

    Attributes:
      path: Where it is.
      step: Its last step.
      name: Its name, such as "last=4".
      score: Its score.
      label: The name under which the score was read.
      inputs: The hash by which the record knows it.
      step_hash: The history's hash of the weights at its last step.
      token: Makes its name unique, where it cannot be at the output itself.
      files: What it consists of.
    """

    path: epath.Path
    step: int
    name: str
    score: float
    label: str
    inputs: str
    step_hash: str | None
    token: str
    files: Files

    def is_at(self, path: epath.Path) -> bool:
        """Whether all its files are at `path` unchanged. Others may have been added."""
        return self.files.items() <= files_at(path).items()

    def is_intact(self) -> bool:
        """Whether its files are still unchanged at the path that is recorded."""
        return self.is_at(self.path)


class Kept(NamedTuple):
    """What the file holds.

    Attributes:
      output: Where the follower was told to put the best model.
      mode: Whether the best score is the "min" or the "max".
      best: The best model so far.
      challenger: A better one. It takes over once its score is in the record.
      stale: Earlier bests. Each is deleted only if it holds nothing but these files.
      scratch: Paths with a token of a follower's, to delete unless they hold the best.
    """

    output: epath.Path
    mode: str
    best: Model | None = None
    challenger: Model | None = None
    stale: Mapping[epath.Path, Files] = {}
    scratch: Sequence[epath.Path] = ()


def files_at(path: epath.Path) -> dict[str, str]:
    """The fingerprint of each file at `path` now. An output of one file is named ""."""
    entry = _storage.look_up(path)
    if entry is None:
        return {}
    files = entry.files() if entry.is_dir else {"": entry}
    names = [name for name in files if not name.endswith(".DS_Store")]
    fingerprints = _concurrency.each(lambda name: _fingerprint(files[name]), names)
    return dict(zip(names, fingerprints, strict=True))


def _fingerprint(file: Entry) -> str:
    """A file's size, and a checksum of its two ends.

    The ends hold the provenance, which tells two outputs apart. A msgpack file has no
    provenance, so all of it is read.
    """
    if file.version is None:
        return "a broken link"
    if file.size <= 2 * _SAMPLE or file.path.suffix.lower() == ".msgpack":
        offsets = range(0, file.size, _storage.STEP)
        spans = [(x, min(_storage.STEP, file.size - x)) for x in offsets]
    else:
        spans = [(0, _SAMPLE), (file.size - _SAMPLE, _SAMPLE)]
    checksum = 0
    for offset, size in spans:
        try:
            checksum = zlib.crc32(file.read(offset, size)().data, checksum)
        except (ValueError, EOFError) as error:  # TensorStore raises the first.
            cause = _failures.cause(error)
            raise OSError(f"Could not read {file.path}. {cause}") from error
    return f"{file.size}-{checksum:08x}"


def encode(kept: Kept, history: epath.Path) -> bytes:
    """The bytes of best.json. Paths in the history are relative, so it can move."""

    def spelled(path: epath.Path) -> str:
        return str(path).removeprefix(f"{history}/")

    def fields_of(model: Model | None) -> dict[str, Any] | None:
        if model is None:
            return None
        return model._asdict() | {
            "path": spelled(model.path),
            "score": repr(model.score),
        }

    fields = {
        "format": FORMAT,
        "output": spelled(kept.output),
        "mode": kept.mode,
        "best": fields_of(kept.best),
        "challenger": fields_of(kept.challenger),
        "stale": {spelled(path): files for path, files in kept.stale.items()},
        "scratch": list(map(spelled, kept.scratch)),
    }
    return json.dumps(fields).encode()


def decode(data: bytes, history: epath.Path) -> Kept:
    """What the bytes of best.json hold. It raises if they are damaged, or too new."""
    try:
        fields = json.loads(data)
        if fields["format"] <= FORMAT:
            return _from_fields(fields, history)
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            f"{history / NAME} is damaged. Restore it from a copy. Or delete it, and "
            "move the best model so far out of the way."
        ) from None
    raise ValueError(f"A later release wrote {history / NAME}. Upgrade optax_ema_ext.")


def _from_fields(fields: dict[str, Any], history: epath.Path) -> Kept:
    """Reads decoded JSON. A bare ValueError means that it has the wrong form."""

    def located(text: str) -> epath.Path:
        is_absolute = text.startswith("/") or _storage.is_remote(text)
        return epath.Path(text) if is_absolute else history / text

    def model_of(stored: Any) -> Model | None:
        if stored is None:
            return None
        if not _checkpoint.has_form(stored, _MODEL_FORM):
            raise ValueError
        model = Model(**stored)
        return model._replace(path=located(stored["path"]), score=float(model.score))

    if not _checkpoint.has_form(fields, _FORM):
        raise ValueError
    return Kept(
        located(fields["output"]),
        fields["mode"],
        model_of(fields["best"]),
        model_of(fields["challenger"]),
        {located(path): files for path, files in fields["stale"].items()},
        tuple(map(located, fields["scratch"])),
    )


def model_in(history: epath.Path) -> Model | None:
    """The best model that this history's followers have kept, if they have."""
    data = _storage.read_if_there(history / NAME)
    return None if data is None else decode(data, history).best


def describe(model: Model, manifest: Manifest) -> str:
    """Says where the best model is, what it is, and whether its step is abandoned."""
    text = (
        f"The best model is at {model.path}. It is {model.name} at step {model.step}, "
        f"with the {model.label} {model.score:.7g}."
    )
    if not manifest.is_live(model.step, model.step_hash):
        text += " It comes from a branch that the trainer has abandoned."
    return text
