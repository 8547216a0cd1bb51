"""Kills, full disks, moved snapshots and second writers lose nothing."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import sys
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.formats.zarr import _zarr_writer
from optax_ema_ext._checkpoints.snapshots import _folder, _retention
from tests import commands, common, stored

TX, START = oe.posthoc.track(), {"b": jnp.zeros(3), "w": jnp.zeros(3)}
FULL = OSError(errno.ENOSPC, "No space left on device")
WATCHERS = []
CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir"}
sys.addaudithook(lambda event, _: event in CHANGES and [watch() for watch in WATCHERS])

NEVER_CLOSED = """
import sys, jax.numpy as jnp, optax_ema_ext as oe
params = jnp.zeros(2**22)
oe.posthoc.SnapshotWriter(sys.argv[1]).save(oe.posthoc.track().init(params), params)
"""


def at(step, sign=1):
    """The state and the weights of a run whose weights are n after update n."""
    state, params = TX.init(START), START
    for n in range(1, step + 1):
        params = jax.tree.map(lambda x, n=n: x + sign * n, START)
        state = jax.jit(TX.update)(None, state, params)[1]
    return state, params


def save(folder, *steps, sign=1, **options):
    with oe.posthoc.SnapshotWriter(folder, **options) as writer:
        for step in steps:
            writer.save(*at(step, sign))
    return folder


def steps(folder):
    """The run's steps, after reading what was saved at each."""
    run = oe.posthoc.load(folder)
    for step in run.steps:
        assert abs(run.reconstruct(last=1, step=step)["w"][0]) == step
    return run.steps


class KillTest(common.TestCase):
    def moments(self, folder, action):
        """Copies of `folder`, as a kill before each change to it would leave it."""
        copies, root, numbers = [], self.folder(), itertools.count()
        lock, copying = threading.RLock(), False

        def copy():
            nonlocal copying
            with lock:  # Other threads wait with their changes.
                if copying:  # The copy's own changes come here too.
                    return
                copying, path = True, root / str(next(numbers))
                # TensorStore moves its files unseen, and may tear a copy.
                with contextlib.suppress(OSError):
                    copies.append(shutil.copytree(folder, path, symlinks=True))
                copying = False

        WATCHERS.append(copy)
        try:
            action()
        finally:
            WATCHERS.clear()
        self.assertGreater(len(copies), 3)
        return [*copies, folder]

    def test_during_a_save_and_its_thinning(self):
        folder = save(self.folder(), 1, 4)
        moments = self.moments(folder, lambda: save(folder, 6, max_to_keep=2))
        by_names = {tuple(sorted(os.listdir(x))): x for x in moments}
        found = {tuple(oe.posthoc.load(x).steps) for x in moments}
        self.assertEqual(found, {(1, 4), (1, 4, 6), (4, 6)})
        for moment in by_names.values():
            self.assertEqual(steps(save(moment, 7))[-1], 7)
            self.assertEmpty(list(moment.glob("snapshot*.*")))

    @parameterized.parameters("out", "out.safetensors")
    def test_during_an_overwrite(self, name):
        run, folder = oe.posthoc.load(save(self.folder(), 1, 2)), self.folder()
        run.export(run.fit(last=1), folder / name)
        fit, found = run.fit(last=2), set()
        for moment in self.moments(
            folder, lambda: run.export(fit, folder / name, overwrite=True)
        ):
            # Between the two renames that replace a folder, the old one lies beside.
            (path,) = list(moment.glob(name)) or moment.glob("*.replaced-*")
            found.add(stored.read(path)["w"][0])
        self.assertEqual((found, os.listdir(folder)), ({2, 1.5}, [name]))

    def test_a_full_disk_during_an_overwrite(self):
        run, folder = oe.posthoc.load(save(self.folder(), 1, 2)), self.folder()
        run.export(run.fit(last=1), folder / "out")
        before = commands.files(folder)
        with (
            mock.patch.object(_zarr_writer.Writer, "write", side_effect=FULL),
            self.assertRaisesRegex(OSError, "No space"),
        ):
            run.export(run.fit(last=2), folder / "out", overwrite=True)
        self.assertEqual(commands.files(folder), before)

    def test_a_program_that_ends_without_close(self):
        folder = self.folder()
        result = common.run(sys.executable, "-c", NEVER_CLOSED, folder)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertEqual(oe.posthoc.load(folder).steps, [0])


