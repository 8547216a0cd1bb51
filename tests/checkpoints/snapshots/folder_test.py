"""The snapshot folder: resuming, crashes, damage and strays."""

import contextlib
import json
import shutil
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import commands, common

PARAMS = {"w": jnp.zeros(3)}

KILLED_WHILE_SAVING = """
import os, signal, sys
import jax.numpy as jnp
import optax_ema_ext as oe

tx, writer = oe.posthoc.track(), oe.posthoc.SnapshotWriter(sys.argv[1])
state = tx.init({"w": jnp.zeros(3)})

def kill_at_commit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("step_3"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_commit)
for n in (1.0, 2.0, 3.0):
    state = tx.update(None, state, {"w": jnp.full(3, n)})[1]
    writer.save(state, {"w": jnp.full(3, n)})
writer.close()
"""


def save(folder, values, state=None, start=PARAMS, dtype=None, **options):
    """Saves a snapshot after each of `values`. Returns the states."""
    tx = oe.posthoc.track(**options)
    states = [tx.init(start) if state is None else state]
    with oe.posthoc.SnapshotWriter(folder, dtype) as writer:
        for value in values:
            params = optax.tree.full_like(start, value)
            states.append(tx.update(None, states[-1], params)[1])
            writer.save(states[-1], params)
    return states


def mean(folder):
    run = oe.posthoc.load(folder)
    return round(float(run.reconstruct(weights=np.ones(run.steps[-1]))["w"][0]), 4)


