"""The optax-ema command."""

import contextlib
import json
import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import commands, common, stored


class CliTest(common.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(self.folder()))
        shutil.unpack_archive(common.DATA / "snapshots_v1.zip", "run")

    def call(self, line):
        return commands.command(*line.split())

    def assert_wrote(self, **target):
        found = ocp.StandardCheckpointer().restore(pathlib.Path.cwd() / "out")
        np.testing.assert_equal(found, oe.posthoc.load("run").reconstruct(**target))

    def test_info_as_a_module(self):
        result = common.run(sys.executable, "-m", "optax_ema_ext", "info", "run/")
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertRegex(result.stdout, r"4 +snapshot_0001_step_4 +\(set aside\)\n")
        self.assertRegex(result.stdout, r"6 +snapshot_0003_step_6\n")
        self.assertRegex(result.stdout, r"\n +0.15 +\d")

    def test_average_overwrites_only_when_asked(self):
        self.assertEqual(self.call("average run --sigma_rel=0.15 --output=out")[0], 0)
        again = "average run --decay=0.5 --step=4 --output=out"
        self.assertRegex(self.call(again)[2], "exists. Pass --overwrite")
        self.assert_wrote(sigma_rel=0.15)
        self.assertEqual(self.call(f"{again} --overwrite")[0], 0)
        self.assert_wrote(decay=0.5, step=4)

    def test_names_that_orbax_would_merge_are_refused(self):
        params = {"a.b": np.ones(1, "f"), "a": {"b": np.zeros(1, "f")}}
        with oe.posthoc.SnapshotWriter("dots") as writer:
            writer.save(oe.posthoc.track().init(params), params)
        status, _, err = self.call("average dots --decay=0.9 --output=out")
        self.assertEqual(status, 1)
        self.assertIn("one name 'a.b'", err)

    def test_help_lists_the_subcommands(self):
        self.assertRegex(self.call("--help")[1], r"(?s)info FOLDER.*search FOLDER")

    def test_help_shows_only_the_subcommands_own_flags(self):
        status, out, _ = self.call("search --help")
        self.assertEqual(status, 0)
        self.assertRegex(out, r"(?s)Example: optax-ema search.*--budget.*--nostrict")
        self.assertNotIn("--sigma_rel", out)
        self.assertNotIn("--budget", self.call("average -h")[1])

    @parameterized.parameters("--help", "info run")
    def test_a_reader_that_has_closed_its_pipe_gets_a_quiet_end(self, line):
        reading, writing = os.pipe()
        os.close(reading)
        self.addCleanup(os.close, writing)
        result = subprocess.run(
            [sys.executable, "-m", "optax_ema_ext", *line.split()],
            env=common.environment(),
            stdout=writing,
            stderr=subprocess.PIPE,
        )
        self.assertEqual((result.returncode, result.stderr), (141, b""))

    def test_escape_sequences_in_names_are_shown_as_text(self):
        name = "é\x1b[2J\x9b\r"
        for step in 1, 2:
            weights = {name: np.ones(2, "f")}
            folder = stored.hugging_face(pathlib.Path(f"odd/{step}"), weights)
            (folder / name).touch()
            (folder / "config.json").write_text(json.dumps({name: step}))
        for line in (
            "info odd",
            "average odd --last=2 --output=out",
            "average odd --last=2 --output=other --root=typo",
        ):
            _, out, err = self.call(line)
            self.assertIn(r"é\x1b[2J\x9b", out + err)
            self.assertNotRegex(out + err, "[\x1b\x9b\r]")

    def test_only_our_own_flags_are_suggested(self):
        self.assertRegex(self.call("average run --bestt=2")[2], r"mean: best \?\n")
        self.assertNotIn("mean", self.call("average run --test_random=2")[2])

    def test_only_an_approximation_has_an_expected_error(self):
        self.assertNotIn("error", self.call("average run --last=2 --output=a")[1])
        out = self.call("average run --sigma_rel=0.2 --output=b")[1]
        self.assertIn("Its expected error is", out)

    @parameterized.parameters(
        ("", "Expected 'info FOLDER'"),
        ("inf run", "Expected 'info FOLDER'"),
        ("search run --record --output=out", "--record needs a value"),
        ("info az://bucket/run", "az:// is not supported.*gs:// or s3://"),
        ("average run --last=1 --output=hf://a/b", "hf:// is not supported"),
        ("average run --last=1 --output=out --dtype=f4,,", "`dtype` must be one of"),
        ("average run --last=1 --output=out --memory=2", "at least 1MB"),
        ("average run --last=1 --output=out --drop_in", "snapshots hold only weights"),
        ("info nowhere", "no folder"),
        ("info .", "no finished snapshot"),
        ("info run --sigma=1", "Unknown command line flag 'sigma'"),
        ("average run --sigma_rel=wide --output=out", "sigma_rel=wide"),
        ("average run --sigma_rel=0.5 --output=out", "0.288675"),
        ("average run --decay=0.9 --step=5 --output=out", "Step 5 has no snapshot"),
        ("average run --output=out", "one of --sigma_rel and --decay"),
        ("average run --decay=0.9 --output=run --overwrite", "overlaps the input"),
        ("average run --decay=0.9 --output=. --overwrite", "overlaps the input"),
        (
            "average run --decay=0.9 --output=run/snapshot_0000_step_2 --overwrite",
            "part of a snapshot",
        ),
    )
    def test_a_failure_is_one_line(self, line, message):
        status, out, err = self.call(line)
        self.assertTrue(status)
        self.assertRegex(out + err, rf"\Aoptax-ema: .*{message}.*\n\Z")
        self.assertEqual(oe.posthoc.load("run").steps, [2, 4, 6])


if __name__ == "__main__":
    absltest.main()
