"""`optax-ema search`, with real evaluation processes."""

import os
import pathlib
import shlex
import signal
import sys

import numpy as np
import psutil
from absl.testing import absltest, parameterized

from optax_ema_ext._cli import _evaluation
from tests import bucket, common, stored

P = pathlib.Path
# It reads the first weight from the safetensors file, and is best where that is 6.5.
EVALUATE = """
import glob, os, signal, struct, sys, time
(path,) = sys.argv[1:]
beside = glob.escape(os.path.dirname(os.path.dirname(path)))
assert len(glob.glob(beside + "/*.candidate-*")) == 1
data = open(os.path.join(path, {inner!r}, "model.safetensors"), "rb").read()
w = struct.unpack("<f", data[-4:])[0]
if w < 7.2:
    {later}
print("Evaluating 3 batches")
print(f"top1 loss: {{abs(w - 6.5):e}}\\n")
"""


def python(code):
    P("eval.py").write_text(code)
    return f"--evaluate={shlex.quote(sys.executable)} -S eval.py {{}}"


class SearchCommandTest(common.FolderTestCase):
    def setUp(self):
        super().setUp()
        stored.trainer_run(*map(stored.level, range(1, 9)), shards=1)

    def test_it_writes_the_best_and_leaves_no_candidate(self):
        flag, output = (
            python(EVALUATE.format(inner="checkpoint-8", later="pass")),
            "a b/it's $x; {}",
        )
        out = self.succeeds(
            "search",
            "run",
            flag,
            f"--output={output}",
            "--drop_in",
            warning="Evaluating 3",
        )
        self.assertRegex(
            out, r"(?s)\Alast=1: 1.5\nlast=2: 1\n.*last=4 +0  best\n.*Wrote"
        )
        self.assertEqual(os.listdir("a b"), [P(output).name])
        np.testing.assert_equal(
            stored.read(P(output, "checkpoint-8")), stored.level(6.5)
        )
        self.assertIn("as last=4", self.succeeds("info", output))

    def test_without_an_output_and_in_a_bucket(self):
        flag = python("import sys; print(len(sys.argv))")
        out = self.succeeds(
            "search", "run", flag, "--mode=max", "--budget=2", warning="2"
        )
        self.assertRegex(out, "`average` with --last=1.*--drop_in")
        server, url = bucket.fresh()
        server.upload(P("run"), f"{url}/run")
        self.succeeds(
            "search", f"{url}/run", flag, f"--output={url}/a/best", warning="2"
        )
        self.assertEqual({x.split("/")[0] for x in server.under(f"{url}/a")}, {"best"})

    @parameterized.parameters(
        ("sys.exit(print('ppl 1,234.5'))", 1, "no thousands separator"),
        ("sys.exit(3)", 1, "failed with status 3"),
        ("sys.exit(print('top1 is not known'))", 1, "no number: 'top1 is not known'"),
        (
            f"time.sleep(0.2); os.kill(os.getppid(), {signal.SIGTERM:d}); "
            "time.sleep(60)",
            130,
            "Interrupted",
        ),
    )
    def test_a_failure_prints_the_scores_so_far(self, later, expected, message):
        flag = python(EVALUATE.format(inner="", later=later))
        status, out, err = common.command("search", "run", flag, "--output=new/out")
        self.assertEqual(status, expected)
        self.assertRegex(out, r"so far:\n.*\nlast=1 +1.5\nlast=2 +1\n\Z")
        self.assertRegex(err, rf"optax-ema: .*{message}.*\n\Z")
        self.assertCountEqual(os.listdir(), ["run", "eval.py"])
        self.assertEmpty(
            [x for x in psutil.Process().children() if "eval.py" in x.cmdline()]
        )

    @parameterized.parameters(
        ("--evaluate=true", "needs {}"),
        ("--evaluate=A=1 true {}", "'A=1', which is not a program"),
        ("--evaluate=true '{}", "cannot be split"),
        ("--budget=3", "needs a command"),
    )
    def test_a_bad_command(self, flag, message):
        self.assert_fails(message, "run", flag, subcommand="search")

    def test_a_bad_output_fails_before_any_evaluation(self):
        flags = "--evaluate=false {}", "--output=run/best"
        self.assert_fails("overlaps the input", "run", *flags, subcommand="search")
        # Candidates can be written beside this one, so only the early check refuses it.
        self.succeeds("average", "run", "--last=2", "--output=taken")
        flags = "--evaluate=false {}", "--output=taken"
        self.assert_fails(
            "exists. Pass --overwrite", "run", *flags, subcommand="search"
        )

    @parameterized.parameters(
        ("loss=-1.5e-3", -0.0015),
        ('{"step": 9, "f1": 0.75}', 0.75),
        ("\x1b[1m.5\x1b[0m", 0.5),
        ("Accuracy is 91.5%.", 91.5),
        ("100,0.25", 0.25),
        ("0.3 for {}/8/items", 0.3),
        ("{}/8:0.3", 0.3),
        ("loss: inf", np.inf),
        ("1.25 on top5, for info", 1.25),
    )
    def test_the_score_is_the_last_number(self, line, score):
        words = ["printf", "7\n%s\n", line]
        self.assertEqual(_evaluation.score(words, "/x.candidate-50b/best"), score)


if __name__ == "__main__":
    absltest.main()
