"""The file that says what a history holds. It is a stored format.

A mean counts once this file names it, and the file is replaced in one step. So after a
kill, each step is in the history once or not at all.
"""

import collections
import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence

from etils import epath

from optax_ema_ext._io import _checkpoint, _storage
from optax_ema_ext._io._checkpoint import Checkpoint
from optax_ema_ext._io.inputs._selection import Options
from optax_ema_ext._tree._keys import Key
from optax_ema_ext.posthoc._searching import _record

FORMAT = 1
NAME = "history.json"
_FORM = {
    "run": str,
    "root": str | None,
    "include": [str],
    "exclude": [str],
    "dtypes": {str: [[str]]},
    "means": {str: [[int]]},
    "seen": {str: str},
    "serial": int,
}
# The files whose versions show whether a step was saved again.
_STAMPED = re.compile(r"_METADATA|metadata\.json|.*\.(safetensors|npz|msgpack)")


def stamp(checkpoint: Checkpoint) -> str:
    """A word for each file that shows a new save. A deletion only drops words."""
    files = [checkpoint.entry]
    if checkpoint.entry.is_dir:
        children = checkpoint.entry.children
        # Beside a _METADATA file, there may be a folder for every leaf.
        inner = [] if "_METADATA" in children else children.values()
        folders = [checkpoint.entry, *(x for x in inner if x.is_dir)]
        files = [
            x for y in folders for k, x in y.children.items() if _STAMPED.fullmatch(k)
        ]
    return " ".join(_record.digest([x.version]) for x in files)


def _as_ranges(steps: Sequence[int]) -> list[list[int]]:
    """The steps as arguments of `range`, so that the file stays small."""
    ranges: list[list[int]] = []
    for step in steps:
        start, stop, gap = ranges[-1] if ranges else (0, 0, 0)
        if ranges and (stop == start + 1 or step == stop - 1 + gap):
            ranges[-1] = [start, step + 1, step - stop + 1]
        else:
            ranges.append([step, step + 1, 1])
    return ranges


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a history holds.

    Attributes:
      run: The folder that it follows.
      options: The root and the globs that chose its weights.
      dtypes: The dtype that the run gives each weight.
      means: The steps of each stored mean by the name of its folder, oldest first.
      seen: The `stamp` of each step that is still in the run, and has been dealt with.
      serial: The number of the next mean.
    """

    run: str
    options: Options
    dtypes: Mapping[Key, str] = dataclasses.field(default_factory=dict)
    means: dict[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    seen: Mapping[int, str] = dataclasses.field(default_factory=dict)
    serial: int = 0

    @property
    def steps(self) -> list[int]:
        return [step for steps in self.means.values() for step in steps]

    def write(self, folder: epath.Path) -> None:
        dtypes = collections.defaultdict(list)
        for key, name in self.dtypes.items():
            dtypes[name].append(key)
        fields = {
            "format": FORMAT,
            "run": self.run,
            **{k: getattr(self.options, k) for k in ("root", "include", "exclude")},
            "serial": self.serial,
            "means": {name: _as_ranges(steps) for name, steps in self.means.items()},
            "seen": self.seen,
            "dtypes": dtypes,
        }
        _storage.replace(folder / NAME, json.dumps(fields).encode())

    def options_for(self, folder: epath.Path, given: Options) -> Options:
        """The user's options, with the history's own where none was given."""
        own = self.options
        for name in ("root", "include", "exclude"):
            ours, theirs = getattr(own, name), getattr(given, name)
            if theirs not in (None, (), ours) and ours is not None:
                raise ValueError(
                    f"The history {folder} was made with {name}={ours!r}, and not "
                    f"{theirs!r}. Leave that out, or start another history."
                )
        root = own.root if given.root is None else given.root
        return given._replace(root=root, include=own.include, exclude=own.exclude)

    def against(
        self, folder: epath.Path, run: epath.Path, stamps: Mapping[int, str]
    ) -> "Manifest":
        """Without the means that stop counting because the trainer went back.

        Args:
          folder: The history.
          run: The run's folder.
          stamps: Those of the steps that are in it now.
        """
        steps = set(self.steps)
        same = {
            step: marks
            for step, marks in self.seen.items()
            if step in stamps and set(stamps[step].split()) <= set(marks.split())
        }
        changed = [
            step
            for step in stamps.keys() - same.keys()
            if step in steps or (step not in self.seen and step < max(steps, default=0))
        ]
        is_elsewhere = str(run) != self.run and not same
        if is_elsewhere or (changed and min(changed) <= min(steps)):
            cause = (
                self.run if is_elsewhere else f"one that had another step {min(steps)}"
            )
            raise OtherRun(
                f"The history {folder} is of another run: {cause}. Give each run a "
                "history of its own."
            )
        first = min(changed, default=math.inf)
        means = {name: x for name, x in self.means.items() if x[-1] < first}
        # Steps before the change enter again. Later ones that remain are the old
        # branch's.
        dropped = steps.difference(*means.values())
        seen = {k: x for k, x in same.items() if not (k in dropped and k < first)}
        return dataclasses.replace(self, run=str(run), means=means, seen=seen)


class OtherRun(ValueError):
    """A history is of another run, or has another follower."""


def read(folder: epath.Path) -> Manifest | None:
    if not (entry := _storage.look_up(folder / NAME)):
        return None
    try:
        fields = json.loads(_storage.read(entry.path))
    except ValueError:
        fields = None
    if (
        _checkpoint.has_form(fields, {"format": int})
        and fields
        and fields["format"] > FORMAT
    ):
        raise ValueError(f"A later release wrote {entry.path}. Upgrade optax_ema_ext.")
    if not (fields and _checkpoint.has_form(fields, _FORM)):
        raise ValueError(
            f"{entry.path} is damaged, or is not a history's. Restore it from a copy, "
            "or name another folder."
        )
    return Manifest(
        fields["run"],
        Options(fields["root"], tuple(fields["include"]), tuple(fields["exclude"])),
        {tuple(key): name for name, keys in fields["dtypes"].items() for key in keys},
        {
            k: [n for span in x for n in range(*span)]
            for k, x in fields["means"].items()
        },
        {int(step): mark for step, mark in fields["seen"].items()},
        fields["serial"],
    )
