"""Whether the last step has all that an output needs, as the step before it does."""

import json
import re

from optax_ema_ext._checkpoints.formats import _kinds
from optax_ema_ext._checkpoints.formats.hugging_face import _hugging_face
from optax_ema_ext._checkpoints.rules import _discovery
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._checkpoints.stored._contents import Contents, Fate, FileKind
from optax_ema_ext._util import _messages


def _needs(checkpoint: Checkpoint, contents: Contents) -> dict[str, str]:
    """The files and items that an output would take, by their names without numbers."""
    names = []
    for name, file in checkpoint.files.items():
        if file.kind is not FileKind.STORE:
            names += [name] * (contents.fate(name, file.kind) is Fate.COPIED)
        elif ".index" in name:
            names.append(name)
        elif contents.drop_in and name.endswith("/_METADATA"):
            is_wanted = contents.optimizer or not _kinds.is_optimizers(
                name.split("/")[0]
            )
            names += [name.removesuffix("_METADATA")] * is_wanted
    return {re.sub(r"\d+", "", name): name for name in names}


def _is_whole(file: Entry) -> bool:
    """Whether a file ends as JSON or a zip file must, if it starts as one does."""
    if file.is_dir or not file.size:
        return file.is_dir
    head, size = file.head(2), min(file.size, 2**10)
    tail = file.read(file.size - size, size)().tobytes()
    if head == b"PK":  # As torch.save writes.
        return b"PK\x05\x06" in tail
    try:
        if head[:1] in b"{[" and file.size < 2**26:
            json.loads(file.read_bytes())
    except ValueError:
        return False
    return True


def _cut_short(last: Checkpoint, previous: Checkpoint, contents: Contents) -> list[str]:
    """The files to copy that are not whole, although those of the step before are."""
    names = [
        name
        for name, fate in last.fates(contents).items()
        if fate is Fate.COPIED and name in previous.files
        if last.files[name].kind is not FileKind.STORE or name.endswith("_sharding")
    ]
    with last.reading("a file to copy"):
        are_whole = _concurrency.each(
            lambda x: _is_whole(last.files[x].entry), names, 8
        )
    broken = [name for name, x in zip(names, are_whole, strict=True) if not x]
    return [f"the end of {x}" for x in broken if _is_whole(previous.files[x].entry)]


def check(
    last: Checkpoint, previous: Checkpoint, contents: Contents, strict: bool
) -> None:
    is_one_run = last.path.parent == previous.path.parent and _discovery.steps_of(
        [previous.path, last.path]
    )
    # A revision on the Hub is always complete, and opening one downloads it.
    is_one_run = is_one_run and type(last) is type(previous)
    if contents.is_file or not is_one_run or _storage.is_on_hub(last.path):
        return
    _ = last.files  # Its own faults are errors.
    try:  # The average may not use that step, so it need not be readable.
        wanted, cut = _needs(previous, contents), _cut_short(last, previous, contents)
    except (Unreadable, FileNotFoundError):
        return
    present = _needs(last, contents)
    if not any(_hugging_face.SHARD.search(name) for name in last.files):
        wanted = {k: x for k, x in wanted.items() if ".index" not in x}
    if missing := cut + [x for k, x in wanted.items() if k not in present]:
        problem = (
            f"{last.path} lacks {', '.join(missing[:6])}, which {previous.path.name} "
            "has, as if its save were unfinished."
        )
        if strict:
            raise ValueError(
                f"{problem} Wait for it, end at an earlier --step, or pass --nostrict "
                "(strict=False) to write an output without that."
            )
        _messages.warn(f"{problem} So the output lacks that too.")