class SnapshotsTest(common.TestCase):
    def test_a_resumed_run_sets_later_snapshots_aside(self):
        folder = self.folder()
        states = save(folder, [1, 2, 3, 4])
        before = commands.files(folder)
        with self.assertWarnsRegex(UserWarning, "sets aside 2 later.*0003_step_4"):
            state = save(folder, [5], states[1])[-1]
        self.assertEqual(mean(folder / "snapshot_0003_step_4"), 2.5)
        self.assertEqual((oe.posthoc.load(folder).steps, mean(folder)), ([1, 2], 3))
        save(folder, [9], state)
        self.assertEqual((oe.posthoc.load(folder).steps, mean(folder)), ([1, 2, 3], 5))
        self.assertLessEqual(before.items(), commands.files(folder).items())
        shutil.rmtree(folder / "snapshot_0004_step_2")  # The old step 2 stays aside.
        self.assertEqual(oe.posthoc.load(folder).steps, [1, 3])

    def test_a_kill_during_a_save_loses_only_that_snapshot(self):
        folder = self.folder()
        result = common.run(sys.executable, "-c", KILLED_WHILE_SAVING, folder)
        self.assertEqual(result.returncode, -signal.SIGKILL, result.stderr)
        self.assertLen(list(folder.iterdir()), 3)
        self.assertEqual((oe.posthoc.load(folder).steps, mean(folder)), ([1, 2], 1.5))
        save(folder, [6], save(self.folder(), [1, 2])[-1])
        self.assertEqual(mean(folder), 3)

    def test_the_arguments_may_be_donated_at_once(self):
        folder, tx = self.folder(), common.with_sgd(oe.posthoc.track())
        step = jax.jit(lambda s, p: common.climb(tx, p, 1, s), donate_argnums=(0, 1))
        params = {"w": jnp.zeros(2**21)}
        state = tx.init(params)
        with oe.posthoc.SnapshotWriter(folder) as writer:
            for _ in range(3):
                state, params = step(state, params)
                writer.save(state, params)
            jax.tree.map(lambda x: x.delete(), step(state, params))
        self.assertEqual(mean(folder), 2)

    def test_strays_spaces_relative_paths_and_a_trailing_slash(self):
        self.enter_context(contextlib.chdir(self.folder()))
        save("my runs/run 1 é/", [1, 2])
        for stray in (".DS_Store", "snapshot_0009_step_9", "notes.txt"):
            with open(f"my runs/run 1 é/{stray}", "w"):
                pass
        shutil.copytree(
            "my runs/run 1 é/snapshot_0000_step_1", "my runs/run 1 é/backup"
        )
        self.assertEqual(mean("./my runs/run 1 é/"), 1.5)

    def test_a_missing_folder_is_named(self):
        with self.assertRaisesRegex(FileNotFoundError, "no folder .*typo"):
            oe.posthoc.load(self.folder() / "typo")

    def test_an_empty_folder_is_refused(self):
        self.assertRaisesRegex(ValueError, "no finished snapshot", mean, self.folder())

    def test_one_snapshot_opens_by_its_own_path(self):
        folder = self.folder()
        save(folder, [1])
        (snapshot,) = folder.iterdir()
        self.assertEqual(mean(snapshot), 1)

    @parameterized.parameters(
        ("record/*", lambda data: data[:20]),
        ("record/*", lambda data: b"[]"),
        ("record/*", None),
        ("live/**/d/*", None),
        ("live/**/d/*", lambda data: data[:-9]),
        ("record/*", lambda data: data.replace(b'"live": ', b'"live": 1')),
    )
    def test_damage_names_the_snapshot(self, pattern, spoil):
        folder = self.folder()
        save(folder, [1, 2])
        for path in folder.glob(f"*step_2/{pattern}"):
            if spoil:
                path.write_bytes(spoil(path.read_bytes()))
            else:
                path.unlink()
        self.assertRaisesRegex(ValueError, "step_2 is damaged.*move it", mean, folder)
        shutil.rmtree(folder / "snapshot_0001_step_2")
        self.assertEqual(mean(folder), 1)

    def test_a_newer_format(self):
        folder = self.folder()
        save(folder, [1])
        next(folder.glob("*/record/*")).write_text(json.dumps({"format": 2}))
        for use in (oe.posthoc.load, oe.posthoc.SnapshotWriter):
            self.assertRaisesRegex(ValueError, "format 2.*Upgrade", use, folder)

    @parameterized.parameters(
        ({"every": 2}, "every is 2 against 1"),
        ({"sigma_rels": [0.2]}, r"sigma_rels is \[0.2\] against \[0.05, 0.1\]"),
        ({"start": {"w": jnp.zeros(4)}}, r"shape of 'w' is \(4,\) against \(3,\)"),
        ({"start": {"w": jnp.ones(3)}}, "started from different weights"),
    )
    def test_another_run_is_refused(self, options, message):
        folder = self.folder()
        save(folder, [1])
        before = commands.files(folder)
        self.assertRaisesRegex(ValueError, message, save, folder, [1], **options)
        self.assertEqual(commands.files(folder), before)

    def test_another_runs_snapshot_copied_in(self):
        folder, other = self.folder(), self.folder()
        save(folder, [1])
        save(other, [5, 6])
        shutil.move(other / "snapshot_0001_step_2", folder)
        self.assertRaisesRegex(ValueError, "mixes two runs", mean, folder)

    def test_states_that_the_solver_would_misread_are_refused(self):
        tx = oe.posthoc.track()
        state = tx.update(None, tx.init(PARAMS), PARAMS)[1]
        reset = oe.reset_ema(state, PARAMS, name="power_0.1")
        changed = oe.posthoc.track(every=2).update(None, state, PARAMS)[1]
        with oe.posthoc.SnapshotWriter(self.folder()) as writer:
            for bad, message in (
                (oe.power_ema(0.1, name="power_0.1").init(PARAMS), "no tracker"),
                (oe.reset_ema(reset, PARAMS, name="power_0.05"), "after reset_ema"),
                (changed, "`every` changed"),
                (jax.vmap(tx.init)(PARAMS), "After pmap or vmap"),
            ):
                self.assertRaisesRegex(ValueError, message, writer.save, bad, PARAMS)

    def test_overflow_in_a_narrow_dtype_is_refused(self):
        with self.assertRaisesRegex(ValueError, "'w' has values too large for float16"):
            save(self.folder(), [1e6], dtype=jnp.float16)


if __name__ == "__main__":
    absltest.main()
