"""Whether the last step has all that an output needs, as the step before it does."""

import re

from optax_ema_ext._io import _storage
from optax_ema_ext._io._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._io._contents import Contents, Fate, FileKind
from optax_ema_ext._io.formats import _hugging_face, _kinds
from optax_ema_ext._io.inputs import _discovery
from optax_ema_ext._tree import _messages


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
    try:  # The average may not use that step, so it need not be readable.
        wanted = _needs(previous, contents)
    except (Unreadable, FileNotFoundError):
        return
    present = _needs(last, contents)
    if not any(_hugging_face.SHARD.search(name) for name in last.files):
        wanted = {k: x for k, x in wanted.items() if ".index" not in x}
    if missing := [x for k, x in wanted.items() if k not in present]:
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
