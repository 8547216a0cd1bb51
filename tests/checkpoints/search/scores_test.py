"""What real tools print gives the right score or an error, and never another number."""

import json
import math
import pprint
import re

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from optax_ema_ext._checkpoints.search import _scores
from tests import common

TRAINER = {
    "eval_loss": 2.31,
    "eval_runtime": 0.5,
    "eval_samples_per_second": 64.0,
    "epoch": 3.0,
}
BAR = "100%|██████████| 50/50 [00:03<00:00, 14.2it/s"
NESTED = '{"val": {"loss": 2.31}, "train": {"loss": 1.5}}'
LISTED = '[{"score": 2.31}, {"score": 50.0}, {"score": 7.0}]'
# Each has the score 2.31, under the name in front of it.
READ = (
    ("eval_loss", str(TRAINER)),
    ("eval_loss", str({k: str(x) for k, x in TRAINER.items()})),
    ("eval_loss", json.dumps(TRAINER, indent=2)),
    (
        "eval_loss",
        "***** eval metrics *****\n  epoch     =  3.0\n  eval_loss =  2.31\n  n = 9",
    ),
    ("loss", '{"loss": 2.31, "epoch": 3.0}'),
    ("loss", '{"loss":2.31,"epoch":3}'),
    (
        "loss",
        '{"loss": 2.31, "val_loss": 9, "train/loss": 8, "loss_std": 7, "loss/std": 6}',
    ),
    ("loss", '{"eval": {"loss": 2.31}, "step": 200}'),
    ("loss", "loss tensor(2.3100, device='cuda:0')"),
    ("loss", "loss: tensor([2.3100], grad_fn=<MeanBackward0>)"),
    ("loss", f"loss {jnp.float32(2.31)!r}"),
    ("loss", str({"loss": jnp.float32(2.31), "n": 4})),
    ("loss", str({"loss": np.float64(2.31)})),
    ("loss", f"loss={np.array(2.31)!r}"),
    ("loss", "loss: tf.Tensor(2.31, shape=(), dtype=float32)"),
    ("loss", "loss 2.31 +/- 0.02"),
    ("loss", "loss: 2.31±0.02 (n=500)"),
    ("loss", "loss=2.31 step=200"),
    ("loss", "loss: 2.31\nDone in 12.5s"),
    ("loss", "step 1 loss 9.5\nstep 2 loss 2.31\n"),
    ("loss", "loss: 231e-2"),
    ("loss", "The loss is 2.31."),
    ("loss", "\x1b[1mloss\x1b[0m: \x1b[32m2.31\x1b[0m\r\n"),
    ("loss", "I1229 10:00:01.5 140 eval.py:52] [200] loss=2.31, accuracy=0.5"),
    ("loss", "313/313 ━━━━━━━━ 1s 2ms/step - accuracy: 0.91 - loss: 2.3100"),
    ("loss", f"  2%|  | 1/50 [00:01, loss=9.5]\r{BAR}, loss=2.31]"),
    ("loss", f"loss: 2.31\n{BAR}]"),
    ("loss", "│      test/loss      │     2.31     │\n└─────────────────────┴──────┘"),
    ("loss", "| metric | value |\n|---|---|\n| loss | 2.31 |\n| acc | 0.5 |"),
    ("loss", "loss,2.31\nacc,0.5"),
    ("loss", "loss\t2.31\tepoch\t3"),
    ("loss", "wandb:  eval/loss 2.31\nwandb: Synced 5 W&B file(s)"),
    ("loss", "**loss**: 2.31"),
    (
        "acc",
        "|hellaswag|  1|none |  0|acc  |↑ |2.31|± |0.0045|\n| | | | |acc_norm|↑ |9|",
    ),
    ("acc", "acc: 2.31%"),
    ("Acc@1", " * Acc@1 2.310 Acc@5 92.862"),
    ("acc", "acc 2.31 acc@5 92.8"),
    ("FID", "FID:  2.31"),
    ("val loss", "train loss 1.5, val loss 2.31"),
    ("val loss", "val  loss: 2.31\ntrain loss: 1.0\neval loss: 3"),
    ("val/loss", NESTED),
    ("val/loss", str(json.loads(NESTED))),
    ("val/loss", pprint.pformat(json.loads(NESTED), width=10)),
    ("val/loss", f"INFO [rank 0] It's done: {NESTED} (in 3 s)"),
    ("val/loss", "{'val': {'loss': Array(2.31, dtype=float32)}, 'x': nan, 'y': -1}"),
    ("val/loss", "defaultdict(<class 'dict'>, {'val': {'loss': 2.31}})"),
    ("0/score", LISTED),
    ("loss", 'batch 1 loss 2.1\nbatch 2 loss 2.9\n{"val": {"loss": 2.31}}'),
    ("loss", 'Restored step 400 (train loss 1.5)\n{"eval/loss": 2.31}'),
    ("loss", "Computing loss...\nResult: {'val': {'loss': 2.31}}"),
    ("loss", '{"level": "info", "message": "loss: 2.31"}'),
    ("loss", "{'loss': 'mse'}\n{'loss': 2.31}"),
    ("loss", "{'train/loss': 1.5}\nloss: 2.31"),
    ("loss", "loss 2.31 50/50 3s"),
    ("top-1", "{top-1: 2.31}"),
    ("accuracy", '{"accuracy": "2.31%"}'),
    ("loss", '{"loss": 2.31, "note": "loss: 9 }"}'),
    ("loss", 'batch loss 9.5\n{"loss": 2.31}\nSaved the loss to a file'),
    ("loss", '{"step": 1, "loss": 9.5}\n{"step": 2, "loss": 2.31}'),
    ("loss", "{'loss': 9.5, 'epoch': 1}\nloss: 2.31"),
    ("loss", "batch loss: 9.5\nloss: 2.31"),
    ("loss", "Computing the loss\nval loss: 2.31\nbest loss: 2.31"),
    (None, "2.31"),
    (None, "Evaluating 3 batches\nheld-out loss: 2.31\n\n"),
    (None, "top1=2.31%"),
)
REFUSED = (
    ("loss", '{"loss": null, "epoch": 3}', "not followed by"),
    ("loss", "loss\n2.31", "not followed by"),
    ("loss", "step,loss,acc\n200,2.31,0.5", "not followed by"),
    ("loss", "loss: 2.31\nSaved loss to file 3", "not followed by"),
    ("loss", "loss: 1,234.5", "not followed by"),
    ("loss", "loss: 2,31", "not followed by"),
    ("loss", "loss: [2.31, 2.45]", "not followed by"),
    ("loss", f"loss: {BAR}]", "not followed by"),
    ("loss", "loss: 2.3k", "not followed by"),
    ("loss", "loss - 2.31", "not followed by"),
    ("loss", "loss information 4", "not followed by"),
    ("correct", "correct: 912/1000", "not followed by"),
    ("loss", "train/loss 1.5 val/loss 2.31", r"any of \['train/loss', 'val/loss'\]"),
    ("loss", NESTED, r"any of \['train/loss', 'val/loss'\]"),
    ("score", LISTED, r"any of \['0/score', '1/score', '2/score'\]"),
    ("loss", "      train   val\nloss    1.5  2.31", "not followed by"),
    ("loss", "loss\t1.5\t2.31", "not followed by"),
    ("loss", "loss | 1.5 | 2.31", "not followed by"),
    ("BLEU", "BLEU 4: 2.31", "not followed by"),
    ("loss", '{"loss": 9}\n{"loss": null}', "not followed by"),
    ("loss", "batch loss 2.9\nResult: {'val': {'loss': 2.31}}", "could be any of"),
    ("loss", '{"loss": true}', "not followed by"),
    ("loss", '{"loss": [2.31, 2.45]}', "not followed by"),
    ("loss", "| metric | train | val |\n| loss | 1.5 | 2.31 |", "not followed by"),
    ("loss", "val loss: 2.31\ntrain loss: 1.0", "'val loss: 2.31', 'train loss: 1.0'"),
    *(
        ("loss", text, "different numbers.*--score_pattern")
        for text in (
            "val loss 2.31, train loss 1.5",
            "step 1: val loss 9, train loss 8\nstep 2: val loss 2.31, train loss 1.5",
            "val loss: 1,234\ntrain loss: 1.0",
            "val:\n  loss: 2.31\ntrain:\n  loss: 1.5",
            "val:\n  loss: 2.31, acc: 0.8\ntrain:\n  loss: 1.5, acc: 0.9",
            "val:\n- loss: 2.31\ntrain:\n- loss: 1.5",
            "val loss: 2.31\ntrain: {'loss': 1.5}",
            "top 1 loss 2.31\ntop 5 loss 1.5",
            "fold 1: loss 2.31\nfold 2: loss 1.5",
            "task1 loss 2.31\ntask2 loss 1.5",
            "0-shot loss 2.31\n5-shot loss 1.5",
            "| | loss | 2.31 |\n| | loss | 1.5 |",
            '{"split": "val", "loss": 2.31}\n{"split": "train", "loss": 1.5}',
            'val {"loss": 2.31}\ntrain {"loss": 1.5}',
            '{"loss": 2.31}\ntrain loss 1.5',
            "{'val': {'loss': 2.31}, 'model': <Net>, 'train': {'loss': 1.5}}",
            "{'val': {'loss': 2.31},\n 'model': <Net>,\n 'train': {'loss': 1.5}}",
            json.dumps(json.loads(NESTED), indent=1)[:-1],
        )
    ),
    ("loss", '{"eval_loss": 2.31}', "printed no 'loss'.*eval_loss"),
    ("loss", "Submitted batch job 4101", "printed no 'loss'.*job 4101"),
    *(
        (None, text, "not one number.*--score")
        for text in (
            '{"loss": 2.31, "epoch": 3.0}',
            "loss tensor(2.3100, device='cuda:0')",
            "loss 2.31 +/- 0.02",
            "loss=2.31 step=200",
            "step 200: 2.31",
            "loss: 2.31\nDone in 12.5s",
            "Submitted batch job 4101",
            "ppl: 1,234.5",
            f"{BAR}]",
            "",
        )
    ),
)

