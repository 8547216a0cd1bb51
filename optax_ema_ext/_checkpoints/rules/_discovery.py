"""Finds the checkpoints in a folder, and their steps. It reads no weights."""

import collections
import enum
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

_Family = list[Checkpoint]  # Checkpoints whose names differ only in their numbers.


class _Rank(enum.IntEnum):
    """How likely a family is to be a run's steps. The most likely comes first."""

    CHECKPOINTS = 0
    ALIASES = 1  # Checkpoints with names such as "best_2".
    WEAK_MATCHES = 2  # Their format often holds other things than weights.
    UNSUPPORTED = 3  # Their format is recognised, but cannot be read.


def _stem(path: epath.Path) -> str:
    """The name without a format's suffix. Any other dot may be part of a number."""
    has_suffix = formats.by_suffix(path) or path.suffix.lower() in _unsupported.SUFFIXES
    return path.stem if has_suffix else path.name


def steps_of(paths: Sequence[epath.Path]) -> list[int] | None:
    """The step in each name, or None if that is unclear."""
    return _steps.of(list(map(_stem, paths)))


def require(path: epath.Path) -> Entry:
    """The file or folder at `path`, which must exist and be no unfinished output."""
    entry = _storage.look_up(path)
    if not entry:
        raise FileNotFoundError(f"There is no folder or file {path}. Check the path.")
    if UNFINISHED in entry.children:
        raise Unreadable(
            path,
            "is an output that is not finished. Wait for its export; if that was "
            "killed, delete the folder and export again.",
        )
    return entry


def _unclear(first: Checkpoint, second: Checkpoint, cause: str) -> ValueError:
    return ValueError(
        f"The steps of {first.path.name!r} and {second.path.name!r} in "
        f"{first.path.parent} are unclear: {cause}. Name the checkpoints that you "
        "want, in order; in Python, load({step: checkpoint, ...}) gives each its step."
    )


def _numbered_entries(folder: Entry) -> list[Entry]:
    """The entries of a folder whose names may hold a step."""
    model_markers = {
        *_hugging_face.PIPELINES,
        _orbax.INDEX,
        _orbax.STEP_METADATA,
        "manifest.ocdbt",
    }
    is_model = not model_markers.isdisjoint(folder.children)
    entries = []
    for name, entry in folder.children.items():
        if _vocabulary.TEMPORARY.search(name) or _hugging_face.SHARD.search(name):
            continue
        # A model's own subfolders may be numbered too, as "2_Dense" is.
        if is_model and not name.startswith("checkpoint-"):
            continue
        if _steps.pattern(_stem(entry.path)):
            entries.append(entry)
    return entries


def _without_leftovers(folder: Entry, entries: list[Entry]) -> list[Entry]:
    """Drops names like "checkpoint-300-tmp" with a warning, unless all are such."""
    leftovers = [x for x in entries if _vocabulary.LEFTOVER.search(_stem(x.path))]
    if not leftovers or len(leftovers) == len(entries):
        return entries
    names = ", ".join(entry.path.name for entry in leftovers)
    _messages.warn(f"Ignored in {folder.path}, as leftovers or copies: {names}.")
    return [entry for entry in entries if entry not in leftovers]


def _families(folder: Entry) -> list[_Family]:
    """The entries with a number in their name, in groups that are named alike."""
    entries = _without_leftovers(folder, _numbered_entries(folder))
    families = collections.defaultdict(list)
    for checkpoint in _concurrency.each(formats.identify, entries):
        stem = _stem(checkpoint.path)
        suffix = checkpoint.path.name.removeprefix(stem).lower()
        families[_steps.pattern(stem), suffix].append(checkpoint)
    return list(families.values())


def _rank(family: _Family) -> _Rank | None:
    """How likely a family is to be a run's steps, or None if it cannot be."""
    supported = [x for x in family if not isinstance(x, Unsupported)]
    if not all(checkpoint.is_weak_match for checkpoint in supported):
        is_alias = _vocabulary.ALIAS.match(family[0].path.name)
        return _Rank.ALIASES if is_alias else _Rank.CHECKPOINTS
    if supported:
        return _Rank.WEAK_MATCHES
    if any(Unsupported.recognises(checkpoint.entry) for checkpoint in family):
        return _Rank.UNSUPPORTED
    return None


def _is_named_as_weights(checkpoint: Checkpoint) -> bool:
    is_named = _vocabulary.CHECKPOINT_FILE.search(checkpoint.path.name)
    return checkpoint.entry.is_dir or bool(is_named)


