"""Finds the checkpoints in a folder, and their steps. It reads no weights."""

import collections
import contextlib
from collections.abc import Mapping, Sequence

from etils import epath

from optax_ema_ext._checkpoints import _vocabulary, formats
from optax_ema_ext._checkpoints.formats import _unsupported
from optax_ema_ext._checkpoints.formats._unsupported import Unsupported
from optax_ema_ext._checkpoints.formats.hugging_face import _hub, _hugging_face
from optax_ema_ext._checkpoints.formats.orbax import _orbax
from optax_ema_ext._checkpoints.rules import _steps
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._util import _messages

UNFINISHED = ".unfinished"  # This file is in a remote output until that is complete.


def _stem(path: epath.Path) -> str:
    has_suffix = formats.by_suffix(path) or path.suffix.lower() in _unsupported.SUFFIXES
    return path.stem if has_suffix else path.name


def steps_of(paths: Sequence[epath.Path]) -> list[int] | None:
    """The step in each name, or None if that is unclear."""
    return _steps.of(list(map(_stem, paths)))


def require(path: epath.Path) -> Entry:
    """What is at `path`. It raises if that is missing or is an unfinished output."""
    if not (entry := _storage.look_up(path)):
        raise FileNotFoundError(f"There is no folder or file {path}. Check the path.")
    if UNFINISHED in entry.children:
        raise Unreadable(
            path,
            "is an output that is not finished. Wait for its export; if that was "
            "killed, delete the folder and export again.",
        )
    return entry


def _unclear(a: Checkpoint, b: Checkpoint, cause: str) -> ValueError:
    return ValueError(
        f"The steps of {a.path.name!r} and {b.path.name!r} in {a.path.parent} are "
        f"unclear: {cause}. Name the checkpoints that you want, in order; in Python, "
        "load({step: checkpoint, ...}) gives each its step."
    )


def _families(folder: Entry) -> list[list[Checkpoint]]:
    """What has a number in its name, in groups that are named alike."""
    # A model's own subfolders may be numbered too, as "2_Dense" is.
    markers = {
        *_hugging_face.PIPELINES,
        _orbax.INDEX,
        _orbax.STEP_METADATA,
        "manifest.ocdbt",
    }
    is_model = not markers.isdisjoint(folder.children)
    entries = [
        entry
        for name, entry in folder.children.items()
        if _steps.pattern(_stem(entry.path))
        and not (_vocabulary.TEMPORARY.search(name) or _hugging_face.SHARD.search(name))
        and (not is_model or name.startswith("checkpoint-"))
    ]
    leftovers = [x for x in entries if _vocabulary.LEFTOVER.search(_stem(x.path))]
    if 0 < len(leftovers) < len(entries):
        names = ", ".join(x.path.name for x in leftovers)
        _messages.warn(f"Ignored in {folder.path}, as leftovers or copies: {names}.")
        entries = [x for x in entries if x not in leftovers]
    families = collections.defaultdict(list)
    for found in _concurrency.each(formats.identify, entries):
        stem = _stem(found.path)
        suffix = found.path.name.removeprefix(stem).lower()
        families[_steps.pattern(stem), suffix].append(found)
    return list(families.values())


def _rank(family: Sequence[Checkpoint]) -> int | None:
    """How likely these are a run's steps: 0 is the most, and None is not at all."""
    known = [x for x in family if not isinstance(x, Unsupported)]
    if not all(x.is_weak_match for x in known):
        return 1 if _vocabulary.ALIAS.match(family[0].path.name) else 0
    if known:
        return 2
    return 3 if any(Unsupported.recognises(x.entry) for x in family) else None


def _is_named_as_weights(checkpoint: Checkpoint) -> bool:
    is_named = _vocabulary.CHECKPOINT_FILE.search(checkpoint.path.name)
    return checkpoint.entry.is_dir or bool(is_named)


def _is_one_checkpoint(folder: Entry, family: Sequence[Checkpoint], rank: int) -> bool:
    """Whether a folder is a checkpoint itself, despite this numbered family in it."""
    if rank == 0 or isinstance(own := formats.identify(folder), Unsupported):
        return False
    is_folder = isinstance(own, _hugging_face.Folder)
    is_named = is_folder and own.is_named_as_a_model()
    if rank == 1:  # Such as "best_2" beside a final model.
        return is_named and len(family) == 1
    if rank == 2 and is_folder and not is_named and len(family) > 1:
        return False  # Such as "checkpoint_1" and "checkpoint_2" beside an export.
    return not own.is_weak_match or (rank == 3 and is_named)


