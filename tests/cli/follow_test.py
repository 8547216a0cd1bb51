"""`optax-ema follow`, beside real trainers and evaluations in other processes."""

import json
import os
import pathlib
import re
import shlex
import signal
import sys
import threading
import time
from unittest import mock

import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.history import _looking, _manifest
from tests import commands, common, stored
from tests.checkpoints.history.runs import assert_true_means, grow, means, save, weights
from tests.commands import is_running, lines, wait_for

P = pathlib.Path
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
TRUE = "--evaluate='true {}'"
FOLLOW = "follow", "run", "--history=history", "--poll=0.02"
# It waits for the follower before it lets the manager delete a step.
TRAINER = """
import json, pathlib, time
import numpy as np, optax, orbax.checkpoint as ocp
from tests.checkpoints.history.runs import weights
options = ocp.CheckpointManagerOptions(max_to_keep=3)
with ocp.CheckpointManager(pathlib.Path("run").resolve(), options=options) as manager:
    for step in range(1, 15):
        params = {"w": weights(step)}
        state = {"params": params, "opt_state": optax.adam(0.1).init(params)}
        path = pathlib.Path("history/history.json")
        while step > 3 and str(step - 3) not in json.loads(path.read_text())["weights"]:
            time.sleep(0.01)
        manager.save(step, args=ocp.args.StandardSave(state))
"""
EVALUATE = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: os.remove("hold"))  # It then prints a score.
open("started", "a").write(f"{sys.argv[2]} {os.getpid()}\\n")
while os.path.exists("hold"):
    time.sleep(0.01)
