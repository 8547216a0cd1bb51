"""Takes a run's new checkpoints into its history."""

import contextlib
import dataclasses
import itertools
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optax_ema_ext._io import _storage
from optax_ema_ext._io._checkpoint import Unreadable
from optax_ema_ext._io._contents import FileKind
from optax_ema_ext._io._storage import Location
from optax_ema_ext._io.engine._executor import NotFinite
from optax_ema_ext._io.inputs import _discovery, _sameness
from optax_ema_ext._io.inputs._selection import Options
from optax_ema_ext._io.outputs import _publish
from optax_ema_ext._tree import _messages
from optax_ema_ext.posthoc import _exporting, _mixing
from optax_ema_ext.posthoc._history import _leases, _manifest, _reading
from optax_ema_ext.posthoc._history._manifest import Manifest, OtherRun
from optax_ema_ext.posthoc._history._reading import Mean
from optax_ema_ext.posthoc._mixing import Recipe
from optax_ema_ext.posthoc._series import _opening
from optax_ema_ext.posthoc._series._opening import Globs
from optax_ema_ext.posthoc._series._points import Point
from optax_ema_ext.posthoc._solver import Fit

KEEP = 8
# What a follower or a search writes in a history, and may have left behind.
_OWN = re.compile(
    r"mean_\d+(\..*)?|.*\.lease(\.unfinished)?|history\.json\.unfinished|average\.candidate-.*"
)


def to_merge(counts: Sequence[int]) -> int:
    """The first of the two neighbours whose merging leaves the closest windows.

    `counts` are the sizes of the means, oldest first. The newest is never merged.
    """
    windows = [sum(counts[n:]) for n in range(len(counts))]
    return min(range(len(counts) - 2), key=lambda n: windows[n] / windows[n + 2])


class Writer:
    """The one follower of a history. Use it in a `with` block.

    Attributes:
      manifest: What the history holds.
      newest_saved: The run's last step at the latest update, or -1.
    """

    def __init__(
        self, directory: Location, history: Location, keep: int, options: Options
    ) -> None:
        if not isinstance(keep, numbers.Integral) or keep < 2:
            raise ValueError(
                f"`keep` must be a whole number, at least 2; got {keep!r}."
            )
        self.run, self.folder = _storage.locate(directory), _storage.locate(history)
        self._keep, self.options, self.newest_saved = keep, options, -1
        run, folder = _publish.real(self.run), _publish.real(self.folder)
        if run in (folder, *folder.parents) or folder in run.parents:
            raise ValueError(
                f"The history {self.folder} overlaps the run {self.run}, which is only "
                "ever read. Choose a folder beside it."
            )
        names = _storage.listing(self.folder)
        if _manifest.NAME not in names and not all(map(_OWN.fullmatch, names)):
            raise ValueError(
                f"{self.folder} holds other things than a history. Name a new folder."
            )

    def __enter__(self) -> "Writer":
        with contextlib.ExitStack() as stack:
            lease = _leases.holding(self.folder / _leases.FOLLOWER)
            self._is_held = stack.enter_context(lease)
            self._require_lease()
            found = _manifest.read(self.folder)
            # Until a step has entered, the options may still be corrected.
            if not (found and found.serial):
                self._commit(found := Manifest(str(self.run), self.options))
            self.manifest = found
            self.options = self.manifest.options_for(self.folder, self.options)
            if self.options.root != self.manifest.options.root:
                raise ValueError(
                    f"The history {self.folder} was made with no root. Leave it out."
                )
            for name in _storage.listing(self.folder):
                if name.startswith("average.candidate-"):
                    _storage.remove(self.folder / name)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _require_lease(self) -> None:
        if not self._is_held():
            other = _leases.holder(self.folder / _leases.FOLLOWER) or {}
            raise OtherRun(
                f"The history {self.folder} has another follower: process "
                f"{other.get('pid')} on {other.get('host')}. If that was killed on "
                "another machine, try again in ten minutes."
            )

    def _commit(self, manifest: Manifest) -> None:
        self._require_lease()
        manifest.write(self.folder)
        self.manifest = manifest

    def tidy(self) -> None:
        """Deletes the means that no longer count, unless a search is reading them."""
        names, kept = _storage.listing(self.folder), set(self.manifest.means)
        for name in names:
            if name.startswith(_leases.READER) and name.endswith(".lease"):
                if lease := _leases.holder(self.folder / name):
                    kept.update(lease["means"])
                else:
                    _storage.remove(self.folder / name)
        for name in names:
            if name.startswith("mean_") and _OWN.fullmatch(name) and name not in kept:
                _storage.remove(self.folder / name)

    def update(self, until: int | None = None) -> Iterator[int]:
        """Takes in the new steps, and yields each once it is in the history."""
        # A write that seemed to fail may have succeeded, so the file is the authority.
        before = self.manifest = _manifest.read(self.folder) or self.manifest
        live = _reading.checkpoints(self.run, before)
        stamps = {step: _manifest.stamp(x) for step, x in live.items()}
        manifest = before.against(self.folder, self.run, stamps)
        if lost := sorted(set(before.steps).difference(manifest.steps)):
            _messages.warn(
                f"The trainer has gone back, so the means of steps {lost[0]} to "
                f"{lost[-1]} stop counting."
            )
            self._commit(manifest)
        self.manifest = manifest
        self.tidy()
        newest = max(manifest.steps, default=-1)
        self.newest_saved = max(live, default=-1)
        new = [x for x in live if x > newest and x not in manifest.seen]
        new = [step for step in new if until is None or step <= until]
        if new and manifest.means and newest not in live:
            _warn_of_a_gap(manifest.steps, new)
        failed: dict[int, Exception] = {}
        for step in new:
            # Once a later step is in, those that failed can never enter.
            seen = {**self.manifest.seen, **{x: stamps[x] for x in (*failed, step)}}
            try:
                self._take_in(Point(step, live[step], self.options), seen)
            except OtherRun:
                raise
            except FileNotFoundError:
                _messages.warn(
                    f"Step {step} is left out: the trainer deleted it before it was "
                    f"read. {_BEHIND}"
                )
            except NotFinite as error:
                _messages.warn(
                    f"Step {step} is left out. {str(error).partition(' Leave')[0]}"
                )
                self._commit(
                    dataclasses.replace(
                        self.manifest, seen={**self.manifest.seen, step: stamps[step]}
                    )
                )
            except ValueError as error:
                failed[step] = error
            else:
                for earlier in list(failed):
                    _messages.warn(f"Step {earlier} is left out. {failed.pop(earlier)}")
                yield step
        for step, error in failed.items():
            if not isinstance(error, Unreadable):
                raise error
            _messages.warn(f"Step {step} waits, as its save may be under way. {error}")

    def _take_in(self, point: Point, seen: Mapping[int, str]) -> None:
        """Writes the step as a mean of its own, and merges older ones to make room."""
        manifest = self.manifest
        if manifest.means:
            newest = Mean(
                self.folder, next(reversed(manifest.means)), manifest, self.options
            )
            _check_follows(newest, point)
        dtypes = {key: spec.dtype.name for key, spec in point.weights.items()}
        manifest = dataclasses.replace(manifest, dtypes=dtypes, seen=seen)
        try:
            manifest = self._with_mean(
                manifest, {point: [point.step]}, list(manifest.means), ()
            )
            while len(names := list(manifest.means)) > self._keep:
                n = to_merge([len(steps) for steps in manifest.means.values()])
                pair = [
                    Mean(self.folder, x, manifest, self.options)
                    for x in names[n : n + 2]
                ]
                manifest = self._with_mean(
                    manifest, {x: x.steps for x in pair}, names[:n], names[n + 2 :]
                )
        except BaseException:
            with contextlib.suppress(OSError):
                self.tidy()
            raise
        self._commit(manifest)
        self.tidy()

    def _with_mean(
        self,
        manifest: Manifest,
        parts: Mapping[Point, Sequence[int]],
        before: Sequence[str],
        after: Sequence[str],
    ) -> Manifest:
        """Writes the mean of these parts, and lists it between those other means."""
        steps = [step for own in parts.values() for step in own]
        terms: Any = {(x, None): len(own) / len(steps) for x, own in parts.items()}
        fit, name = Fit(np.ones((1, 1)), 0), f"mean_{manifest.serial:06}"
        fit.name = f"the mean of {len(steps)} steps from {steps[0]} to {steps[-1]}"
        recipe = Recipe(fit, terms, terms, list(parts)[-1])
        _exporting.stored_mean(recipe, self.folder / name).write(None)
        means = {x: manifest.means[x] for x in before} | {name: steps}
        means |= {x: manifest.means[x] for x in after}
        return dataclasses.replace(manifest, means=means, serial=manifest.serial + 1)


