"""The scores that a follower shows are those of the record, on the live branch."""

import os
import pathlib
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized
from tensorboard.backend.event_processing import (
    event_accumulator,
    event_multiplexer,
    plugin_event_multiplexer,
)
from tensorboardX import SummaryWriter

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.search import _plot
from tests import bucket, commands, common
from tests.checkpoints.following import runs
from tests.checkpoints.following.runs import follow, rows, save, train

P = pathlib.Path


def shown(folder="logs"):
    """What TensorBoard reads, as {(run, tag): [(step, value), ...]}."""
    sizes = {event_accumulator.SCALARS: 0}
    reader = event_multiplexer.EventMultiplexer(size_guidance=sizes)
    reader.AddRunsFromDirectory(folder).Reload()
    return {
        (run, tag): [(x.step, x.value) for x in reader.Scalars(run, tag)]
        for run, kinds in reader.Runs().items()
        for tag in kinds[event_accumulator.SCALARS]
    }


def expected(lines):
    """The same, for these lines of a record."""
    curves = {}
    for step in sorted({x["step"] for x in lines}):
        live, *others = (x for x in lines if x["step"] == step)
        best = min([live, *others], key=lambda x: x["score"])
        numbers = {("average", "window (checkpoints)"): int(best["name"][5:])}
        for run, row in ("live", live), ("average", best):
            numbers |= {(run, "val loss"): row["score"], (run, "w"): row["w"]}
        for key, value in numbers.items():
            curves.setdefault(key, []).append((step, float(np.float32(value))))
    return curves


class CurveTest(commands.FolderTestCase):
    def follow_live(self, last, **options):
        """One follower, beside a trainer that saves when a search has ended."""

        def report(line):
            if line.startswith("At step"):
                save(int(line.split()[2].rstrip(",")) + 1)

        save(1)
        usual = {"evaluate": runs.evaluate, "score": "val loss", "budget": 3}
        oe.posthoc.follow(
            "run", "history", until=last, poll=0.01, report=report, **usual | options
        )

    def test_the_events_equal_the_record(self):
        self.follow_live(8, tensorboard="logs")
        self.assertLen(shown()["live", "val loss"], 8)
        self.assertEqual(shown(), expected(rows()))
        self.assertLen(os.listdir("logs/live"), 1)

    @parameterized.parameters(*bucket.SCHEMES)
    def test_in_a_bucket(self, scheme):
        server, url = bucket.fresh(scheme)
        self.follow_live(3, tensorboard=f"{url}/logs")
        follow(tensorboard=f"{url}/logs", budget=3)
        server.download(f"{url}/logs", P("logs"))
        self.assertEqual(shown(), expected(rows()))

    def test_after_restarts_and_beside_the_trainers_own_events(self):
        with SummaryWriter("logs") as writer:
            writer.add_scalar("rate", 0.5, 7)
        train(1, 2)
        train(3, 4, tensorboard="logs")
        self.assertEqual(shown(), expected(rows()) | {(".", "rate"): [(7, 0.5)]})

    @parameterized.parameters(4, 9)
    def test_an_abandoned_branch_leaves_the_curve(self, next_step):
        train(1, 2, 3, 4, 5, tensorboard="logs")
        before = rows()
        os.remove("run/4.safetensors")
        os.remove("run/5.safetensors")
        drawn = self.enter_context(mock.patch.object(_plot.Plot, "curve"))
        with common.caught_warnings():
            oe.posthoc.update_history("run", "history")
            save(next_step, 20)
            follow(tensorboard="logs", plot="curve.png")
        live = [x for x in before if x["step"] <= 3] + rows()[len(before) :]
        self.assertEqual(shown(), expected(live))
        self.assertEqual(list(drawn.call_args.args[0]), [1, 2, 3, next_step])

    def test_a_tensorboard_that_is_running_follows_restarts_and_a_rollback(self):
        train(1, 2, 3, tensorboard="logs")
        reader = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(
            "logs"
        )

        def steps():
            return [x.step for x in reader.Reload().Tensors("live", "val loss")]

        self.assertEqual(steps(), [1, 2, 3])
        train(4, tensorboard="logs")
        self.assertEqual(steps(), [1, 2, 3, 4])
        with common.caught_warnings():
            follow(tensorboard="logs", rewind=2)
        self.assertEqual(steps(), [1, 2])

    def test_a_search_at_an_earlier_step_takes_nothing_from_the_curve(self):
        train(1, 2, 3, budget=1)
        run = oe.posthoc.load("run", history="history").select([1, 2])
        with self.assertWarnsRegex(UserWarning, "better val loss at step 3"):
            run.search_files(
                runs.evaluate, score="val loss", record="history/scores.jsonl"
            )
        follow(tensorboard="logs", budget=1)
        self.assertEqual([x["step"] for x in rows()], [1, 2, 3, 2])
        self.assertEqual(shown(), expected(rows()))

    def test_on_score_gets_each_evaluation(self):
        calls = []
        train(1, 2, 3, on_score=lambda *arguments: calls.append(arguments))
        numbers = ("val loss", "w")
        recorded = [(x["step"], x["name"], {k: x[k] for k in numbers}) for x in rows()]
        self.assertEqual(calls, recorded)
        self.assertLen(calls, 6)


if __name__ == "__main__":
    absltest.main()
