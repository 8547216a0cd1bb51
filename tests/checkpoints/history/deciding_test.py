"""The rules of a history, on made-up looks. No file is touched."""

from absl.testing import absltest, parameterized

from optax_ema_ext._checkpoints.history import _deciding, _manifest
from optax_ema_ext._checkpoints.history._stamps import Stamp


def look(*saves, is_steady=True):
    """Each save is a step, which is also its time, or a step and a later time.

    A save's weights are known by its step and its time.
    """
    steps = {}
    for save in saves:
        step, time = save if isinstance(save, tuple) else (save, save)
        name = f"same{step}-{time}"
        steps[step] = _manifest.Sighting(Stamp(name, time, time, 1, ()), name)
    return _deciding.Look(steps, is_steady)


def followed(*looks, history=None):
    """The history after these looks. It merges nothing."""
    history = history or _manifest.Manifest("run", None)
    for seen in looks:
        decision = _deciding.decide(history, seen)
        while decision.enters:
            weights = seen.steps[decision.enters[0]].weights
            history = _deciding.with_step(decision, seen, weights, weights)
            decision = _deciding.decide(history, seen)
        history = decision.manifest
    return history


# It has the steps 100 to 600, and the run keeps a milestone and the last three.
START = followed(look(100, 200, 300, 400, 500, 600), look(100, 400, 500, 600))
ALL = [100, 200, 300, 400, 500, 600]


class DecidingTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("the_next_step", [look(100, 500, 600, 700)], [*ALL, 700], []),
        ("one_step_at_the_usual_gap", [look(700)], [*ALL, 700], []),
        ("one_step_after_a_long_gap", [look(800)], [*ALL, 800], [800]),
        ("two_steps_and_no_last", [look(700, 800)], [*ALL, 700, 800], [700]),
        ("a_fall_alone", [look(100, 400)], ALL, []),
        ("a_fall_that_is_undone", [look(100), look(100, 600, 700)], [*ALL, 700], []),
        ("an_empty_run", [look(), look(100), look(100, 700)], [*ALL, 700], []),
        (
            "a_fall_in_an_unsteady_look",
            [look(100, is_steady=False), look(100, 700)],
            [*ALL, 700],
            [],
        ),
        (
            "a_fall_and_then_a_step",
            [look(100, 400), look(100, 400, 650)],
            [100, 200, 300, 400, 650],
            [],
        ),
        (
            "a_fall_and_a_lower_step_at_once",
            [look(100, 400, (450, 700))],
            [100, 200, 300, 400, 450],
            [],
        ),
        (
            "other_weights_beside_an_old_step",
            [look(100, 400, (500, 700), 600)],
            [100, 200, 300, 400, 500],
            [],
        ),
        ("other_weights_and_no_base", [look((500, 700))], ALL[:5], [500]),
        (
            "a_trainer_that_deletes_before_it_saves",
            [look(100, 600), look(100), look(100, 700), look(100), look(100, 800)],
            [*ALL, 700, 800],
            [],
        ),
        (
            "two_steps_fall_and_the_next_is_at_the_usual_gap",
            [look(100, 400), look(100, 400, 700)],
            [100, 200, 300, 400, 700],
            [],
        ),
        ("a_new_run", [look((100, 700))], [100], []),
        (
            "an_old_step_that_never_entered",
            [look(250, 600), look(600, 700)],
            [*ALL, 700],
            [],
        ),
        (
            "a_new_step_among_the_old",
            [look((450, 650), 500, 600), look(500, 600, 700)],
            [*ALL, 700],
            [601],
        ),
        (
            "a_new_step_among_the_old_and_then_other_weights",
            [look(100, 400, (350, 650), 600), look(100, 400, (350, 650), (600, 900))],
            [100, 350, 600],
            [],
        ),
        ("an_unseen_old_step_waits", [look(600, (700, 900), 800)], [*ALL, 700], []),
        (
            "old_steps_that_the_trainer_saves_past",
            [look(600, (700, 1000), 800, 850, (900, 1100))],
            [*ALL, 700, 800, 850, 900],
            [851, 800],
        ),
        (
            "an_upload_out_of_order",
            [look(600, (700, 830), 800)],
            [*ALL, 700, 800],
            [],
        ),
    )
    def test_after(self, looks, steps, breaks):
        history = followed(*looks, history=START)
        self.assertEqual((history.steps, list(history.breaks)), (steps, breaks))

    def test_a_new_run_below_the_only_step_sets_it_aside(self):
        history = followed(look(120), look((76, 500)))
        self.assertEqual(history.steps, [76])
        self.assertEqual(list(history.set_aside.values()), [[120]])

    def test_a_skipped_step_may_finish_once_and_its_next_save_makes_a_break(self):
        seen = look(600, 700, 800)
        seen.steps[700] = seen.steps[700]._replace(weights=None, problem="Half.")
        finished = followed(seen, look(600, (700, 850), 800), history=START)
        self.assertEqual((finished.steps, finished.breaks), ([*ALL, 800], {}))
        saved_again = followed(look(600, (700, 900), 800), history=finished)
        self.assertEqual(list(saved_again.breaks), [801])

    def test_a_diverged_step_that_is_saved_again_makes_a_break(self):
        digest = look(700).steps[700].stamp.digest
        refusal = _manifest.LeftOut("refused", "NaN.", digest)
        history = _deciding.with_left_out(START, 700, refusal)
        history = followed(look(600, 700, 800), history=history)
        self.assertEqual((history.steps, history.breaks), ([*ALL, 800], {}))
        history = followed(look(600, (700, 900), 800), history=history)
        self.assertEqual(list(history.breaks), [801])

    def test_a_left_out_step_that_is_restored_first_is_no_rollback(self):
        history = followed(look(250, 600), look((250, 900)), history=START)
        self.assertEqual((history.steps, history.set_aside), (ALL, {}))

    def test_a_failed_save_above_the_newest_does_not_hide_a_rollback(self):
        seen = look(400, (690, 800), 750)
        seen.steps[750] = seen.steps[750]._replace(weights=None, problem="Half.")
        self.assertEqual(list(followed(seen, history=START).breaks), [690])

    def test_only_the_means_of_the_latest_rollback_stay_set_aside(self):
        once = followed(look(400, (500, 700)), history=START)
        self.assertEqual(list(once.set_aside.values()), [[500], [600]])
        self.assertEmpty(once.trash)
        twice = followed(look(400, (500, 800)), history=once)
        self.assertEqual(list(twice.set_aside), ["same500-700"])
        self.assertEqual(twice.trash, tuple(once.set_aside))

    def test_the_earlier_steps_of_a_mean_that_is_set_aside_enter_again(self):
        merged = START.replace(
            means={"a": [100, 200], "b": [300, 400, 500], "c": [600]}
        )
        history = followed(look(400, (500, 700)), history=merged)
        self.assertEqual((history.steps, history.breaks), ([100, 200, 400, 500], {}))

    def test_after_a_rewind_the_old_steps_stay_out_and_the_next_continues(self):
        seen = look(500, 600, 700)
        history = _deciding.decide(START, seen, rewind=400).manifest
        history = followed(seen, look(500, 600, 700, 900), history=history)
        self.assertEqual((history.steps, history.breaks), ([*ALL[:4], 900], {}))

    def test_a_stamp_tells_a_deletion_from_a_save(self):
        def stamp(*hashes):
            return Stamp("", 0, 0, len(hashes), tuple(sorted(hashes)[:6]))

        many = stamp(*"abcdefgh")
        self.assertTrue(stamp(*"cdefgh").has_only_lost_files(many))
        self.assertFalse(stamp(*"0cdefgh").has_only_lost_files(many))
        self.assertFalse(stamp(*"abcdefgz").has_only_lost_files(many))
        self.assertFalse(stamp("z").has_only_lost_files(stamp("a", "b")))

    def test_a_later_save_with_fewer_files_is_no_deletion_whatever_its_samples(self):
        earlier = Stamp("", time=1, latest=2, files=1000, samples=tuple("abcdef"))
        later = Stamp("", time=3, latest=3, files=8, samples=tuple("uvwxyz"))
        self.assertFalse(later.has_only_lost_files(earlier))


if __name__ == "__main__":
    absltest.main()