# `make score-samples` records these. Each case has the tool, which of its outputs, the
# name or pattern, and either the tool's own name for that number or None for an error.
SAMPLES = json.loads((common.DATA / "scores.json").read_text(encoding="utf-8"))
REAL = (
    ("sacrebleu", "one", "score", "bleu"),
    ("sacrebleu", "one", "BLEU", None),
    ("sacrebleu", "one", None, None),
    ("sacrebleu", "bare", None, "bleu"),
    ("sacrebleu", "three", "score", None),
    ("sacrebleu", "three", "0/score", "bleu"),
    ("sacrebleu", "three", "1/score", "chrf"),
    ("sacrebleu", "text", "BLEU", None),
    ("sacrebleu", "text", "TER", None),
    ("sacrebleu", "text", None, None),
    ("sacrebleu", "text", re.compile(r"BLEU\S+ = (\S+)"), "bleu"),
    ("trainer", "returned", "eval_loss", "eval_loss"),
    ("trainer", "returned", None, None),
    ("trainer", "log", "eval_loss", None),
    ("trainer", "table", "eval_loss", "eval_loss"),
    ("trainer", "table", "loss", None),
    ("trainer", "table", "eval_runtime", None),
    ("lm_eval", "one", "acc", "cities"),
    ("lm_eval", "one", "cities", None),
    ("lm_eval", "groups", "acc", None),
    ("lm_eval", "groups", "acc_norm", None),
    ("lm_eval", "groups", "animals", None),
    ("lm_eval", "groups", None, None),
    ("lm_eval", "groups", re.compile(r"\|quiz .*?\|acc +\|↑ +\| *([\d.]+)"), "quiz"),
    ("lm_eval", "groups", re.compile(r"acc +\|↑ +\| *([\d.]+)"), None),
    ("lm_eval", "json", "acc,none", None),
    ("lm_eval", "json", "acc", None),
    ("lm_eval", "json", "nature/acc,none", "nature"),
)


