"""A simulated trainer beside a real follower, and what must hold of the history.

    python -m tests.checkpoints.history.simulation WHERE KIND FIRST_SEED END_SEED

runs the seeds from FIRST up to END. Each save has a tag, and its weights are 1 at that
index and 0 elsewhere. So an average shows exactly which saves it holds.
"""

import collections
import contextlib
import functools
import os
import pathlib
import re
import sys
import tempfile
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.history import _manifest, _updating
from optax_ema_ext._checkpoints.outputs import _writing
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.storage import _storage
from tests import bucket, commands, stored

TAGS, SAVES = 32, 14
NAN = TAGS - 1  # The tag of a save that has diverged.


@functools.cache
def files_of(kind, tag):
    """The files of one save, as the format's own library writes them."""
    weights = np.eye(TAGS, dtype=np.float32)[tag] * (np.nan if tag == NAN else 1)
    with tempfile.TemporaryDirectory() as name:
        path = pathlib.Path(name, "step")
        stored.FORMATS[kind][1](path, {"w": weights})
        return {str(k.relative_to(path)): x for k, x in commands.files(path).items()}


class Disk:
    """A folder, with the interface of the bucket servers."""

    def put(self, name, data):
        path = pathlib.Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (self.clock(), self.clock()))

    def delete(self, name):
        os.remove(name)
        for folder in pathlib.Path(name).parents:
            if not folder.name.startswith("run") and not any(folder.iterdir()):
                folder.rmdir()
            else:
                break


class Save(NamedTuple):
    step: int
    tag: int


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(count):
    """From its `count`th write or deletion on, the follower can do neither."""
    left = iter(range(count, -999, -1))

    def fatal(real):
        def call(*arguments):
            if next(left) <= 0:
                raise Killed
            return real(*arguments)

        return call

    with (
        mock.patch.object(_storage, "swap", fatal(_storage.swap)),
        mock.patch.object(_storage, "remove", fatal(_storage.remove)),
        mock.patch.object(_writing, "write", fatal(_writing.write)),
        contextlib.suppress(Killed),
    ):
        yield


def breaks_of(run):
    """The first step after each break that `info` shows."""
    lines = re.findall(r"There is a break after step (\d+)", run.describe())
    return [int(step) + 1 for step in lines]


