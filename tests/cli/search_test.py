"""`optax-ema search`, with real evaluation processes."""

import collections
import json
import os
import pathlib
import shlex
import shutil
import signal
import sys
import time
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from tests import bucket, commands, stored
from tests.commands import is_running, lines, wait_for

P = pathlib.Path
# It reads a weight from the safetensors file, and is best where that is 6.5.
EVALUATE = """
import glob, json, os, struct, subprocess, sys, time
path, name, job = sys.argv[1:]
(file,) = glob.glob(glob.escape(path) + "/**/model.safetensors", recursive=True)
w = struct.unpack("<f", open(file, "rb").read()[-4:])[0]
open("started", "a").write(name + "\\n")
{more}
print("Evaluating 3 batches")
print(json.dumps({{"loss": abs(w - 6.5), "epoch": 3.0}}))
print("Done with", path)
"""
SLURM = {
    "python": f'exec {shlex.quote(sys.executable)} -S "$@"',
    "srun": 'shift; exec "$@"',
    "sbatch": 'echo Submitted job 4101; sh -c "${4#--wrap=}" >"${3#--output=}" 2>&1',
}


def search(more="pass"):
    P("eval.py").write_text(EVALUATE.format(more=more))
    command = f"{shlex.quote(sys.executable)} -S eval.py {{}} {{name}} {{job}}"
    return "search", "run", f"--evaluate={command}", "--score=loss"