class ScoresTest(common.TestCase):
    @parameterized.parameters(*READ)
    def test_it_is_read(self, name, text):
        self.assertEqual(_scores.from_text(text, name).value, 2.31)

    @parameterized.parameters(*REFUSED)
    def test_it_is_refused(self, name, text, message):
        self.assertRaisesRegex(ValueError, message, _scores.from_text, text, name)

    @parameterized.parameters(*REAL)
    def test_what_a_real_tool_prints(self, tool, form, how, expected):
        arguments = (None, how) if isinstance(how, re.Pattern) else (how,)
        text = SAMPLES[tool]["printed"][form]
        if expected is None:
            self.assertRaises(ValueError, _scores.from_text, text, *arguments)
            return
        number = SAMPLES[tool]["numbers"][expected]
        self.assertAlmostEqual(_scores.from_text(text, *arguments).value, number, 3)

    @parameterized.parameters(
        (r"^mean (\S+)", "matches different numbers"),
        (r"^median (\S+)", "Nothing .* matches"),
        (r"(mean 9)", "caught 'mean 9'"),
        (r"mean \S+", "exactly one group"),
        (r"(mean) (\S+)", "exactly one group"),
        (r"mean (", "not a regular expression"),
    )
    def test_a_pattern_that_gives_no_one_number(self, pattern, message):
        with self.assertRaisesRegex(ValueError, message):
            _scores.from_text("mean 9\nmean 2", None, _scores.compile_pattern(pattern))

    @parameterized.parameters("-2.31", ".5", "1E-3", "nan")
    def test_the_changelogs_pattern_takes_the_last(self, number):
        pattern = r"(?s).*\bloss:\s*([^\s,]+)"
        changelog = (common.DATA.parents[1] / "CHANGELOG.md").read_text()
        self.assertIn(f"--score_pattern='{pattern}'", changelog)
        text = f"a loss: 9\nb loss: {number}, train_loss: 1.5"
        found = _scores.from_text(text, None, _scores.compile_pattern(pattern))
        np.testing.assert_equal(found.value, float(number))

    def test_a_pattern_can_take_the_last(self):
        pattern = _scores.compile_pattern(r"(?s).*mean (\S+)")
        self.assertEqual(
            _scores.from_text("mean 9\nmean 2", "m", pattern), (2, "m", {})
        )

    @parameterized.parameters(
        ("-2.5e-3", -0.0025), ("\u22122", -2), ("-Infinity", -math.inf)
    )
    def test_signs(self, text, value):
        self.assertEqual(_scores.from_text(f"x: {text}", "x").value, value)
        self.assertEqual(_scores.from_text(f"x: {text}", None)[:2], (value, "x"))

    @parameterized.parameters(str, json.dumps, lambda x: json.dumps(x, indent=1))
    def test_the_other_numbers_of_a_dict(self, spell):
        found = _scores.from_text(f"{{x}}\n{spell(TRAINER)}\nDone", "eval_loss")
        self.assertEqual(found.others, TRAINER)

    def test_a_dict_from_python(self):
        result = {"loss": jnp.float32(2), "acc": {"top1": 0.5}, "rows": np.ones(1)}
        found = _scores.from_value(result, "acc/top1")
        self.assertEqual(found, (0.5, "acc/top1", {"loss": 2, "acc/top1": 0.5}))
        with self.assertRaisesRegex(ValueError, r"\['acc/top1', 'loss'\].*`score`"):
            _scores.from_value(result, None)

    def test_the_end_of_a_path_in_a_dict_from_python(self):
        result = json.loads(NESTED)
        self.assertRaisesRegex(
            ValueError, "val/loss", _scores.from_value, result, "loss"
        )
        del result["train"]
        self.assertEqual(_scores.from_value(result, "loss").value, 2.31)


if __name__ == "__main__":
    absltest.main()