class Simulation:
    """One run. Making this object draws its kind, and `play` checks it throughout.

    Attributes:
      lineage: The saves that lead to the trainer's weights.
      on_disk: The saves that are in the run, by step, in the order of their saving.
      events: What has happened, for a failure's message.
      excuse: The case that files cannot show, if this run has met one.
    """

    def __init__(self, where, kind, seed, folder):
        self.rng = rng = np.random.default_rng(seed)
        self.kind, self.now = kind, 1.7e9
        self.store, self.top = (
            (Disk(), folder) if where == "local" else bucket.fresh(where)
        )
        self.store.clock = lambda: self.now
        self.run, self.history = f"{self.top}/run", f"{self.top}/history"
        self.kept = int(rng.integers(1, 6))
        self.has_milestones = rng.random() < 0.5
        self.is_regular = rng.random() < 0.6
        self.goes_back = rng.random() < 0.6
        self.downtime = rng.choice([0, 0.3])
        self.means = int(rng.choice([2, 3, 8]))
        self.lineage, self.on_disk, self.archive, self.files = [], {}, [], {}
        self.events, self.excuse = [], None
        self.tags = iter(range(NAN))
        self.milestones, self.late, self.offered = set(), set(), set()
        self.follower, self.is_up = None, True
        self.may_cut = self.may_break = self.has_gone_back = False
        self.awaits_save = False  # The trainer has gone back, and has not saved since.
        self.is_touch_unseen = False

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, choices):
        choices = list(choices)
        return choices[self.rng.integers(len(choices))]

    # The files.

    def put(self, name, data):
        self.files[name] = data
        self.store.put(f"{self.run}/{name}".rpartition("://")[2], data)

    def delete(self, name):
        del self.files[name]
        self.store.delete(f"{self.run}/{name}".rpartition("://")[2])

    def names_in(self, step):
        return [x for x in self.files if x.startswith(f"checkpoint-{step}/")]

    def write(self, save, pause=None):
        """Writes a save's files, and calls `pause` before the one that completes it."""
        self.now += 300
        files = files_of(self.kind, save.tag)
        last = "manifest.ocdbt" if self.kind == "orbax" else "model.safetensors"
        for name in sorted(files, key=lambda x: (x == "commit_success.txt", x == last)):
            if name == last and pause:
                self.put(f"checkpoint-{save.step}/{name}", files[name][:20])
                if pause():
                    return
            self.put(f"checkpoint-{save.step}/{name}", files[name])
        self.on_disk[save.step] = save

    def remove(self, step, pause=None):
        self.archive.append(self.on_disk.pop(step))
        names = self.rng.permutation(self.names_in(step))
        for position, name in enumerate(names):
            if pause and position == len(names) // 2:
                pause()
            self.delete(name)

    def now_and_then(self):
        """A pause in which the follower may look."""
        return self.look if self.chance(0.15) else None

    # The trainer.

    def next_save(self, tag=None):
        gap = 100 if self.is_regular else int(self.rng.integers(50, 151))
        step = gap + (self.lineage[-1].step if self.lineage else 0)
        save = Save(step, next(self.tags) if tag is None else tag)
        self.lineage.append(save)
        self.milestones.discard(step)
        if self.has_milestones and len(self.lineage) % 4 == 1:
            self.milestones.add(step)
        return save

    def save(self, tag=None):
        save = self.next_save(tag)
        self.events.append(f"save {save}")
        stale = self.stale()
        if self.awaits_save and stale and save.step > min(stale):
            self.excuse = self.excuse or "it saved past the old steps"
        if save.step in self.on_disk:
            self.remove(save.step)
        self.write(save, self.now_and_then())
        self.awaits_save = False
        ordinary = [x for x in self.on_disk if x not in self.milestones]
        for step in ordinary[: -self.kept]:
            if step != save.step:
                self.remove(step, self.now_and_then())

    def stale(self):
        """The steps in the run that the trainer has gone back from."""
        return [k for k, save in self.on_disk.items() if save not in self.lineage]

    def go_back(self):
        bases = [x for x in self.lineage[:-1] if self.on_disk.get(x.step) == x]
        bases = [save for save in bases if save.tag != NAN]
        base = self.pick(bases) if bases and self.chance(0.85) else None
        deletes = base is None or self.chance(0.6)
        self.events.append(f"go back to {base}, deletes={deletes}")
        end = base.step if base else 0
        self.lineage = [save for save in self.lineage if save.step <= end]
        self.awaits_save = self.has_gone_back = self.may_cut = self.may_break = True
        if deletes:
            for step in self.stale():
                self.remove(step, self.now_and_then())
            self.drop_unfinished(after=end)
        elif self.chance(0.4):
            self.events.append(f"rewind to {end}")
            self.stop()
            with contextlib.suppress(ValueError):  # The same step twice is refused.
                self.rewind(end)
        self.look()
        self.save()

    def drop_unfinished(self, after):
        for name in list(self.files):
            step = name.split("/")[0].removeprefix("checkpoint-")
            if step.isdigit() and int(step) > after and int(step) not in self.on_disk:
                self.delete(name)

    def rewind(self, step):
        oe.posthoc.update_history(self.run, self.history, keep=self.means, rewind=step)
        assert self.manifest().last <= step

    # What does no harm.

    def hide_times(self):
        if self.stale():
            self.excuse = self.excuse or "a copy hid which steps were left behind"

    def touch(self):
        self.is_touch_unseen = True
        self.hide_times()
        for name in self.rng.permutation(list(self.files)):
            self.now += 10
            self.put(name, self.files[name])

    def write_samples(self):
        self.now += 10
        self.put(f"checkpoint-{self.pick(self.on_disk)}/eval/samples.npz", b"samples")

    def restore_from_a_copy(self):
        """The follower sees the run empty, and then half restored."""
        if not self.is_up:
            return self.touch()
        self.hide_times()
        # A diverged step that comes back after the newest looks like a new save.
        self.may_break |= any(save.tag == NAN for save in self.on_disk.values())
        files = dict(self.files)
        for name in files:
            self.delete(name)
        self.look(is_checked=False)
        for position, name in enumerate(self.rng.permutation(list(files))):
            self.now += 10
            self.put(name, files[name])
            if position == len(files) // 2:
                self.look(is_checked=False)

    def copy_elsewhere(self):
        manifest = self.manifest()
        if (
            self.is_up
            and manifest
            and self.on_disk.keys() & self.entered_saves(manifest)
        ):
            self.stop()
            self.run += "2"
            self.touch()

    def entered_saves(self, manifest):
        return set(manifest.steps) - set(self.stale())

    def copy_an_archived_step_back(self):
        entered = self.manifest().steps if self.manifest() else ()
        old = [x for x in self.archive if x in self.lineage and x.step in entered]
        old = [x for x in old if not self.names_in(x.step) and x in self.offered]
        if old:
            save = self.pick(old)
            self.write(save, self.now_and_then())
            self.look()
            self.remove(save.step)

    def leave_a_failed_save(self):
        name = self.pick(["-tmp", "_tmp", ".bak"])
        self.put(f"checkpoint-{self.lineage[-1].step + 1}{name}/config.json", b"{}")

    def finish_a_step_late(self):
        """It is half written, or not there, until the next one has been saved."""
        if self.stale():
            return
        save = self.next_save()
        self.late.add(save)
        self.may_break = True
        if self.chance(0.5):
            self.write(save, pause=lambda: True)
        self.save()
        self.look()
        self.write(save)
        newest = self.lineage[-1]
        self.on_disk[newest.step] = self.on_disk.pop(newest.step)

    def diverge(self):
        if not self.stale():
            self.may_break |= self.kept <= 2
            self.save(NAN)

    HARMLESS = (
        touch,
        write_samples,
        restore_from_a_copy,
        copy_elsewhere,
        copy_an_archived_step_back,
        leave_a_failed_save,
        finish_a_step_late,
        diverge,
    )

    # The follower.

    def manifest(self):
        return _manifest.read(_storage.locate(self.history))

    def stop(self):
        if self.follower:
            self.follower.__exit__()
        self.follower = None

    def update(self):
        if self.follower is None:
            writer = _updating.Writer(self.run, self.history, self.means, Options())
            self.follower = writer.__enter__()
        list(self.follower.update())

    def kill(self):
        self.events.append("kill")
        with killed_at(int(self.rng.integers(8))):
            self.update()
        self.follower = None
        _storage.remove(_storage.locate(f"{self.history}/follower.lease"))

    def look(self, is_checked=True):
        if not self.is_up:
            return
        before = self.manifest()
        self.note_what_files_cannot_show(before)
        if self.chance(0.12):
            self.kill()
        self.update()
        self.is_touch_unseen = False
        after = self.follower.manifest
        self.events.append(f"look: {list(after.means.values())} {list(after.breaks)}")
        if before and not self.may_cut:
            assert set(before.steps) <= set(after.steps), "A step was lost."
            assert after.set_aside == before.set_aside
        if is_checked:
            self.offered |= set(self.on_disk.values())
            is_settled = not (self.awaits_save or self.stale())
            if is_settled and after.last == self.lineage[-1].step:
                self.may_cut = False

    def note_what_files_cannot_show(self, manifest):
        if not manifest or not manifest.means:
            return self.hide_times()  # At its first look, any run may be a copy.
        if self.is_touch_unseen:
            self.hide_times()
        last = manifest.last
        is_abandoned = last not in [x.step for x in self.lineage if x in self.offered]
        new = [step for step in self.on_disk if step > last]
        is_unseen = not (last in self.on_disk or manifest.watch.has_fallen)
        if is_abandoned and is_unseen and len(new) == 1:
            self.excuse = self.excuse or "one new step came after an unseen rollback"

    # What must hold.

    def saves_in(self, run, size):
        """The tags in a window, which must have equal shares."""
        mean = run.reconstruct(last=size, step=run.steps[-1])["w"]
        (tags,) = np.nonzero(mean)
        np.testing.assert_allclose(mean[tags], np.full(size, 1 / size), rtol=1e-6)
        return set(tags.tolist())

    def check_windows(self, only_the_longest=True):
        """No window that is offered holds a save that the trainer has abandoned."""
        manifest = self.manifest()
        newest = self.lineage[-1]
        if not manifest or not manifest.means or self.awaits_save:
            return
        if not self.is_up:
            self.note_what_files_cannot_show(manifest)
            if NAN in [save.tag for save in self.on_disk.values()]:
                return  # Without the follower, an average of it fails and says why.
        run = oe.posthoc.load(self.run, history=self.history)
        if self.stale() and any(step > newest.step for step in breaks_of(run)):
            return  # A new step among the old ones gives a break, and no cut yet.
        if newest.tag == NAN and run.steps[-1] > newest.step:
            return
        if newest.step in manifest.left_out and run.steps[-1] > max(self.on_disk):
            # It may be a copy of the step that was left out, so the user must choose.
            with np.testing.assert_raises_regex(ValueError, "If it has gone back"):
                run.reconstruct(last=1)
            return
        sizes = run._points[-1].windows(run._points)
        for size in sizes[-1:] if only_the_longest else sizes:
            abandoned = self.saves_in(run, size) - {save.tag for save in self.lineage}
            assert self.excuse or not abandoned, f"last={size} holds {abandoned}."

    def check_the_end(self):
        self.is_up = True
        self.look()
        self.stop()
        self.check_windows(only_the_longest=False)
        manifest = self.manifest()
        names = {*manifest.means, *manifest.set_aside, "history.json"}
        assert set(_storage.listing(_storage.locate(self.history))) == names
        assert len(manifest.means) <= max(self.means, len(manifest.breaks) + 2)
        for name, steps in manifest.set_aside.items():
            mean = oe.load_weights(f"{self.history}/{name}")["w"]
            assert np.count_nonzero(mean) == len(steps)
        if not self.has_gone_back:
            due = {x.step for x in self.offered - self.late if x.tag != NAN}
            assert due <= set(manifest.steps), f"{due - set(manifest.steps)} is lost."
        if not self.may_break and (self.kept > 1 or self.is_regular):
            assert not manifest.breaks, manifest.breaks

    def tidy_up(self):
        """The trainer ends, and deletes its last step to keep a better one."""
        run = oe.posthoc.load(self.run, history=self.history)
        if len(self.on_disk) < 2 or self.stale() or run.steps[-1] != max(self.on_disk):
            return
        self.events.append("tidy up")
        self.remove(run.steps[-1])
        self.drop_unfinished(after=0)
        self.look()
        after = oe.posthoc.load(self.run, history=self.history)
        assert after.steps == run.steps
        longest = after._points[-1].windows(after._points)[-1]
        assert self.saves_in(after, longest) == self.saves_in(run, longest)

    def play(self):
        self.save()
        for _ in range(SAVES - 1):
            if self.chance(self.downtime):
                self.is_up = not self.is_up
                self.may_break = True
                self.events.append(f"up={self.is_up}")
                self.stop()
            self.look()
            if self.chance(0.4):
                event = self.pick(self.HARMLESS)
                self.events.append(event.__name__)
                event(self)
                self.look()
            if self.goes_back and self.chance(0.15):
                self.go_back()
                self.look()
                self.check_windows()
            else:
                self.save()
                if self.has_gone_back or self.chance(0.1):
                    self.look()
                    self.check_windows()
        self.check_the_end()
        self.tidy_up()


def play(where, kind, seed):
    """Plays one run, and returns its excuse, if it has one."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        simulation = Simulation(where, kind, seed, folder)
        try:
            simulation.play()
        except Exception as error:
            error.add_note(f"Seed {seed}, which keeps {simulation.kept}:")
            error.add_note("\n".join(simulation.events))
            raise
        finally:
            simulation.stop()
    return simulation.excuse


if __name__ == "__main__":
    place, form, first, end = sys.argv[1:]
    seeds = range(int(first), int(end))
    print(collections.Counter(play(place, form, seed) for seed in seeds))
