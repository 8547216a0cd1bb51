"""What a history holds, and the file that says so. It is a stored format.

A mean counts once this file names it, and the file is replaced in one step. So after a
kill, each step is in the history once or not at all.
"""

import bisect
import collections
import dataclasses
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from etils import epath

from optax_ema_ext._checkpoints.history._stamps import Stamp
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.stored import _checkpoint
from optax_ema_ext._util._keys import Key

FORMAT = 2
NAME = "history.json"
MEAN = re.compile(r"mean_\d{6,}(-[0-9a-f]{8})?")

_FORM_1 = {
    "run": str,
    "root": str | None,
    "include": [str],
    "exclude": [str],
    "dtypes": {str: [[str]]},
    "means": {str: [[int]]},
    "seen": dict,
    "serial": int,
}
_FORM_2 = _FORM_1 | {
    "set_aside": {str: [[int]]},
    "breaks": {str: str},
    "weights": {str: str},
    "abandoned": {str: [str]},
    "left_out": {str: [str]},
    "seen": {str: list},
    "watch": dict,
    "trash": [str],
    "writers": [str],
    "revision": int,
}


class OtherRun(ValueError):
    """A history is of another run, or has another follower."""


class Sighting(NamedTuple):
    """A step as it is in the run.

    Attributes:
      stamp: What its files look like.
      weights: The hash of its weights, if they have been read since the files changed.
      problem: Why it cannot be read, if that is known.
    """

    stamp: Stamp
    weights: str | None = None
    problem: str | None = None


class LeftOut(NamedTuple):
    """A step that did not enter.

    Attributes:
      kind: "late" if it appeared below a step that had entered, "skipped" if a later
        step was complete first, or "refused" if it could not be taken in.
      cause: Why, as a sentence for the user.
      digest: The digest of its stamp at the time.
    """

    kind: Literal["late", "skipped", "refused"]
    cause: str
    digest: str


class Watch(NamedTuple):
    """What earlier looks at the run have shown.

    Attributes:
      top: The run's newest step at the last look, or None if it had none.
      has_fallen: Whether that was seen to fall below the history's newest.
      fell_by_one: Whether that fall took only the one recent step that the run had.
      late: The lowest step that was saved below the newest, since that one entered.
      saved_at: When the latest of the steps that entered was written.
      copied_at: Files up to this time may be copies, whose times show no order.
      rewound_to: The step of the last `--rewind`.
      is_vouched: Whether no step is new since that rewind. The next new step then
        needs no break.
    """

    top: int | None = None
    has_fallen: bool = False
    fell_by_one: bool = False
    late: int | None = None
    saved_at: float = 0
    copied_at: float = 0
    rewound_to: int | None = None
    is_vouched: bool = False


