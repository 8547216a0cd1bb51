"""How a follower ends, and what it does with a failed evaluation."""

import time
from unittest import mock

from absl.testing import absltest

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.following import _loop
from tests import commands, common
from tests.checkpoints.following import runs
from tests.checkpoints.following.runs import follow, rows, save, weight

IDLE = {"once": False, "idle": 0.05, "poll": 0.01, "output": "best"}


def broken(_):
    raise RuntimeError("Out of memory")


class EndingTest(commands.FolderTestCase):
    def test_idle_ends_a_follower_whose_last_step_never_comes(self):
        save(29999)
        lines = follow(until=30000, **IDLE)
        self.assertIn("No step has arrived for 0.05 seconds.", lines)
        self.assertRegex(
            lines[-1], "best model is at .*best. It is last=1 at step 29999"
        )

    def test_a_step_that_arrives_during_a_slow_evaluation_is_scored(self):
        def evaluate(path):
            if not rows():
                time.sleep(0.2)
                save(5)
            return runs.evaluate(path)

        save(4)
        follow(evaluate=evaluate, **IDLE)
        self.assertEqual(weight("best"), 5)

    def test_idle_with_no_checkpoint_is_an_error(self):
        with (
            self.assertWarnsRegex(UserWarning, "no finished checkpoint"),
            self.assertRaisesRegex(ValueError, "No step of .*run has entered"),
        ):
            follow(**IDLE)

    def test_once_raises_what_the_evaluation_does(self):
        save(1)
        self.assertRaisesRegex(RuntimeError, "Out of memory", follow, evaluate=broken)

    def test_the_last_step_is_tried_again_when_training_has_ended(self):
        calls = iter([broken, runs.evaluate])
        save(1)
        with self.assertWarnsRegex(UserWarning, "step 1 failed.*RuntimeError"):
            follow(evaluate=lambda path: next(calls)(path), **IDLE)
        self.assertEqual(weight("best"), 1)

    def test_it_is_an_error_to_end_with_no_model(self):
        save(1)
        with self.assertWarns(UserWarning), self.assertRaises(RuntimeError):
            follow(evaluate=broken, **IDLE)

    def test_a_failing_tracker_costs_no_score(self):
        for step in 4, 5, 6:
            save(step)
        with self.assertWarnsRegex(UserWarning, "on_score. failed.*ZeroDivisionError"):
            follow(output="best", on_score=lambda *_: 1 / 0)
        self.assertEqual((weight("best"), len(rows())), (5.5, 3))

    def test_a_save_that_is_left_out_shows_that_the_trainer_is_alive(self):
        now, late = [0], [1, 2, 3, 4]

        def sleep(_):
            now[0] += 1
            if late:
                save(late.pop(0), keep=9)

        save(9)
        clock = mock.Mock(monotonic=lambda: now[0], sleep=sleep)
        with mock.patch.object(_loop, "time", clock), common.caught_warnings():
            oe.posthoc.follow("run", "history", idle=2, report=id)
        self.assertEqual(now, [6])

    def test_it_says_how_many_steps_had_a_search(self):
        for step in 4, 5, 6:
            save(step)
        self.assertIn("Of the history's 3 steps, 1 had a search.", follow())


if __name__ == "__main__":
    absltest.main()