_BEHIND = "To keep up, poll more often, or have the trainer keep more checkpoints."


def _warn_of_a_gap(entered: Sequence[int], new: Sequence[int]) -> None:
    gaps = [b - a for own in (entered[-2:], new) for a, b in itertools.pairwise(own)]
    if gaps and new[0] - entered[-1] > 1.5 * max(gaps):
        _messages.warn(
            f"The steps between {entered[-1]} and {new[0]} are left out: the trainer "
            f"deleted them before they were read. {_BEHIND}"
        )


def _check_follows(newest: Mean, point: Point) -> None:
    """Raises unless a step can be merged with the history later, and is complete."""
    terms: Any = {(newest, None): 0.5, (point, None): 0.5}
    _mixing.plan(
        [Recipe(Fit(np.ones((1, 1)), 0), terms, terms, point)],
        point,
        point.weights,
        True,
    )
    places = {
        key[0] for key in newest.settings
    }  # A mean has only a plain output's files.
    ours = {key: x for key, x in point.settings.items() if key[0] in places}
    pair = {newest.checkpoint.path: newest.settings, point.checkpoint.path: ours}
    _sameness.check(pair, strict=point.options.strict)
    companions = [
        k for k, x in newest.checkpoint.files.items() if x.kind is FileKind.COMPANION
    ]
    if point.options.strict and (
        missing := set(companions) - point.checkpoint.files.keys()
    ):
        raise Unreadable(
            point.checkpoint.path,
            f"lacks {min(missing)}, which the step before it has.",
        )


def update_history(
    directory: Location,
    history: Location,
    *,
    keep: int = KEEP,
    root: str | None = None,
    include: Globs = None,
    exclude: Globs = None,
    strict: bool = True,
    memory: int | None = None,
) -> list[int]:
    """Takes a run's new checkpoints into its history, which `load` can then use.

    A step that holds NaN, or that is deleted before it is read, is left out with a
    warning. The other arguments are those of `load`.

    Args:
      directory: A folder of checkpoints with steps in their names. It is only read.
      history: The history's folder, local or in a bucket. It is made if it is missing.
      keep: The most means to store. Each is a float32 copy of the weights.

    Returns:
      The steps that it added.

    Examples:
      >>> oe.posthoc.update_history("ckpts", "history")
      [100, 200, 300, 400]
      >>> oe.posthoc.load("ckpts", history="history").reconstruct(last=4)
      {'w': array([250.], dtype=float32)}
    """
    options = _opening.options(root, include, exclude, strict, memory)
    writer = Writer(directory, history, keep, options)
    _discovery.require(writer.run)
    with writer:
        return list(writer.update())
