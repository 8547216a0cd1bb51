"""Inputs that are rare but sound, that are not supported, or that pass a limit."""

import json
import os
import pathlib
import shutil
import sys
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from absl.testing import absltest, parameterized
from orbax.checkpoint import v1

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.formats.single_files import _raw
from tests import bucket, commands, common, stored

P = pathlib.Path
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from optax_ema_ext import posthoc
for name in sys.argv[1:]:
    try:
        run = posthoc.load(name)
        run.export(run.fit(last=1), "out")
    except ValueError as error:
        print(error)
"""


def in_folders(path, tree):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    ocp.Checkpointer(handler).save(P(path).resolve(), tree)


def edit(path, change):
    content = json.loads(P(path).read_text())
    change(content)
    P(path).write_text(json.dumps(content))


def first_row(index):
    return next(iter(index["tree_metadata"].values()))


class OrbaxTest(commands.FolderTestCase):
    def test_items_that_are_one_leaf(self):
        def items(n, w):
            return {
                "state": stored.level(w),
                "step": n,
                "name": "a",
                "v": np.full(2, w * 1.0),
            }

        for n in (1, 3):
            v1.save_checkpointables(P(f"run/{n}").resolve(), items(n, n))
        self.succeeds("average", "run", "--last=2", "--drop_in", "--output=out")
        np.testing.assert_equal(
            v1.load_checkpointables(P("out/3").resolve()), items(3, 2)
        )
        self.succeeds("average", "run", "--last=2", "--output=plain")
        np.testing.assert_equal(
            ocp.PyTreeCheckpointer().restore(P("plain").resolve()), items(3, 2)
        )

    def test_a_leaf_of_a_custom_type_is_not_called_damage(self):
        stored.orbax(P.cwd() / "a", stored.level(1))
        edit(
            "a/_METADATA",
            lambda x: first_row(x)["value_metadata"].update(value_type="Qt"),
        )
        self.assert_fails("'b' as 'Qt', which is not supported", "a", "--last=1")

    def test_steps_that_are_written_again_while_a_run_is_open(self):
        for dtype in (np.float16, np.float32):
            shutil.rmtree("run", ignore_errors=True)
            for n in (1, 2):
                in_folders(f"run/{n}", {"w": np.full(4, n, dtype)})
            self.addCleanup(id, run := oe.posthoc.load("run"))  # It stays alive.
            common.assert_same_bits(
                run.reconstruct(last=2), {"w": np.full(4, 1.5, dtype)}
            )

    @parameterized.parameters("c", "0", "d")
    def test_a_leaf_that_is_named_as_a_chunk_is(self, name):
        for n in (1, 3):
            in_folders(f"run/{n}/default", {name: np.full(2, n, "f")})
        self.succeeds("average", "run", "--last=2", "--drop_in", "--output=out")
        np.testing.assert_equal(stored.read("out/3/default"), {name: 2})

    def test_a_plain_output_has_the_layout_of_its_input(self):
        in_folders("a", stored.level(1))
        np.testing.assert_equal(self.average("a", "--last=1"), stored.level(1))
        self.assertTrue(P("out/w/.zarray").exists())

    def test_a_typed_key_restores_on_whatever_devices_there_are(self):
        stored.orbax(P.cwd() / "a", {"w": np.ones(2), "key": jax.random.key(7)})
        self.succeeds("average", "a", "--last=1", "--output=out")
        self.assertNotIn("cpu", P("out/_sharding").read_text().lower())
        with mock.patch("jax.local_devices", return_value=jax.devices()[1:]):
            found = ocp.PyTreeCheckpointer().restore(P("out").resolve())
        common.assert_same_bits(found["key"], jax.random.key(7))

    def test_a_run_with_no_commit_files_gets_them_in_a_bucket(self):
        with ocp.CheckpointManager(P("run").resolve(), metadata={"a": 1}) as manager:
            items = {
                "params": ocp.args.PyTreeSave(stored.level(1)),
                "iter": ocp.args.JsonSave([1]),
            }
            manager.save(2, args=ocp.args.Composite(**items))
        for path in P("run").rglob("commit_success.txt"):
            path.unlink()
        server, url = bucket.fresh()
        self.succeeds("average", "run", "--last=1", "--drop_in", f"--output={url}/out")
        found = {
            x.removesuffix("commit_success.txt") for x in server.under(f"{url}/out")
        }
        self.assertContainsSubset({"2/", "2/params/", "2/iter/", "metadata/"}, found)
        found = ocp.PyTreeCheckpointer().restore(f"{url}/out/2/params")
        np.testing.assert_equal(found, stored.level(1))


class OtherFormatsTest(commands.FolderTestCase):
    def test_levanter_from_before_ocdbt(self):
        spec = {"driver": "zarr", "kvstore": f"file://{P.cwd()}/run/step-1/model/w"}
        ts.open(spec, create=True, dtype="float32", shape=[2]).result()
        P("run/step-1/metadata.json").write_text('{"step": 1}')
        self.assert_fails("a Levanter before OCDBT, which is not", "run", "--last=1")

    def test_the_older_name_of_a_variants_index(self):
        index = "diffusion_pytorch_model.safetensors.fp16.index.json"
        places = {
            k: f"diffusion_pytorch_model-0000{n}-of-00002.fp16.safetensors"
            for n, k in enumerate("bw", 1)
        }
        for key, name in places.items():
            stored.file(P("a", name), {key: np.ones(2, "f")})
        P("a", index).write_text(json.dumps({"weight_map": places}))
        self.average("a", "--last=1")
        self.assertEqual(json.loads(P("out", index).read_text())["weight_map"], places)

    @parameterized.parameters(
        NameError, TypeError, KeyError, AttributeError, SystemError
    )
    def test_our_own_bug_is_not_called_damage(self, kind):
        stored.file(P("a.safetensors"), stored.level(1))
        with (
            mock.patch.object(_raw.Array, "read", side_effect=kind),
            self.assertRaises(kind),
        ):
            commands.command("average", "a.safetensors", "--last=1", "--output=out")

    @parameterized.parameters(
        ("orbax", "_METADATA", lambda x: x.pop("tree_metadata")),
        ("orbax", "_METADATA", lambda x: first_row(x).update(key_metadata=[3])),
        ("levanter", "manifest.json", lambda x: x.update(arrays=None)),
        ("sharded", "model.safetensors.index.json", lambda x: x.update(weight_map=[])),
    )
    def test_metadata_of_the_wrong_form_is_damage(self, kind, name, change):
        (step,) = stored.run(P.cwd() / "run", kind, {1: stored.level(1)})
        edit(step / name, change)
        self.assert_fails(f"is damaged: {name} is not what", "run", "--last=1")

    @absltest.skipUnless(sys.platform == "linux", "It needs Linux's limits.")
    def test_input_past_a_limit_is_refused_in_little_time_and_memory(self):
        stored.file(P("shards/model-1-of-9999999999.safetensors"), stored.level(1))
        stored.orbax(P.cwd() / "index", [np.ones(2)])
        edit(
            "index/_METADATA",
            lambda x: first_row(x)["key_metadata"][0].update(key=str(10**10)),
        )
        in_folders("shape", {"w": np.ones(2)})
        shutil.copytree("shape", "large")
        edit("shape/w/.zarray", lambda x: x.update(shape=[3 * 10**12]))
        edit("large/w/.zarray", lambda x: x.update(shape=[10**11]))
        stored.file(P("dots.safetensors"), {"a." * 20_000: np.ones(2)})
        stored.npz(P("slashes.npz"), {"a." * 20_000 + "a": np.ones(2)})
        messages = {
            "shards": "count of shards of 9,999,999,999, and the limit is 100,000",
            "index": "length of 10,000,000,001, and the limit is 100,000",
            "shape": "'w' with a size of 3,000,000,000,000, and the limit",
            "large": "large is damaged",
            "dots.safetensors": "depth of 20,001, and the limit is 100",
            "slashes.npz": "depth of 20,001, and the limit is 100",
        }
        result = common.run(sys.executable, "-c", CAPPED, *messages)
        lines = result.stdout.splitlines()
        self.assertLen(lines, len(messages), result.stderr)
        for line, message in zip(lines, messages.values(), strict=True):
            self.assertIn(message, line)
        self.assertFalse(os.path.exists("out"))


if __name__ == "__main__":
    absltest.main()
