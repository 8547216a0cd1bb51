"""A follower that is killed at any moment still ends with the best model."""

import contextlib
import json
import os
import pathlib
import sys

import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.history import _best
from optax_ema_ext._checkpoints.storage import _storage
from tests import bucket, commands, common, stored

P = pathlib.Path
IDEAL = 6.3
# The follower, which is killed at the nth change that it makes to a file, counted from
# its first evaluation. Those include each step of publishing a best model.
FOLLOWER = """
import itertools, os, signal, sys
from safetensors.numpy import load
import optax_ema_ext as oe
from optax_ema_ext._checkpoints.storage import _storage
history, output, drop_in, fatal, ideal = sys.argv[1:]
changes, has_scored = itertools.count(1), False

def watch(owner, name):
    real = getattr(owner, name)
    def call(*arguments, **options):
        if has_scored and next(changes) == int(fatal):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)
    setattr(owner, name, call)

for name in "rename", "replace", "unlink":
    watch(os, name)
for name in "swap", "write", "append_line", "remove":
    watch(_storage, name)
watch(_storage.Entry, "copy_to")

def evaluate(path):
    global has_scored
    has_scored = True
    files = _storage.files_below(_storage.locate(path))
    (file,) = (x for name, x in files.items() if name.endswith("model.safetensors"))
    return abs(load(file.read_bytes())["w"].mean() - float(ideal))

oe.posthoc.follow(
    "run", history, once=True, evaluate=evaluate, output=output, budget=3,
    drop_in=drop_in == "True",
)
"""


def weight(path):
    return oe.load_weights(path)["w"].mean()


def record(history):
    lines = _storage.read(history / "scores.jsonl").splitlines()
    return list(map(json.loads, lines))


class KillingTest(commands.FolderTestCase):
    def save(self, step):
        stored.hugging_face(P(f"run/checkpoint-{step}"), {"w": np.float32([step] * 4)})
        P(f"run/checkpoint-{step}/trainer_state.json").write_text("{}")

    @parameterized.product(where=["local", *bucket.SCHEMES], drop_in=[False, True])
    def test_at_random_moments(self, where, drop_in):
        seed = int(os.environ.get("SEED", 0))
        rng = np.random.default_rng([seed, drop_in, *where.encode()])
        folder = _storage.locate("out" if where == "local" else bucket.fresh(where)[1])
        history, output = folder / "history", folder / "best"
        options = {"output": output, "budget": 3, "drop_in": drop_in, "report": id}

        def evaluate(path):
            return abs(weight(path) - IDEAL)

        for step in 4, 6, 9:
            self.save(step)
            fatal = rng.integers(1, 13)
            arguments = history, output, drop_in, fatal, IDEAL
            result = common.run(sys.executable, "-c", FOLLOWER, *map(str, arguments))
            self.assertIn(result.returncode, (0, -9), result.stderr)
            scores = [row["score"] for row in record(history)]

            # A restart that can score nothing more must still find the best.
            with common.caught_warnings(), contextlib.suppress(ZeroDivisionError):
                oe.posthoc.follow(
                    "run", history, once=True, evaluate=lambda _: 1 / 0, **options
                )
            if scores:
                self.assert_holds(history, output, min(scores))

        oe.posthoc.follow("run", history, once=True, evaluate=evaluate, **options)
        self.assert_holds(history, output, min(x["score"] for x in record(history)))

    def assert_holds(self, history, output, score):
        path = _best.model_in(history).path
        self.assertEqual(abs(weight(path) - IDEAL), score)
        self.assertTrue(_storage.is_remote(path) or path == output)
        tops = {name.partition("/")[0] for name in _storage.files_below(output.parent)}
        self.assertEqual(tops, {"history", path.name})


if __name__ == "__main__":
    absltest.main()