def _is_a_named_model(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint is a Hugging Face folder that is named as a model."""
    is_folder = isinstance(checkpoint, _hugging_face.Folder)
    return is_folder and checkpoint.is_named_as_a_model()


def _is_one_checkpoint(folder: Entry, family: _Family, rank: _Rank) -> bool:
    """Whether a folder is a checkpoint itself, despite this numbered family in it."""
    if rank is _Rank.CHECKPOINTS:
        return False
    itself = formats.identify(folder)
    if isinstance(itself, Unsupported):
        return False
    is_named = _is_a_named_model(itself)
    if rank is _Rank.ALIASES:  # Such as "best_2" beside a final model.
        return is_named and len(family) == 1
    is_unnamed_folder = isinstance(itself, _hugging_face.Folder) and not is_named
    if rank is _Rank.WEAK_MATCHES and is_unnamed_folder and len(family) > 1:
        return False  # Such as "checkpoint_1" and "checkpoint_2" beside an export.
    return not itself.is_weak_match or (rank is _Rank.UNSUPPORTED and is_named)


def unfinished(by_step: Mapping[int, Checkpoint]) -> dict[int, str]:
    """The steps whose saves have not ended, and how each shows that."""
    supported = [x for x in by_step.values() if not isinstance(x, Unsupported)]
    run_format = type(supported[0]) if supported else Unsupported
    causes = _concurrency.each(
        lambda checkpoint: _why_unfinished(checkpoint, run_format), by_step.values()
    )
    return {step: cause for step, cause in zip(by_step, causes, strict=True) if cause}


def _why_unfinished(checkpoint: Checkpoint, run_format: type[Checkpoint]) -> str | None:
    """The sign that a checkpoint's save has not ended, or None if there is none."""
    entry = checkpoint.entry
    if UNFINISHED in entry.children:
        return "an export is writing it"
    if entry.is_dir and not entry.children:
        return "it is empty"
    # A save that has just begun has no format yet, so its run's format judges it.
    if isinstance(checkpoint, Unsupported) and entry.is_dir:
        checkpoint = run_format(entry)
    try:
        return checkpoint.unfinished()
    except (Unreadable, FileNotFoundError):
        return None  # Such a checkpoint fails later, if it is used.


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
    by_rank: dict[_Rank, list[_Family]] = {}
    for family in _families(folder):
        rank = _rank(family)
        if rank is not None:
            by_rank.setdefault(rank, []).append(family)
    if not by_rank:
        return {}
    best_rank = min(by_rank)
    family = by_rank[best_rank][0]
    if _is_one_checkpoint(folder, family, best_rank):
        return {}
    if best_rank is not _Rank.UNSUPPORTED:
        _check_no_rival(by_rank, best_rank)
    return _by_step(family)


def _check_no_rival(by_rank: Mapping[_Rank, list[_Family]], best_rank: _Rank) -> None:
    """Raises if a second family could be the run's steps as well as the best one."""
    family, *equals = by_rank[best_rank]
    chosen = family[0]
    if equals:
        raise _unclear(chosen, equals[0][0], "they are named differently")
    is_well_named = _is_named_as_weights(chosen)
    for unsupported in by_rank.get(_Rank.UNSUPPORTED, []):
        rival = unsupported[0]
        is_better_named = _is_named_as_weights(rival) and not is_well_named
        if best_rank is _Rank.WEAK_MATCHES or is_better_named:
            raise _unclear(rival, chosen, "either could be the run's checkpoints")


def _by_step(family: _Family) -> dict[int, Checkpoint]:
    """A family in order of step. It raises unless each has a clear step of its own."""
    steps = steps_of([checkpoint.path for checkpoint in family])
    if steps is None:
        raise _unclear(
            family[0], family[-1], "no whole number in their names is plainly the step"
        )
    by_step: dict[int, Checkpoint] = {}
    pairs = zip(steps, family, strict=True)
    for step, checkpoint in sorted(pairs, key=lambda pair: pair[0]):
        if step in by_step:
            raise _unclear(by_step[step], checkpoint, f"both are {step}")
        by_step[step] = checkpoint
    return by_step


def checkpoints_in(
    path: epath.Path, entry: Entry | None = None
) -> dict[int, Checkpoint]:
    """The numbered checkpoints in a folder; or else the one that `path` is."""
    if _storage.is_on_hub(path):
        return {1: _hub.Hub(path)}
    entry = entry or require(path)
    by_step = numbered(entry)
    if by_step:
        return by_step
    named_steps = steps_of([path])
    step = named_steps[0] if named_steps else 1
    return {step: formats.identify(entry)}


def single(path: epath.Path, entry: Entry | None = None) -> Checkpoint:
    """The one checkpoint at `path`. It is an error if that is a whole run."""
    if _storage.is_on_hub(path):
        return _hub.Hub(path)
    entry = entry or require(path)
    checkpoint = formats.identify(entry)
    if _is_a_named_model(checkpoint):
        return checkpoint
    by_step = numbered(entry)
    if by_step:
        raise ValueError(
            f"{path} is a whole run. Pass it alone, or name one of its checkpoints, "
            f"such as {by_step[max(by_step)].path}."
        )
    return checkpoint
