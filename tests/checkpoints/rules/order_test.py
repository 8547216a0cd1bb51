"""A step that a rollback left behind is not mixed with the new branch."""

import json
import os
import pathlib
import time

import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import commands, stored

P = pathlib.Path
STALE = r"Step 600 in \S+ was saved before step 500"


def roll_back(kind):
    """The trainer saved 600, went back to 400, and has saved 500 again."""
    trees = {step: stored.level(step) for step in (400, 600, 500)}
    for order, path in enumerate(stored.run(P.cwd() / "run", kind, trees)):
        if kind == "levanter":
            metadata = {"step": 0, "timestamp": f"2026-01-01T0{order}:00:00"}
            (path / "metadata.json").write_text(json.dumps(metadata))
        elif kind != "orbax":
            for file in [path, *path.rglob("*")]:
                os.utime(file, (0, time.time() - 60 * (3 - order)))


class OrderTest(commands.FolderTestCase):
    @parameterized.parameters("orbax", "levanter")
    def test_it_is_refused_where_the_format_records_the_time(self, kind):
        roll_back(kind)
        self.assert_fails(f"{STALE}.*--step=500.*--nostrict", "run", "--last=2")
        self.assert_fails(STALE, "run/step-500", "run/step-600")
        found = self.average("run", "--last=2", "--step=500")
        np.testing.assert_equal(found, stored.level(450))
        found = self.average(
            "run", "--last=2", "--nostrict", "--overwrite", warning=STALE
        )
        np.testing.assert_equal(found, stored.level(550))

    @parameterized.parameters("hugging_face", "safetensors", "npz", "msgpack")
    def test_elsewhere_the_files_times_give_a_warning(self, kind):
        roll_back(kind)
        self.average("run", "--last=2", warning=f"{STALE}.*If the files were copied")

    def test_a_search_skips_such_a_window(self):
        roll_back("orbax")
        with self.assertWarnsRegex(UserWarning, f"skipped last=2. {STALE}"):
            found = oe.posthoc.load("run").search(lambda x: x["b"][0])
        self.assertEqual(list(found.scores), ["last=1"])

    @parameterized.parameters(("b/6", "a/5"), ("seed_2", "seed_1"))
    def test_the_inputs_of_a_soup_have_no_order(self, *names):
        paths = [stored.orbax(P.cwd() / x, stored.level(1)) for x in names]
        np.testing.assert_equal(self.average(*paths[::-1]), stored.level(1))


if __name__ == "__main__":
    absltest.main()