class WriterTest(common.TestCase):
    def test_a_second_writer_is_refused(self):
        folder = self.folder()
        with oe.posthoc.SnapshotWriter(folder) as late:
            save(folder, 1)
            with self.assertRaisesRegex(ValueError, "this writer did not write"):
                late.save(*at(2, sign=-1))
        self.assertEqual(steps(folder), [1])

    def test_weights_that_turn_nan(self):
        folder = save(self.folder(), 1, 2)
        with self.assertWarnsRegex(UserWarning, "At step 3 .* NaN or infinity in 'b'"):
            save(folder, 3, sign=np.nan)
        with self.assertRaisesRegex(ValueError, "step_3 has NaN"):
            oe.posthoc.load(folder).reconstruct(0.2)

    def test_an_abandoned_branch_does_not_count_again(self):
        folder = save(self.folder(), 1, 2, 3)
        with self.assertWarnsRegex(UserWarning, "sets aside"):
            save(folder, 2, sign=-1)
        shutil.rmtree(folder / "snapshot_0003_step_2")
        with self.assertWarnsRegex(UserWarning, "resumed at snapshot_0003_step_2"):
            self.assertEqual(steps(folder), [1])

    def test_archived_snapshots_count_when_they_are_back(self):
        folder, archive = save(self.folder(), 1, 2), self.folder()
        for path in list(folder.iterdir())[:1]:
            moved = shutil.move(path, archive)
        save(folder, 3)
        shutil.move(moved, folder)
        self.assertEqual(steps(folder), [1, 2, 3])

    def test_a_folder_that_cannot_be_written_fails_at_once(self):
        (blocker := self.folder() / "file").touch()
        with self.assertRaisesRegex(OSError, "Cannot write snapshots"):
            oe.posthoc.SnapshotWriter(blocker / "run")

    def test_after_a_full_disk_the_next_save_is_tried(self):
        folder, real = self.folder(), ocp.PyTreeCheckpointHandler.finalize

        def finalize(handler, directory):
            if "step_1" in str(directory):
                raise FULL
            real(handler, directory)

        self.enter_context(
            mock.patch.object(ocp.PyTreeCheckpointHandler, "finalize", finalize)
        )
        with oe.posthoc.SnapshotWriter(folder) as writer:
            writer.save(*at(1))
            with self.assertRaisesRegex(OSError, "step 1 could not be written"):
                writer.save(*at(2))
        self.assertEqual(os.listdir(folder), ["snapshot_0001_step_2"])
        self.assertEqual(steps(folder), [2])

    def test_a_snapshot_that_is_thinned_while_the_run_is_opened(self):
        folder, real = save(self.folder(), 1, 2), _folder.read_record

        def read(path):
            shutil.rmtree(folder / "snapshot_0000_step_1", ignore_errors=True)
            return real(path)

        with mock.patch.object(_folder, "read_record", read):
            self.assertEqual(steps(folder), [2])

    def test_a_half_copied_snapshot(self):
        folder = save(self.folder(), 1, 2)
        shutil.rmtree(folder / "snapshot_0001_step_2/live")
        with self.assertWarnsRegex(UserWarning, "step_2 is damaged"):
            save(folder, 3)
        self.assertRaisesRegex(ValueError, "step_2 is damaged.*half", steps, folder)

    @parameterized.parameters(
        {"paths": [["w"], ["b"]]}, {"shapes": [[3], [4]]}, {"step": 10**12}
    )
    def test_a_record_that_was_changed(self, **change):
        folder = save(self.folder(), 1, 2)
        path = folder / "snapshot_0001_step_2/record/metadata"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
        self.assertRaisesRegex(ValueError, "step_2 is damaged", steps, folder)

    def test_float8_weights(self):
        folder, params = self.folder(), {"w": jnp.full(3, 1.5, jnp.float8_e4m3fn)}
        with oe.posthoc.SnapshotWriter(folder) as writer:
            writer.save(TX.init(params), params)
        found = oe.posthoc.load(folder).reconstruct(0.1, like=params)
        common.assert_same_bits(found, params)

    def test_trackers_that_differ_between_groups(self):
        for other in (oe.posthoc.track(every=2), oe.posthoc.track([0.05, 0.2])):
            state = TX.init({"b": START["b"]}), other.init({"w": START["w"]})
            with (
                oe.posthoc.SnapshotWriter(self.folder()) as writer,
                self.assertRaisesRegex(ValueError, "two trackers differ"),
            ):
                writer.save(state, START)

    def test_a_save_reads_no_earlier_record(self):
        with oe.posthoc.SnapshotWriter(save(self.folder(), 1, 2)) as writer:
            read = self.enter_context(mock.patch.object(_folder, "read_record"))
            writer.save(*at(3))
        read.assert_not_called()

    def test_max_to_keep_takes_what_was_set_aside_first(self):
        folder = save(self.folder(), 1, 2, 3)
        with self.assertWarnsRegex(UserWarning, "until max_to_keep"):
            save(folder, 2, 5, sign=-1, max_to_keep=3)
        self.assertEqual(steps(folder), [1, 2, 5])
        self.assertEqual(steps(save(folder, 8, max_to_keep=3)), [2, 5, 8])
        self.assertEqual(steps(save(folder, 9, max_to_keep=1)), [9])

    def test_a_second_run_from_the_same_weights_deletes_nothing_of_the_first(self):
        folder = save(self.folder(), 2, 4, 6, max_to_keep=3)
        with self.assertWarnsRegex(UserWarning, r"sets aside 2 .*\)\.$"):
            save(folder, 2, 4, 6, 8, sign=-1, max_to_keep=3)
        self.assertLen(steps(save(folder, 9, sign=-1, max_to_keep=3)), 3)
        self.assertEqual(steps(folder / "snapshot_0002_step_6"), [2, 4, 6])

    def test_thinning_keeps_the_gaps_even(self):
        kept = []
        for n in range(1, 201):
            kept.append(_folder.Name(n, n))
            doomed = _retention.thinned(set(kept), kept, 16)
            kept = [name for name in kept if name not in doomed]
            self.assertEqual((len(kept), kept[-1].step), (min(n, 16), n))
            self.assertLessEqual(np.diff([0, *(x.step for x in kept)]).max(), n / 8 + 1)


if __name__ == "__main__":
    absltest.main()
