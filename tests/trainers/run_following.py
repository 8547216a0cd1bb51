"""Follows a MaxText run that keeps two checkpoints, and resumes it from the average."""

import shutil
import subprocess

import numpy as np

from tests.trainers import judge, run_maxtext

STEPS, EVERY, KEPT = 22, 2, 2


def check(program, command, folder):
    """Yields a line for each check that passes."""
    run, history, output = folder / "run", folder / "history", folder / "resumed"
    source, copies = run / program.checkpoints, folder / "copies"
    common = source, f"--history={history}"
    follow = command, "follow", *common, "--keep=4", "--poll=0.05", f"--until={STEPS}"
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as follower:
        try:
            # This tiny model saves far more often than a real one, so it is run in
            # parts. Each waits for the follower, and gives the test a copy of its
            # steps.
            for end in range(EVERY, STEPS + 1, EVERY * KEPT):
                program.train(run, end, EVERY, f"max_num_checkpoints_to_keep={KEPT}")
                assert any(f"Took in step {end}." in x for x in follower.stdout)
                shutil.copytree(run, copies, dirs_exist_ok=True)
            assert follower.wait(60) == 0
        finally:
            follower.kill()
    steps = judge.numbers(program, copies)
    assert steps == list(range(0, STEPS + 1, EVERY)), steps
    assert judge.numbers(program, run) == steps[-KEPT:]
    yield f"follows {len(steps)} checkpoints, of which MaxText has kept {KEPT}"

    inputs, last = [program.serve(copies, n) for n in steps], program.restore(run)
    mean = {k: np.mean([x[k] for x in inputs], 0, np.float64) for k in inputs[0]}
    flags = f"--last={len(steps)}", "--drop_in", f"--output={output / source.name}"
    subprocess.run([command, "average", *common, *flags], check=True)
    state = program.restore(output)
    for name, value in mean.items():
        bound = 4 * 2**-24 * np.max([abs(x[name]) for x in inputs], 0)
        assert (abs(state.weights[name] - value) <= bound).all(), name
    assert state.step == last.step
    judge.assert_equal(state.optimizer, last.optimizer)
    yield f"restores their mean, step {state.step} and the last optimizer's state"

    program.train(output, STEPS + 1, 1)
    after = program.restore(output)
    near, far = (judge.distance(after.weights, x) for x in (mean, last.weights))
    assert after.step == last.step + 1 and 0 < near < far / 2, (after.step, near, far)
    yield f"resumes: one update, {near:.3f} from the mean and {far:.3f} from the last"


if __name__ == "__main__":
    judge.main(run_maxtext.MaxText(), check=check)
