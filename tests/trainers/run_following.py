"""Follows a MaxText run that keeps two checkpoints, and resumes it from the best."""

import json
import re
import shlex
import shutil
import subprocess

import numpy as np

from tests.trainers import judge, run_maxtext

STEPS, EVERY, KEPT = 3000, 200, 2
IDEAL = 1100  # The run "overfits" after this: the score is the distance from there.
EVALUATE = """
import sys
import jax, numpy as np
import optax_ema_ext as oe

def weights(paths):
    run = oe.posthoc.load(paths, root="items/params")
    leaves = jax.tree.leaves(run.reconstruct(last=len(run.steps)))
    return np.concatenate([np.ravel(x) for x in leaves])

print("distance:", np.linalg.norm(weights(sys.argv[1]) - weights(sys.argv[2:])))
"""


def follow(program, command, folder):
    """Returns the follower's log. MaxText trains at its own pace, and never waits."""
    (folder / "eval.py").write_text(EVALUATE)
    reference = folder / "reference" / program.checkpoints
    ideal = [reference / str(IDEAL + x) for x in (-EVERY // 2, EVERY // 2)]
    evaluate = [command.with_name("python"), folder / "eval.py", "{}", *ideal]
    words = [
        *(command, "follow", folder / "run" / program.checkpoints),
        f"--history={folder / 'history'}",
        f"--evaluate={shlex.join(map(str, evaluate))}",
        f"--output={folder / 'best' / program.checkpoints}",
        *("--drop_in", "--budget=2", "--poll=0.1", "--idle=60"),
    ]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as follower:
        try:
            keeping = f"max_num_checkpoints_to_keep={KEPT}"
            program.train(folder / "run", STEPS, EVERY, keeping)
            log, _ = follower.communicate(timeout=600)
        finally:
            follower.kill()
    assert follower.returncode == 0 and "No step has arrived" in log, log
    return log


def check(program, command, folder):
    """Yields a line for each check that passes."""
    # The runs are seeded, so this one has every checkpoint that the other deletes.
    reference, best = folder / "reference", folder / "best"
    program.train(reference, STEPS, EVERY)
    log = follow(program, command, folder)
    saved = judge.numbers(program, reference)
    entered = list(map(int, re.findall(r"Took in step (\d+)", log)))
    assert entered == saved, log
    assert judge.numbers(program, folder / "run") == saved[-KEPT:]
    yield f"follows {len(saved)} checkpoints, of which MaxText kept {KEPT}, and ends"

    lines = (folder / "history/scores.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines))
    winner = min(rows, key=lambda row: row["score"])
    step, count = winner["step"], int(winner["name"].removeprefix("last="))
    assert rows[-1]["step"] == STEPS and step not in saved[-KEPT:], rows
    assert judge.numbers(program, best) == [step]
    yield f"keeps last={count} at step {step}, the best of {len(rows)} evaluations"

    window = [x for x in saved if x <= step][-count:]
    inputs = [program.serve(reference, x) for x in window]
    for later in saved[saved.index(step) + 1 :]:
        shutil.rmtree(reference / program.checkpoints / str(later))
    last, state = program.restore(reference), program.restore(best)
    for name in inputs[0]:
        values = [x[name] for x in inputs]
        error = abs(state.weights[name] - np.mean(values, 0, np.float64))
        assert (error <= 4 * 2**-24 * np.max(np.abs(values), 0)).all(), name
    assert state.step == last.step
    judge.assert_equal(state.optimizer, last.optimizer)
    yield f"restores that mean, step {state.step} and that step's optimizer's state"

    program.train(best, step + 1, 1)
    after = program.restore(best)
    near = judge.distance(after.weights, state.weights)
    far = judge.distance(after.weights, program.restore(folder / "run").weights)
    assert after.step == state.step + 1 and 0 < near < far / 10, (after.step, near, far)
    yield f"resumes: one update, {near:.3f} from the best and {far:.3f} from the last"


class Longer(run_maxtext.MaxText):
    """Its learning rate lasts for the whole of this run."""

    def train(self, home, steps, every, *more):
        schedule = f"learning_rate_schedule_steps={2 * STEPS}"
        super().train(home, steps, every, schedule, *more)


if __name__ == "__main__":
    judge.main(Longer(), check=check)
