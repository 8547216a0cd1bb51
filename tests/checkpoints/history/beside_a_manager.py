"""The follower polls as fast as it can, beside a real `CheckpointManager`.

    python -m tests.checkpoints.history.beside_a_manager [SAVES]

It must see no rollback. Where the manager waits for the follower to keep up, there must
be no break either. Where it does not, the follower misses steps.
"""

import pathlib
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import orbax.checkpoint as ocp

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.history import _manifest
from optax_ema_ext._checkpoints.storage import _storage


def read(history):
    return _manifest.read(_storage.locate(history))


def check(folder, saves, kept, waits):
    run, history, log = folder / "run", folder / "history", folder / "log"
    flags = f"--history={history}", "--poll=1e-9", f"--until={saves}"
    command = [sys.executable, "-m", "optax_ema_ext", "follow", run, *flags]
    options = ocp.CheckpointManagerOptions(max_to_keep=kept, keep_period=500)
    with (
        open(log, "w") as out,
        subprocess.Popen(command, stdout=out, stderr=out) as child,
    ):
        try:
            while not (history / _manifest.NAME).exists():
                time.sleep(0.05)
            with ocp.CheckpointManager(run, options=options) as manager:
                for step in range(saves + 1):
                    while waits and read(history).last < step - max(kept - 1, 1):
                        manager.wait_until_finished()
                        time.sleep(0.005)
                    weights = {"w": np.full(8, step, np.float32)}
                    manager.save(step, args=ocp.args.StandardSave(weights))
            assert child.wait(600) == 0, log.read_text()
        finally:
            child.send_signal(signal.SIGKILL)

    manifest = read(history)
    entered = log.read_text().count("Took in step")
    assert not (manifest.abandoned or manifest.set_aside), "It saw a rollback."
    assert len(manifest.steps) == entered
    assert not waits or (entered, manifest.breaks) == (saves + 1, {}), manifest.breaks
    whole = oe.posthoc.load(run, history=history).select(
        manifest.steps[-manifest.windows[-1] :]
    )
    mean = whole.reconstruct(last=len(whole.steps))["w"]
    np.testing.assert_allclose(mean, np.mean(whole.steps), rtol=1e-5)
    print(
        f"Keeping {kept}: {entered} of {saves + 1} saves entered, with no rollback and "
        f"{len(manifest.breaks)} breaks."
    )


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    for most, is_patient in ((3, True), (1, True), (3, False)):
        with tempfile.TemporaryDirectory() as name:
            check(pathlib.Path(name), count, most, is_patient)
