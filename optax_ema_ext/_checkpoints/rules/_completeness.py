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

_ZIP_START = b"PK"  # torch.save writes zip files.
_ZIP_END = b"PK\x05\x06"
_TAIL_SIZE = 2**10  # The last bytes of a file, in which a zip file's end is sought.
_LARGEST_JSON = 2**26  # Bytes. A file this large is not parsed.
_THREADS = 8
_MOST_NAMED = 6  # The most missing files that a message names.


def _needs(checkpoint: Checkpoint, contents: Contents) -> dict[str, str]:
    """The files and items that an output would take, by their names without numbers."""
    names = []
    for name, file in checkpoint.files.items():
        if file.kind is not FileKind.STORE:
            if contents.fate(name, file.kind) is Fate.COPIED:
                names.append(name)
        elif ".index" in name:
            names.append(name)
        elif contents.drop_in and name.endswith("/_METADATA"):
            item = name.split("/")[0]
            if contents.optimizer or not _kinds.is_optimizers(item):
                names.append(name.removesuffix("_METADATA"))
    return {re.sub(r"\d+", "", name): name for name in names}


def _is_whole(file: Entry) -> bool:
    """Whether a file ends as JSON or a zip file must, if it starts as one does."""
    if file.is_dir:
        return True
    if not file.size:
        return False
    head = file.head(2)
    tail_size = min(file.size, _TAIL_SIZE)
    tail = file.read(file.size - tail_size, tail_size)().tobytes()
    if head == _ZIP_START:
        return _ZIP_END in tail
    if head[:1] in b"{[" and file.size < _LARGEST_JSON:
        try:
            json.loads(file.read_bytes())
        except ValueError:
            return False
    return True


def _cut_short(last: Checkpoint, previous: Checkpoint, contents: Contents) -> list[str]:
    """The files to copy that are not whole, although those of the step before are."""
    names = []
    for name, fate in last.fates(contents).items():
        if fate is not Fate.COPIED or name not in previous.files:
            continue
        if last.files[name].kind is not FileKind.STORE or name.endswith("_sharding"):
            names.append(name)
    entries = [last.files[name].entry for name in names]
    with last.reading("a file to copy"):
        are_whole = _concurrency.each(_is_whole, entries, _THREADS)
    cut_short = []
    for name, is_whole in zip(names, are_whole, strict=True):
        if not is_whole and _is_whole(previous.files[name].entry):
            cut_short.append(f"the end of {name}")
    return cut_short


def _are_of_one_run(last: Checkpoint, previous: Checkpoint) -> bool:
    """Whether two checkpoints are numbered steps of one format, in one folder."""
    if last.path.parent != previous.path.parent:
        return False
    steps = _discovery.steps_of([previous.path, last.path])
    return bool(steps) and type(last) is type(previous)


def _missing(last: Checkpoint, previous: Checkpoint, contents: Contents) -> list[str]:
    """Names what an output would take from `previous`, and `last` lacks."""
    _ = last.files  # A fault in the last step's own list of files is an error.
    try:  # The average may not use the previous step, so that need not be readable.
        wanted = _needs(previous, contents)
        missing = _cut_short(last, previous, contents)
    except (Unreadable, FileNotFoundError):
        return []
    present = _needs(last, contents)
    has_shards = any(_hugging_face.SHARD.search(name) for name in last.files)
    for pattern, name in wanted.items():
        is_needed = has_shards or ".index" not in name
        if is_needed and pattern not in present:
            missing.append(name)
    return missing


def check(
    last: Checkpoint, previous: Checkpoint, contents: Contents, strict: bool
) -> None:
    """Raises, or warns unless `strict`, if `last` lacks files that `previous` has."""
    if contents.is_file or not _are_of_one_run(last, previous):
        return
    # A revision on the Hub is always complete, and opening one downloads it.
    if _storage.is_on_hub(last.path):
        return
    missing = _missing(last, previous, contents)
    if not missing:
        return
    problem = (
        f"{last.path} lacks {', '.join(missing[:_MOST_NAMED])}, which "
        f"{previous.path.name} has, as if its save were unfinished."
    )
    if strict:
        raise ValueError(
            f"{problem} Wait for it, end at an earlier --step, or pass --nostrict "
            "(strict=False) to write an output without that."
        )
    _messages.warn(f"{problem} So the output lacks that too.")
