"""Choosing checkpoints by the metrics that their trainer stored with them."""

import json
import pathlib

import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import commands, stored

P = pathlib.Path
LOSSES = {1: 0.5, 2: 0.1, 3: np.nan, 4: None, 5: 0.3, 6: 0.3}  # By step.


def orbax_run():
    options = ocp.CheckpointManagerOptions(best_fn=lambda _: 0)
    with ocp.CheckpointManager(P("run").resolve(), options=options) as manager:
        for step, loss in LOSSES.items():
            metrics = {"acc": step}
            if loss is not None:
                metrics["eval_loss"] = loss
            weights = ocp.args.PyTreeSave(stored.level(step))
            manager.save(step, args=weights, metrics=metrics)


def trainer_run():
    stored.trainer_run(*(stored.level(step) for step in LOSSES))
    log = []
    for step, loss in LOSSES.items():
        log.append({"step": step, "acc": step})
        if loss is not None:
            log.append({"step": step, "eval_loss": loss})
        state = {"global_step": step, "log_history": log}
        P(f"run/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))


@parameterized.named_parameters(("orbax", orbax_run), ("trainer", trainer_run))
class MetricsTest(commands.FolderTestCase):
    def test_a_run_chooses_its_best_steps_by_their_metrics(self, write_run):
        write_run()
        run = oe.posthoc.load("run")
        self.assertEqual(run.metrics[2], {"acc": 2, "eval_loss": 0.1})
        self.assertEqual(run.metrics[4], {"acc": 4})
        self.assertEqual(run.best(2, "eval_loss").steps, [2, 6])
        self.assertEqual(run.best(2, "acc", mode="max").reconstruct()["b"][0], 5.5)

    def test_the_command_averages_the_best_steps(self, write_run):
        write_run()
        average = self.average("run", "--best=2", "--metric=eval_loss")
        self.assertEqual(average["b"][0], 4)
        shown = self.succeeds("info", "out")
        self.assertIn("the best 2 by eval_loss", shown)
        self.assertNotIn("not this average's", shown)

    def test_info_lists_the_metrics(self, write_run):
        write_run()
        shown = self.succeeds("info", "run")
        self.assertRegex(shown, r"step +eval_loss +acc  checkpoint\n +1 +0.5 +1  ")
        self.assertNotIn("not this average's", shown)

    def test_info_says_that_copied_metrics_are_not_the_averages(self, write_run):
        write_run()
        self.succeeds("average", "run", "--last=2", "--drop_in", "--output=copy")
        shown = self.succeeds("info", "copy")
        # The Trainer's metrics are copied with its state, and Orbax's are left out.
        self.assertEqual("not this average's" in shown, write_run is trainer_run, shown)

    def test_in_a_search_the_metric_has_a_mode_of_its_own(self, write_run):
        write_run()
        flags = "--best=2", "--metric=eval_loss", "--mode=max"
        search = "search", "run", *flags, "--evaluate=printf 1%.0s {}"
        out = self.succeeds(*search, warning="1")
        self.assertIn("the lowest eval_loss: [2, 6]", out)
        self.assertIn("average run --last=1 --select=2,6 --output", out)
        out = self.succeeds(*search, "--metric_mode=max", warning="1")
        self.assertIn("the highest eval_loss: [1, 6]", out)

    def test_a_choice_that_cannot_be_made_is_refused(self, write_run):
        write_run()
        for flags, message in (
            ("--best=5 --metric=eval_loss", "4 checkpoints have a number"),
            ("--best=1 --metric=los", "known ones are acc, eval_loss"),
            ("--best=1 --metric=acc", "--mode=min or --mode=max"),
            ("--best=1", "go together"),
        ):
            self.assert_fails(message, "run", *flags.split())


if __name__ == "__main__":
    absltest.main()