def unfinished(by_step: Mapping[int, Checkpoint]) -> dict[int, str]:
    """The steps whose saves have not ended, and how each shows that."""
    # A save that has just begun has no format yet, so its run's format judges it.
    kinds = (type(x) for x in by_step.values() if not isinstance(x, Unsupported))
    kind = next(kinds, Unsupported)

    def cause(checkpoint: Checkpoint) -> str | None:
        entry = checkpoint.entry
        if UNFINISHED in entry.children:
            return "an export is writing it"
        if entry.is_dir and not entry.children:
            return "it is empty"
        if isinstance(checkpoint, Unsupported) and entry.is_dir:
            checkpoint = kind(entry)
        # It fails if it is used.
        with contextlib.suppress(Unreadable, FileNotFoundError):
            return checkpoint.unfinished()

    causes = _concurrency.each(cause, by_step.values())
    return {step: x for step, x in zip(by_step, causes, strict=True) if x}


def numbered(folder: Entry) -> dict[int, Checkpoint]:
    """The finished checkpoints in a folder, in order of step; none if it is no run."""
    by_step = all_numbered(folder)
    skipped = {
        step: f"{by_step[step].path}, as {cause}"
        for step, cause in unfinished(by_step).items()
    }
    if not skipped:
        return by_step
    if len(skipped) == len(by_step):
        raise Unreadable(
            by_step[max(by_step)].path.parent,
            f"holds no finished checkpoint: {skipped[max(skipped)]}, is unfinished. "
            "Wait for its save.",
        )
    _messages.warn(f"Left out as unfinished: {'; '.join(skipped.values())}.")
    return {step: x for step, x in by_step.items() if step not in skipped}


def all_numbered(folder: Entry) -> dict[int, Checkpoint]:
    """Like `numbered`, with the checkpoints that are unfinished."""
    ranked = [(rank, x) for x in _families(folder) if (rank := _rank(x)) is not None]
    if not ranked:
        return {}
    best = min(rank for rank, _ in ranked)
    family, *others = (x for rank, x in ranked if rank == best)
    if _is_one_checkpoint(folder, family, best):
        return {}
    if others and best < 3:
        raise _unclear(family[0], others[0][0], "they are named differently")
    for rival in (x[0] for rank, x in ranked if rank == 3 and best < 3):
        if best == 2 or (
            _is_named_as_weights(rival) and not _is_named_as_weights(family[0])
        ):
            raise _unclear(rival, family[0], "either could be the run's checkpoints")
    steps = steps_of([x.path for x in family])
    if steps is None:
        raise _unclear(
            family[0], family[-1], "no whole number in their names is plainly the step"
        )
    by_step: dict[int, Checkpoint] = {}
    for step, found in sorted(zip(steps, family, strict=True), key=lambda x: x[0]):
        if by_step.setdefault(step, found) is not found:
            raise _unclear(by_step[step], found, f"both are {step}")
    return by_step


def checkpoints_in(
    path: epath.Path, entry: Entry | None = None
) -> dict[int, Checkpoint]:
    """The numbered checkpoints in a folder; or else the one that `path` is."""
    if _storage.is_on_hub(path):
        return {1: _hub.Hub(path)}
    entry = entry or require(path)
    return numbered(entry) or {(steps_of([path]) or [1])[0]: formats.identify(entry)}


def single(path: epath.Path, entry: Entry | None = None) -> Checkpoint:
    """The one checkpoint at `path`. It is an error if that is a whole run."""
    if _storage.is_on_hub(path):
        return _hub.Hub(path)
    found = formats.identify(entry := entry or require(path))
    is_model = isinstance(found, _hugging_face.Folder) and found.is_named_as_a_model()
    if not is_model and (steps := numbered(entry)):
        raise ValueError(
            f"{path} is a whole run. Pass it alone, or name one of its checkpoints, "
            f"such as {steps[max(steps)].path}."
        )
    return found
