"""The record of a search: nothing is scored twice, and no stale score is used."""

import json
import math
import os
import pathlib
import shutil
from concurrent import futures
from unittest import mock

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.search import _lines
from optax_ema_ext._checkpoints.storage import _storage
from tests import bucket, commands, common, stored

P = pathlib.Path


class RecordTest(commands.FolderTestCase):
    def setUp(self):
        super().setUp()
        self.save(*range(1, 9))

    def save(self, *steps, shift=0):
        return stored.run(
            P("run"), "safetensors", {n: stored.level(n + shift) for n in steps}
        )

    def search(self, record="scores.jsonl", run="run", **options):
        """The result, and the mean that each evaluation saw."""
        seen = []

        def evaluate(average):
            seen.append(w := float(average["b"][0]))
            return {
                "loss": abs(w - 6.5) if w > 5 else math.nan,
                "step": -1,
                "far": math.inf,
            }

        found = oe.posthoc.load(run).search(
            evaluate, score="loss", record=record, **options
        )
        return found, seen

    def test_its_lines_are_plain_json(self):
        found, _ = self.search()
        lines = P("scores.jsonl").read_text().splitlines()
        rows = [json.loads(x, parse_constant=self.fail) for x in lines]
        self.assertEqual([x["name"] for x in rows], list(found.scores))
        expected = {
            "step": 8,
            "score": 1.5,
            "loss": 1.5,
            "evaluation/step": -1,
            "far": "inf",
        }
        self.assertLessEqual(expected.items(), rows[0].items())
        self.assertIsNone(rows[3]["score"])

    @parameterized.parameters("local", *bucket.SCHEMES)
    def test_a_second_search_repeats_nothing(self, where):
        record = (
            "a/scores.jsonl"
            if where == "local"
            else f"{bucket.fresh(where)[1]}/s.jsonl"
        )
        _, first = self.search(record, budget=2)
        whole, rest = self.search(record)
        again, none = self.search(record)
        self.assertEqual((first, none), ([8, 7.5], []))
        self.assertNoCommonElements(first, rest)
        np.testing.assert_equal(again.scores, whole.scores)
        self.assertEqual((again.name, again.label), ("last=4", "loss"))

    @parameterized.parameters(1, 5, 40, -1)
    def test_a_torn_last_line_is_ignored(self, length):
        self.search(budget=2)
        first, second = P("scores.jsonl").read_bytes().splitlines(keepends=True)
        P("scores.jsonl").write_bytes(first + second[:length])
        self.assertEqual(self.search(budget=2)[1], [] if length == -1 else [7.5])
        self.assertLen(self.search(budget=3)[1], 1)
        self.assertEmpty(self.search(budget=3)[1])

    @parameterized.parameters("local", *bucket.SCHEMES)
    def test_several_writers_lose_no_line(self, where):
        folder = "." if where == "local" else bucket.fresh(where)[1]
        path = _storage.locate(f"{folder}/scores.jsonl")
        self.enter_context(mock.patch.object(_lines, "PART_SIZE", 40))
        lines = [f"{n} {k}".encode() for n in range(3) for k in range(12)]

        def write(start):
            own = _lines.Lines(path)
            for line in lines[start::3]:
                own.add(line)

        with futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(write, range(3)))
        self.assertCountEqual([x for _, _, x in _lines.Lines(path).read()], lines)

    @parameterized.parameters(*bucket.SCHEMES)
    def test_in_a_bucket_a_score_rewrites_only_the_last_part(self, scheme):
        server, url = bucket.fresh(scheme)
        self.enter_context(mock.patch.object(_lines, "PART_SIZE", 500))
        self.search(f"{url}/a/s.jsonl", budget=3)
        first = server.under(f"{url}/a")["s.jsonl"]
        self.search(f"{url}/a/s.jsonl")
        parts = server.under(f"{url}/a")
        self.assertEqual(parts["s.jsonl"], first)
        self.assertLess(max(map(len, parts.values())), 1000)
        server.download(f"{url}/a", P("copy"))
        self.assertEmpty(self.search("copy/s.jsonl")[1])
        os.remove("copy/s.jsonl")
        self.assertRaisesRegex(ValueError, "is missing", self.search, "copy/s.jsonl")

    def test_a_line_that_another_writer_tore_does_not_spoil_the_next(self):
        lines = _lines.Lines(_storage.locate("scores.jsonl"))
        P("scores.jsonl").write_bytes(b"torn")
        lines.add(b"whole")
        self.assertEqual([x for _, _, x in lines.read()], [b"torn", b"whole"])

    def test_it_says_if_another_step_scored_better(self):
        self.search(budget=3)
        self.save(9)
        with self.assertWarnsRegex(UserWarning, "better loss at step 8: 0 for last=4"):
            self.search(budget=3)

    def test_as_an_editor_saves_it(self):
        self.search()
        text = P("scores.jsonl").read_text().replace("\n", "\r\n\r\n")
        P("scores.jsonl").write_bytes(text.encode("utf-8-sig"))
        self.assertEmpty(self.search()[1])

    def test_a_step_that_is_new_or_written_again_is_scored_again(self):
        self.search(budget=3)
        (path,) = self.save(6, shift=4)
        os.utime(path, (0, 0))
        with self.assertWarnsRegex(UserWarning, "Step 6 .* saved before step 5"):
            self.assertEqual(self.search(budget=3)[1], [7.5])  # Only last=4 has it.
        self.save(9)
        with self.assertWarnsRegex(UserWarning, "better loss at step 8"):
            self.assertLen(self.search(budget=3)[1], 3)

    def test_a_record_of_something_else_says_what_differs(self):
        self.search()
        before = P("scores.jsonl").read_bytes()
        shutil.copytree("run", "other")
        like = {k: jnp.zeros_like(x, jnp.bfloat16) for k, x in stored.level(0).items()}
        for options, name in (({"like": like}, "`like`"), ({"run": "other"}, "run is")):
            with self.assertRaisesRegex(ValueError, f"another search: its {name}"):
                self.search(**options)
        self.assertEqual(P("scores.jsonl").read_bytes(), before)

    @parameterized.parameters(
        ("My notes", "Line 1 .* is not a search's record"),
        ('{"loss": 1}\n', "Line 1 .* is not a search's record"),
        ('{"format": 2}\n', "A later release"),
    )
    def test_another_file_is_left_alone(self, text, message):
        P("scores.jsonl").write_text(text)
        self.assertRaisesRegex(ValueError, message, self.search)
        self.assertEqual(P("scores.jsonl").read_text(), text)

    def test_the_stored_sample_of_format_1(self):
        """It is of this search with a budget of 3. Its run's path is written as RUN."""
        for path in P("run").iterdir():
            os.utime(path, (0, 0))
        text = (common.DATA / "record_v1.jsonl").read_text()
        P("scores.jsonl").write_text(text.replace("RUN", str(P("run").resolve())))
        found, seen = self.search(budget=3)
        self.assertEqual(
            (found.scores, seen), ({"last=1": 1.5, "last=2": 1, "last=4": 0}, [])
        )


if __name__ == "__main__":
    absltest.main()