class SearchCommandTest(commands.FolderTestCase):
    def setUp(self):
        super().setUp()
        stored.trainer_run(*map(stored.level, range(1, 9)), shards=1)

    def test_the_best_candidate_becomes_the_output(self):
        output = "a b/loss 9 it's $x; {job}"
        count = "assert len(glob.glob('a b/*.candidate-*')) <= 2"
        flags = *search(count), f"--output={output}", "--drop_in", "--exclude=b"
        with commands.reads() as read:
            out = self.succeeds(*flags, warning="Evaluating 3")
        self.assertRegex(
            out, r"(?s)\Alast=1: 1.5\n.*average +loss\n.*last=4 +0  best\n.*Wrote"
        )
        windows = [int(name.removeprefix("last=")) for name in lines("started")]
        self.assertLen(read, sum(windows) + len(windows))  # The best is not read again.
        self.assertEqual(os.listdir("a b"), [P(output).name])
        expected = stored.level(6.5) | {"b": 8}
        np.testing.assert_equal(stored.read(P(output, "checkpoint-8")), expected)

        written = commands.files(P(output))
        shutil.rmtree(output)
        stored.hugging_face(P("run/checkpoint-9"), stored.level(9))
        self.succeeds(*shlex.split(out.splitlines()[-1])[1:])
        self.assertEqual(commands.files(P(output)), written)

    def test_the_best_outlives_its_inputs(self):
        delete = "if name == 'last=5': os.system('rm -r run/checkpoint-[1-7]')"
        self.succeeds(*search(delete), "--output=out", warning="Evaluating")
        np.testing.assert_equal(stored.read("out"), stored.level(6.5))

    def test_what_an_evaluation_writes_in_a_candidate_is_not_published(self):
        self.succeeds(*search("open(path + '/x', 'w')"), "--output=out", warning="Eval")
        self.assertFalse(P("out/x").exists())

    @parameterized.product(name=["best", "best.safetensors"], scheme=bucket.SCHEMES)
    def test_in_a_bucket(self, name, scheme):
        server, url = bucket.fresh(scheme)
        server.upload(P("run"), f"{url}/run")
        flag = "--evaluate=sh -c 'echo $0 | tr -dc 0-9' {name} {}"
        flags = (
            f"--output={url}/a/{name}",
            "--mode=max",
            "--budget=2",
            f"--plot={url}/p.svg",
        )
        self.succeeds("search", f"{url}/run", flag, *flags, warning="2")
        server.download(f"{url}/a", P("a"))
        self.assertEqual(os.listdir("a"), [name])
        np.testing.assert_equal(stored.read(f"a/{name}"), stored.level(7.5))

    @parameterized.parameters(
        ("sys.exit(3)", "last=4 failed with status 3"),
        ("sys.exit(print('ppl 1,234.5'))", r"printed no 'loss'.*\['ppl 1,234.5'\]"),
    )
    def test_a_failure_prints_the_scores_so_far(self, failure, message):
        status, out, err = commands.command(
            *search(f"if w < 7.2: {failure}"), "--output=new/out"
        )
        self.assertEqual(status, 1)
        self.assertRegex(out, r"so far:\n.*\nlast=1 +1.5\nlast=2 +1\n\Z")
        self.assertRegex(err, rf"optax-ema: .*{message}.*\n\Z")
        self.assertCountEqual(os.listdir(), ["run", "eval.py", "started"])

    def test_jobs_run_at_once_with_their_own_numbers_and_labelled_lines(self):
        more = """
os.mkdir("job" + job)  # It fails if a running evaluation has this number.
while len(open("started").readlines()) < 3: time.sleep(0.01)
print("half", end="", flush=True), time.sleep(0.02), print(" a line")
print("1%\\r100%", file=sys.stderr)
os.rmdir("job" + job)"""
        status, out, err = commands.command(*search(more), "--jobs=3", "--output=out")
        self.assertEqual(status, 0, err)
        for name in lines("started"):
            self.assertContainsSubset(
                [f"[{name}] half a line", f"[{name}] 100%"], err.splitlines()
            )
        self.assertRegex(out, r"loss\nlast=1 .*\nlast=2 .*\nlast=4 +0  best")

    def test_the_step_is_filled_in_and_other_words_in_braces_stay(self):
        flag = "--evaluate=sh -c 'echo \"$0\" > seen; echo 1' {step}-{other}-{name} {}"
        self.succeeds("search", "run", flag, "--step=7", "--budget=1", warning="1")
        self.assertEqual(lines("seen"), ["7-{other}-last=1"])

    def test_a_pattern_reads_the_score(self):
        flags = *search()[:3], r'--score_pattern=loss": ([\d.]+)'
        self.assertRegex(self.succeeds(*flags, warning="Eval"), r"last=4 +0  best")

    def test_it_says_if_the_score_is_only_on_standard_error(self):
        status, _, err = commands.command(*search("sys.stdout = sys.stderr"))
        self.assertEqual(status, 1)
        self.assertRegex(err, "optax-ema: .*'loss' only on its standard error")

    def test_after_a_failure_the_other_jobs_finish_and_are_recorded(self):
        more = """
while len(open("started").readlines()) < 3: time.sleep(0.01)
if name == "last=1" and not os.path.exists("mended"): sys.exit(1)
time.sleep(0.2)"""
        flags = *search(more), "--jobs=3", "--record=scores.jsonl"
        self.assertEqual(commands.command(*flags)[0], 1)
        self.assertCountEqual(
            [json.loads(x)["name"] for x in lines("scores.jsonl")], ["last=2", "last=4"]
        )
        P("mended").touch()
        self.succeeds(*flags, warning="Evaluating")
        self.assertEqual(collections.Counter(lines("started")).most_common(2)[1][1], 1)

    def test_it_does_not_wait_for_a_child_that_holds_the_output(self):
        more = "open('pids', 'w').write(str(subprocess.Popen(['sleep', '300']).pid))"
        self.succeeds(*search(more), "--budget=1", warning="Evaluating")
        self.assertTrue(is_running(*lines("pids")))
        os.kill(int(*lines("pids")), signal.SIGKILL)

    @parameterized.parameters(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    def test_a_signal_leaves_no_child_and_no_candidate(self, number):
        more = """
if name != "last=1":
    child = subprocess.Popen(["sleep", "300"], start_new_session=name == "last=2")
    open("pids", "a").write(f"{os.getpid()}\\n{child.pid}\\n")
    time.sleep(300)"""
        self.addCleanup(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        with commands.started(*search(more), "--jobs=3", "--output=new/out") as child:
            wait_for(lambda: len(lines("pids")) == 4)
            child.send_signal(number)
            self.assertEndsWith(child.communicate(timeout=60)[1], ": Interrupted.\n")
        self.assertEqual(child.returncode, 130)
        self.assertEmpty(list(filter(is_running, lines("pids"))))
        self.assertFalse(P("new").exists())

    @parameterized.parameters((0, 1), (1, 2))
    def test_a_search_that_is_killed_at_random_moments_goes_on(self, seed, jobs):
        rng, flags = (
            np.random.default_rng(seed),
            (*search("time.sleep(0.03)"), f"--jobs={jobs}"),
        )
        unbroken = self.succeeds(*flags, "--output=whole", warning="Evaluating")
        flags = *flags, "--record=scores.jsonl"
        for _ in range(3):
            P("started").unlink(missing_ok=True)
            finished = {
                json.loads(x)["name"] for x in lines("scores.jsonl") if x[-1:] == "}"
            }
            with commands.started(
                *flags, "--output=killed/out", "--overwrite"
            ) as child:
                wait_for(lambda: lines("started") or child.poll() is not None)
                time.sleep(rng.uniform(0, 0.12))
            self.assertNoCommonElements(finished, lines("started"))
            time.sleep(0.1)  # An evaluation that had started ends by itself.
        resumed = self.succeeds(*flags, "--output=out", warning=".*")
        self.assertEqual(*(x.split("\n\n")[1] for x in (resumed, unbroken)))
        names = [json.loads(x)["name"] for x in lines("scores.jsonl") if x[-1:] == "}"]
        self.assertLen(set(names), len(names))
        np.testing.assert_equal(stored.read("out"), stored.read("whole"))

    @parameterized.parameters(
        ("--dtype=float16", "its --dtype is None, and this one's is 'float16'"),
        ("--drop_in", "its --drop_in is False"),
        ("--score=epoch", "its --score is 'loss'"),
        ("--evaluate=echo {}", "its evaluation is"),
        ("--output=x.safetensors", "its output's format is 'a folder'"),
    )
    def test_a_record_of_another_search(self, flag, message):
        _, *flags = *search(), "--record=scores.jsonl", "--budget=1"
        self.succeeds("search", *flags, warning="Evaluating")
        self.assert_fails(message, *flags, flag, subcommand="search")

    @parameterized.parameters(
        ("--evaluate=true", "needs {}"),
        ("--evaluate=A=1 true {}", "'A=1', which is not a program"),
        ("--evaluate=true '{}", "cannot be split"),
        ("--output=run/best", "overlaps the input"),
        ("--output=taken", "exists. Pass --overwrite"),
        ("--score_pattern=loss", "exactly one group"),
        ("--jobs=0", "`jobs` must be a whole number"),
        ("--strategy=interpolate", "takes two inputs"),
        ("--record=run", "is a folder"),
        ("--record=eval.py/scores", "eval.py"),
        ("--plot=scores.pdf", "must end in .png or .svg"),
        ("--metric_mode=max", "go together"),
    )
    def test_bad_input_fails_before_any_evaluation(self, flag, message):
        self.succeeds("average", "run", "--last=2", "--output=taken")
        self.assert_fails(message, *search()[1:], flag, subcommand="search")

    @parameterized.parameters("bash submit.sh {}", "srun --gpus=1 python eval.py {}")
    def test_the_manuals_recipes_for_slurm(self, command):
        page = (P(__file__).parents[2] / "docs/search.md").read_text()
        self.assertIn(f'--evaluate="{command}"', page)
        P("submit.sh").write_text(page.partition("```bash\n")[2].partition("```")[0])
        P("eval.py").write_text(
            f"import sys; sys.argv += '..'{EVALUATE.format(more='')}"
        )
        os.mkdir("bin")
        for name, text in SLURM.items():
            P("bin", name).write_text(f"#!/bin/sh\n{text}\n")
            P("bin", name).chmod(0o755)
        self.enter_context(
            mock.patch.dict(os.environ, PATH=f"{P.cwd()}/bin:{os.environ['PATH']}")
        )
        flags = "search", "run", f"--evaluate={command}", "--score=loss", "--jobs=2"
        self.succeeds(*flags, "--output=my best", warning="Evaluating")
        np.testing.assert_equal(stored.read("my best"), stored.level(6.5))
        P("eval.py").write_text("print('loss 1'); raise SystemExit(3)")
        self.assertIn("failed with status 3", commands.command(*flags)[2])

    def test_without_a_command_or_matplotlib(self):
        self.assert_fails("needs a command", "run", subcommand="search")
        with mock.patch.dict(sys.modules, matplotlib=None):
            self.assert_fails(
                "`plot` extra", *search()[1:], "--plot=a.png", subcommand="search"
            )

    @parameterized.parameters(
        ("window", "checkpoints averaged", "--last=4"),
        ("soup", "weights=0,0,0,0,0,1,0,0", "--weights=0,0,0,0,0,1,1,0"),
        ("interpolate", "share of the second input", "--weights=0.5,0.5"),
    )
    def test_each_strategy_is_drawn_and_its_command_works(self, strategy, text, best):
        flags = (
            f"--strategy={strategy}",
            "--plot=a/b.svg",
            *["--select=5,8"] * (strategy[:2] == "in"),
        )
        out = self.succeeds(*search(), *flags, warning="Evaluating")
        self.assertIn(f"<!-- {text} -->", P("a/b.svg").read_text())
        self.assertIn(best, words := shlex.split(out.splitlines()[-1]))
        self.succeeds(*words[1:])
        np.testing.assert_equal(stored.read("average"), stored.level(6.5))


if __name__ == "__main__":
    absltest.main()