print("loss:", abs(int(sys.argv[2][5:]) - 8) / (not os.path.exists("broken")))
"""


def entered():
    return (found := _manifest.read(P("history").resolve())) and found.steps


def evaluating():
    P("eval.py").write_text(EVALUATE)
    return (
        f"--evaluate={shlex.quote(sys.executable)} -S eval.py {{}} {{name}}",
        "--score=loss",
    )


class FollowTest(commands.FolderTestCase):
    def test_beside_a_manager_that_keeps_three(self):
        with commands.started(*FOLLOW, "--keep=4", "--until=14") as follower:
            wait_for(P("history/history.json").exists)
            result = common.run(sys.executable, "-c", TRAINER)
            self.assertEqual(result.returncode, 0, result.stderr)
            out, err = follower.communicate(timeout=60)
        self.assertEqual(follower.returncode, 0, err)
        self.assertEqual(
            [x.split()[5] for x in out.splitlines()], [f"{n}." for n in range(1, 15)]
        )
        self.assertCountEqual(os.listdir("run"), ["12", "13", "14"])
        self.assertLen(assert_true_means(weights, name="params.w").steps, 14)
        self.succeeds("average", *FOLLOW[1:3], "--last=14", "--drop_in", "--output=out")
        with ocp.CheckpointManager(P("out").resolve()) as manager:
            found = manager.restore(14, args=ocp.args.StandardRestore())
        mean = np.mean([weights(n) for n in range(1, 15)], 0, float)
        np.testing.assert_allclose(found["params"]["w"].astype(float), mean, rtol=2**-8)

    @parameterized.parameters(0, 1)
    def test_kills_and_rollbacks_at_random_moments(self, seed):
        rng, values, step = np.random.default_rng(seed), {}, 0
        for turn in range(4):
            before = entered() or []
            if went_back := (turn == 2 and step - int(rng.integers(1, 4))):
                for later in range(went_back + 1, step + 1):
                    os.remove(f"run/{later}.safetensors")
                step = went_back
            for step in range(step + 1, step + 13):  # noqa: B020
                values[step] = int(rng.integers(1, 99))
                save(step, values[step], keep=99)
            run = commands.files(P("run"))
            with commands.started(*FOLLOW, "--keep=3") as follower:
                follower.stdout.readline()
                time.sleep(rng.uniform(0, 0.08))
            self.assertEqual(entered(), list(range(1, len(entered()) + 1)))
            self.assertTrue(went_back or len(entered()) > len(before))
            self.assertEqual(commands.files(P("run")), run)
            assert_true_means(values.get)
        self.succeeds(*FOLLOW, "--keep=3", "--once")
        os.rename("run", "gone")
        self.assertLen(assert_true_means(values.get).steps, step)
        self.assertCountEqual(os.listdir("history"), [*means(), "history.json"])
        history = _manifest.read(P("history").resolve())
        self.assertLen(history.means, 3)
        self.assertCountEqual(means(), [*history.means, *history.set_aside])

    def test_it_outlives_a_storage_error_and_waits_for_the_first_save(self):
        real, events = (
            _looking._checkpoints_in,
            iter(["none", "none", "error", "error", "save"]),
        )

        def checkpoints(*arguments):
            if (event := next(events)) == "error":
                raise OSError("The storage is away.")
            if event == "save":
                save(1)
            return real(*arguments)

        with mock.patch.object(_looking, "_checkpoints_in", checkpoints):
            status, out, err = commands.command(*FOLLOW, "--until=1")
        self.assertEqual(status, 0)
        self.assertRegex(out, rf"\A{TIME} Took in step 1. .* the last checkpoint.\n\Z")
        self.assertRegex(
            err, r"\A.*no finished checkpoint.*\n.*is away. Trying again.*\n\Z"
        )

    def test_it_says_when_it_cannot_keep_up(self):
        def report(line):
            if "step 1." in line:
                save(2)
                save(3)
            if "step 3." in line:
                threading.Timer(0.1, save, [4]).start()

        save(1)
        with self.assertWarnsRegex(UserWarning, "saved 2 steps .* cannot keep up"):
            oe.posthoc.follow("run", "history", until=4, poll=0.05, report=report)

    def test_evaluating_never_delays_a_step_and_a_failure_is_outlived(self):
        grow(*range(1, 9))
        P("hold").touch()
        flags = *evaluating(), "--record=scores.jsonl", "--plot=curve.svg", "--budget=4"
        with commands.started(*FOLLOW, *flags, "--until=14") as follower:
            wait_for(lambda: lines("started"))
            for step in range(9, 13):
                save(step)
                wait_for(lambda step=step: entered()[-1] == step)
            os.remove("hold")
            wait_for(lambda: len(lines("scores.jsonl")) == 8)
            P("broken").touch()
            save(13)
            while "step 13 failed" not in follower.stderr.readline():
                self.assertIsNone(follower.poll())
            os.remove("broken")
            save(14)
            out, _ = follower.communicate(timeout=60)
        self.assertEqual(follower.returncode, 0)
        rows = [(x["step"], x["name"]) for x in map(json.loads, lines("scores.jsonl"))]
        self.assertEqual(sorted({step for step, _ in rows}), [8, 12, 14])
        self.assertIn("At step 8, last=8 is best, with the loss 0 against 7 for", out)
        # The next search starts at the window that is nearest to that one.
        self.assertIn(rows[5], [(12, f"last={k}") for k in (7, 8, 9)])
        self.assertIn("<!-- best average -->", P("curve.svg").read_text())
        self.assertCountEqual(
            os.listdir("history"), [*means(), "history.json", "best", "best.json"]
        )
        self.assertLen(means(), 8)

    def test_a_search_with_its_record_writes_its_best_and_evaluates_nothing(self):
        flags = *evaluating(), "--budget=3"
        for step in range(1, 13):
            grow(step)
            if step > 8:
                out = commands.command(*FOLLOW, *flags, "--once")[1]
        best, count = re.search(r"(last=\d+) is best", out)[1], len(lines("started"))
        flags = *FOLLOW[1:3], *flags, "--record=history/scores.jsonl"
        for budget in "--budget=3", "--budget=1":
            out = commands.command("search", *flags, budget)[1]
            self.assertRegex(out, rf"{best} .* best")
        self.assertGreater(int(best[5:]), 4)  # A new search would not get so far.
        self.assertLen(lines("started"), count)

    def test_each_line_has_a_time_and_an_evaluations_has_its_candidate(self):
        grow(1, 2)
        flag = "--evaluate=sh -c 'echo from {step} >&2; echo loss: 1' {}"
        status, out, err = commands.command(*FOLLOW, flag, "--once")
        self.assertEqual(status, 0, err)
        for line in (out + err).splitlines():
            self.assertRegex(line, rf"\A{TIME} ")
        self.assertIn(" [step 2, last=2] from 2\n", err)
        self.assertIn(" [step 2, last=1] loss: 1\n", err)

    def test_info_says_whether_a_follower_is_alive(self):
        grow(1)
        with commands.started(*FOLLOW) as follower:
            wait_for(P("history/follower.lease").exists)
            out = self.succeeds("info", *FOLLOW[1:3])
            self.assertIn(f"A follower is running: process {follower.pid} ", out)
        self.assertIn("No follower is running.", self.succeeds("info", *FOLLOW[1:3]))

    def test_tensorboard_without_its_extra(self):
        with mock.patch.dict(sys.modules, tensorboardX=None):
            status, _, err = commands.command(*FOLLOW, *evaluating(), "--tensorboard=x")
        self.assertEqual(status, 1)
        self.assertRegex(err, r"\A.*`tensorboard` extra.\n\Z")
        self.assertEqual(os.listdir(), ["eval.py"])

    def test_once_fails_if_its_search_does(self):
        grow(1)
        P("broken").touch()
        self.assertEqual(commands.command(*FOLLOW, *evaluating(), "--once")[0], 1)

    def test_a_signal_ends_its_evaluation_too(self):
        grow(1)
        P("hold").touch()
        with commands.started(*FOLLOW, *evaluating()) as follower:
            wait_for(lambda: lines("started"))
            follower.send_signal(signal.SIGTERM)
            _, err = follower.communicate(timeout=60)
        self.assertRegex(err, rf"loss: 7.0\n{TIME} optax-ema: Interrupted.\n\Z")
        self.assertEmpty(lines("history/scores.jsonl"))
        self.assertFalse(is_running(lines("started")[0].split()[1]))
        self.assertCountEqual(
            os.listdir("history"),
            [*means(), "history.json", "scores.jsonl", "best.json"],
        )

    @parameterized.parameters(
        ("--keep=1", "at least 2"),
        ("--until=0", "No step up to 0"),
        ("--poll=0", "above 0"),
        ("--plot=a.png", "needs --evaluate"),
        ("--output=best", "needs --evaluate"),
        ("--idle=0", "above 0"),
        ("--idle=1 --once", "Pass only one"),
        (f"{TRUE} --score_pattern=loss", "exactly one group"),
        (f"{TRUE} --jobs=0", "`jobs` must be"),
        (f"{TRUE} --dtype=int8", "`dtype` must be"),
        (f"{TRUE} --output=a.npz --drop_in", "names a file"),
        (f"{TRUE} --output=run/best", "overlaps the input"),
        (f"{TRUE} --output=.", "overlaps the input"),
        (f"{TRUE} --output=history/best", "overlaps --history"),
        (f"{TRUE} --output=out --plot=out/a.png", "overlaps --plot"),
        (f"{TRUE} --tensorboard=run/1.safetensors", "needs a folder"),
        ("--evaluate=true", "needs {}"),
        ("--root=typo", "no arrays under the root"),
    )
    def test_bad_input_ends_it_at_once(self, flag, message):
        stored.file(P("run/1.safetensors"), stored.level(1))
        status, _, err = commands.command(*FOLLOW, *shlex.split(flag))
        self.assertEqual(status, 1)
        self.assertRegex(err, rf"\A{TIME} optax-ema: .*{message}.*\n\Z")
        self.succeeds(*FOLLOW, "--once")


if __name__ == "__main__":
    absltest.main()