def _table() -> Any:
    return dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a history holds.

    Attributes:
      run: The folder that it follows.
      options: The root and the globs that chose its weights.
      dtypes: The dtype that the run gives each weight.
      means: The steps of each mean that counts, by its folder's name, oldest first.
      set_aside: Likewise, the means that stopped counting at the latest rollback.
      breaks: The cause of each break, by the first step that lies after it.
      weights: The hash of each step that entered, and was not abandoned.
      abandoned: By step, the hashes of the saves that the trainer went back from.
      left_out: The steps that were in the run, and did not enter.
      seen: The steps that are still in the run, and whose weights were hashed.
      watch: What earlier looks have shown.
      trash: The means that no longer count, and are to be deleted.
      writers: The tokens of the followers that may have left unfinished work. Each
        puts its token in the name of all that it writes.
      serial: The number of the next mean.
      revision: How many times the file has been written.
      format: The format of the file that this was read from.
    """

    run: str
    options: Options
    dtypes: Mapping[Key, str] = _table()
    means: Mapping[str, Sequence[int]] = _table()
    set_aside: Mapping[str, Sequence[int]] = _table()
    breaks: Mapping[int, str] = _table()
    weights: Mapping[int, str] = _table()
    abandoned: Mapping[int, Sequence[str]] = _table()
    left_out: Mapping[int, LeftOut] = _table()
    seen: Mapping[int, Sighting] = _table()
    watch: Watch = dataclasses.field(default_factory=Watch)
    trash: Sequence[str] = ()
    writers: Sequence[str] = ()
    serial: int = 0
    revision: int = 0
    format: int = FORMAT

    @once
    def steps(self) -> list[int]:
        return list(itertools.chain.from_iterable(self.means.values()))

    @property
    def last(self) -> int:
        """The newest step that counts, or -1."""
        return self.steps[-1] if self.means else -1

    @property
    def windows(self) -> list[int]:
        """How many steps the newest means hold together, back to the latest break."""
        start = self.break_before(self.last) or 0
        counts = [len(steps) for steps in self.means.values() if steps[0] >= start]
        return list(itertools.accumulate(reversed(counts)))

    def is_live(self, step: int, weights: str | None) -> bool:
        """Whether a save entered, and was not abandoned. Its hash may be unknown."""
        if weights is not None:
            return self.weights.get(step) == weights
        has_entered = step in self.weights or step in self._step_set
        return has_entered and step not in self.abandoned

    def knows(self, step: int, weights: str | None) -> bool:
        """Whether this hash is of a save of the run, on any branch."""
        hashes = self.weights.get(step), *self.abandoned.get(step, ())
        return weights is not None and weights in hashes

    @once
    def _step_set(self) -> set[int]:
        return set(self.steps)

    def replace(self, **changes: Any) -> "Manifest":
        return dataclasses.replace(self, **changes)

    def break_before(self, step: int) -> int | None:
        """The latest break that separates this step from earlier ones."""
        count = bisect.bisect_right(self._break_steps, step)
        return self._break_steps[count - 1] if count else None

    @once
    def _break_steps(self) -> list[int]:
        return sorted(self.breaks)

    def options_for(self, folder: epath.Path, given: Options) -> Options:
        """The user's options, with the history's own where none was given."""
        for name in ("root", "include", "exclude"):
            ours = getattr(self.options, name)
            theirs = getattr(given, name)
            if theirs not in (None, (), ours) and ours is not None:
                raise ValueError(
                    f"The history {folder} was made with {name}={ours!r}, and not "
                    f"{theirs!r}. Leave that out, or start another history."
                )
        return given._replace(
            root=self.options.root if given.root is None else given.root,
            include=self.options.include,
            exclude=self.options.exclude,
        )


def encode(manifest: Manifest) -> bytes:
    dtypes = collections.defaultdict(list)
    for key, name in manifest.dtypes.items():
        dtypes[name].append(key)
    fields = {
        "format": FORMAT,
        "revision": manifest.revision,
        "run": manifest.run,
        "root": manifest.options.root,
        "include": manifest.options.include,
        "exclude": manifest.options.exclude,
        "serial": manifest.serial,
        "means": {name: _ranges(steps) for name, steps in manifest.means.items()},
        "set_aside": {k: _ranges(steps) for k, steps in manifest.set_aside.items()},
        "breaks": manifest.breaks,
        "trash": manifest.trash,
        "writers": manifest.writers,
        "watch": manifest.watch._asdict(),
        "left_out": manifest.left_out,
        "seen": {step: [x.weights, *x.stamp] for step, x in manifest.seen.items()},
        "weights": manifest.weights,
        "abandoned": manifest.abandoned,
        "dtypes": dtypes,
    }
    return json.dumps(fields).encode()


def _ranges(steps: Sequence[int]) -> list[list[int]]:
    """The steps as lists of arguments for `range`, so that the file stays small."""
    ranges: list[list[int]] = []
    for step in steps:
        if ranges:
            first, stop, gap = ranges[-1]
            last = stop - 1
            if last == first or step == last + gap:  # Any two steps make a range.
                ranges[-1] = [first, step + 1, step - last]
                continue
        ranges.append([step, step + 1, 1])
    return ranges


def read_bytes(folder: epath.Path) -> bytes | None:
    return _storage.read_if_there(folder / NAME)


def read(folder: epath.Path) -> Manifest | None:
    data = read_bytes(folder)
    return None if data is None else decode(data, folder)


def decode(data: bytes, folder: epath.Path) -> Manifest:
    """The manifest in these bytes. It raises if they are damaged, or too new.

    A manifest of format 1 has no hashes, until `_format_1` adds them.
    """
    try:
        fields = json.loads(data)
        if fields["format"] <= FORMAT:
            return _from_fields(fields)
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            f"{folder / NAME} is damaged, or is not a history's. Restore it from a "
            "copy, or name another folder."
        ) from None
    raise ValueError(f"A later release wrote {folder / NAME}. Upgrade optax_ema_ext.")


def _from_fields(fields: dict[str, Any]) -> Manifest:
    """Reads decoded JSON. A bare ValueError means that it has the wrong form."""
    is_first_format = fields["format"] == 1
    if not _checkpoint.has_form(fields, _FORM_1 if is_first_format else _FORM_2):
        raise ValueError
    manifest = Manifest(
        fields["run"],
        Options(fields["root"], tuple(fields["include"]), tuple(fields["exclude"])),
        _dtypes(fields["dtypes"]),
        _means(fields["means"]),
        serial=fields["serial"],
        format=fields["format"],
    )
    if is_first_format:
        refused = _by_step(fields["seen"]).keys() - set(manifest.steps)
        return manifest.replace(abandoned=dict.fromkeys(refused, ()))
    if not all(map(MEAN.fullmatch, fields["trash"])):
        raise ValueError
    return manifest.replace(
        set_aside=_means(fields["set_aside"]),
        breaks=_by_step(fields["breaks"]),
        weights=_by_step(fields["weights"]),
        abandoned=_by_step(fields["abandoned"]),
        left_out={k: LeftOut(*x) for k, x in _by_step(fields["left_out"]).items()},
        seen={k: _sighting(*x) for k, x in _by_step(fields["seen"]).items()},
        watch=Watch(**fields["watch"]),
        trash=tuple(fields["trash"]),
        writers=tuple(fields["writers"]),
        revision=fields["revision"],
    )


def _by_step(table: Mapping[str, Any]) -> dict[int, Any]:
    return {int(step): value for step, value in table.items()}


def _dtypes(table: Mapping[str, list[list[str]]]) -> dict[Key, str]:
    """The dtype of each weight, from the paths of the weights of each dtype."""
    dtypes = {}
    for name, keys in table.items():
        for key in keys:
            dtypes[tuple(key)] = name
    return dtypes


def _means(table: Mapping[str, list[list[int]]]) -> dict[str, list[int]]:
    """Each mean's steps. The names are checked, since the follower deletes by them."""
    means: dict[str, list[int]] = {}
    for name, ranges in table.items():
        means[name] = []
        for arguments in ranges:
            means[name].extend(range(*arguments))
    if not all(MEAN.fullmatch(name) and steps for name, steps in means.items()):
        raise ValueError
    return means


def _sighting(
    weights: str,
    digest: str,
    time: float,
    latest: float,
    files: int,
    samples: list[str],
) -> Sighting:
    return Sighting(Stamp(digest, time, latest, files, tuple(samples)), weights)
