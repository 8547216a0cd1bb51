"""Drop-in outputs of the layouts that trainers write, read back with the same calls.

`make trainers` runs the programs themselves.
"""

import json
import os
import pathlib
import re
import shlex
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest
from etils import epath
from flax import nnx
from orbax.checkpoint import v1

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.formats.orbax import _orbax_writer
from tests import commands, common, models, stored

P = pathlib.Path


def weights(x):
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    rows = jax.NamedSharding(mesh, jax.P("x"))
    return {"w": jax.device_put(jnp.full((8, 2), x * 1.0), rows)}


def moments(n):
    tx = optax.chain(optax.adam(0.1), oe.ema_params())
    return optax.tree.full_like(tx.init(weights(n)), n)


def abstract(tree):
    return jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)


class TrainerLayoutsTest(commands.FolderTestCase):
    def drop_in(self, *flags):
        self.succeeds("average", "run", "--last=2", "--drop_in", "--output=out", *flags)
        self.assertFalse(any(x.is_symlink() for x in P("out").rglob("*")))
        return P("out").resolve()

    def test_maxtext(self):
        def state(n, x):
            return {
                "params": {"params": weights(x)},
                "step": jnp.int32(n),
                "opt_state": moments(n),
            }

        with v1.training.Checkpointer(
            P("run").resolve(), custom_metadata={"a": 1}
        ) as saver:
            for n in (20, 40):
                saver.save_checkpointables(
                    n,
                    {"items": state(n, n)},
                    metrics={"loss": n},
                    custom_metadata={"scan_layers": True},
                )
                P(f"run/{n}/iter").mkdir()
                P(f"run/{n}/iter/process_0.json").write_text(f"[{n}]")
        self.assertRegex(
            self.succeeds("info", "run"),
            r"(?s)items/opt_state +optimizer's state.*--drop_in also copies: iter/\.",
        )
        out = self.succeeds("average", "run", "--last=2", "--output=plain")
        self.assertRegex(
            out, r"Left out: items/opt_state, iter/, metrics/\..*--drop_in"
        )
        self.assertEqual(
            v1.metadata(P("plain").resolve(), None).custom_metadata,
            {"scan_layers": True},
        )

        folder = self.drop_in()
        with v1.training.Checkpointer(folder) as saver:
            self.assertEqual(
                (saver.latest.step, saver.latest.metrics or None), (40, None)
            )
            self.assertEqual(
                saver.checkpointables_metadata().custom_metadata, {"scan_layers": True}
            )
            self.assertEqual(saver.root_metadata().custom_metadata, {"a": 1})
            found = saver.load_checkpointables(40, {"items": abstract(state(0, 0))})
            common.assert_same_bits(found["items"], state(40, 30))
            saver.save_checkpointables(41, found)
        self.assertEqual(P("out/40/iter/process_0.json").read_text(), "[40]")

    def test_tunix_without_the_optimizer(self):
        def state(x):
            return optax.tree.full_like(nnx.state(models.MLP(), nnx.Param), x)

        with v1.training.Checkpointer(P("run").resolve()) as saver:
            for n in (60, 120):
                items = {"model_params": state(n), "optimizer_state": moments(n)}
                saver.save_checkpointables(n, items, custom_metadata={"global_step": n})
        with v1.training.Checkpointer(self.drop_in("--nooptimizer")) as saver:
            self.assertEqual(
                saver.checkpointables_metadata().custom_metadata, {"global_step": 120}
            )
            self.assertEqual(list(saver.load_checkpointables(120)), ["model_params"])
            found = saver.load_checkpointables(
                120, {"model_params": abstract(state(0))}
            )
        common.assert_same_bits(found["model_params"], state(90))

    def test_openpi(self):
        def items(n, x):
            return {
                "params": {"params": weights(x)},
                "train_state": {"step": jnp.int32(n), "opt_state": moments(n)},
            }

        with ocp.CheckpointManager(P("run").resolve()) as manager:
            for n in (4999, 14999):
                saves = {k: ocp.args.PyTreeSave(x) for k, x in items(n, n).items()}
                manager.save(n, args=ocp.args.Composite(**saves))
                manager.wait_until_finished()
                os.makedirs(f"run/{n}/assets/droid")
                P(f"run/{n}/assets/droid/norm_stats.json").write_text("[1]")
        P("run/wandb_id.txt").write_text("abc")
        P("run/train.log").touch()
        self.drop_in()
        step = self.drop_in("--overwrite") / "14999"
        self.assertCountEqual(os.listdir("out"), ["14999", "wandb_id.txt"])
        for name, expected in items(14999, 9999).items():
            found = ocp.PyTreeCheckpointer().restore(step / name, expected)
            common.assert_same_bits(found, expected)
        self.assertEqual((step / "assets/droid/norm_stats.json").read_text(), "[1]")

    def test_the_manuals_mix_of_an_openpi_base_and_its_fine_tune(self):
        """A base has plain float32 arrays. A fine-tune has boxes, and bfloat16."""
        step = P("checkpoints/CONFIG/EXP_NAME/29999").resolve()
        base = {"llm": {"w": np.full((2, 4), 10, "f")}, "head": np.full(3, 10, "f")}
        tuned = {
            "llm": {"w": {"value": jnp.full((2, 4), 20, jnp.bfloat16)}},
            "head": {"value": jnp.full(3, 20.0)},
        }
        stored.orbax(P("pi0_base/params").resolve(), {"params": base})
        stored.orbax(step / "params", {"params": tuned})
        os.makedirs(step / "assets/droid")
        (step / "assets/droid/norm_stats.json").write_text("[1]")

        page = (common.DATA.parents[1] / "docs/trainers.md").read_text()
        average, copy = re.search(r"(?s)```bash\n(.*?)\n```", page)[1].splitlines()
        self.succeeds(*shlex.split(average)[1:])
        subprocess.run(shlex.split(copy), check=True)

        # These are the calls of openpi's `restore_params`.
        path, checkpointer = P("mixed/params").resolve(), ocp.PyTreeCheckpointer()
        item = {"params": checkpointer.metadata(path).item_metadata["params"]}
        args = ocp.ArrayRestoreArgs(restore_type=np.ndarray, dtype=jnp.bfloat16)
        restore = ocp.args.PyTreeRestore(item, jax.tree.map(lambda _: args, item))
        mixed = checkpointer.restore(path, restore)["params"]
        expected = jax.tree.map(lambda x: jnp.full(x.shape, 17, jnp.bfloat16), tuned)
        common.assert_same_bits(mixed, expected)
        self.assertTrue(P("mixed/assets/droid/norm_stats.json").exists())

    def test_kauldron_with_a_root_that_holds_the_optimizer(self):
        def state(n, x):
            own = {"params": weights(x), "tx": moments(n), "key": jax.random.key(n)}
            return own | {"seconds": n * 1.0, "name": f"é{n}"}

        options = ocp.CheckpointManagerOptions(
            step_prefix="ckpt", best_fn=lambda x: x["loss"]
        )
        with ocp.CheckpointManager(P("run").resolve(), options=options) as manager:
            for n in (100, 300):
                saves = {
                    "timer": ocp.args.JsonSave({"s": n}),
                    "ds_iter": ocp.args.JsonSave([n]),
                }
                args = ocp.args.Composite(
                    default=ocp.args.PyTreeSave(state(n, n)), **saves
                )
                manager.save(n, args=args, metrics={"loss": 1.0})
        with ocp.CheckpointManager(
            self.drop_in("--root="), options=options, item_names=["default", *saves]
        ) as manager:
            restores = dict.fromkeys(saves, ocp.args.JsonRestore())
            args = ocp.args.Composite(
                default=ocp.args.PyTreeRestore(state(0, 0)), **restores
            )
            found = manager.restore(manager.latest_step(), args=args)
            self.assertIsNone(manager.metrics(300))
        self.assertEqual((found.timer, found.ds_iter), ({"s": 300}, [300]))
        expected = state(300, 200)
        for name in ("seconds", "name"):
            self.assertEqual(found.default.pop(name), expected.pop(name))
        common.assert_same_bits(found.default, expected)

    def test_levanter_keeps_its_step_and_is_no_longer_temporary(self):
        for n in (1, 3):
            stored.levanter(
                P(f"run/step-{n}").resolve(), {"model.w": np.float32([n])}, n
            )
        metadata = json.loads((self.drop_in() / "step-3/metadata.json").read_text())
        self.assertEqual((metadata["step"], metadata["is_temporary"]), (3, False))

    def test_the_hugging_face_trainer(self):
        stored.trainer_run()
        state = ["scheduler.pt", "rng_state_0.pth", "training_args.bin"]
        copies = ["pytorch_model.bin", "model.keras", "model.npz", "onnx/model.onnx"]
        for name in state + copies:
            P("run/checkpoint-3", name).parent.mkdir(exist_ok=True)
            P("run/checkpoint-3", name).write_text(name)
        found = set(os.listdir(self.drop_in() / "checkpoint-3"))
        self.assertEqual(found, {*os.listdir("run/checkpoint-2"), *state})
        found = os.listdir(
            self.drop_in("--nooptimizer", "--overwrite", "--output=serve").parent
            / "serve/checkpoint-3"
        )
        self.assertNotIn("optimizer.pt", found)

    def test_a_bare_tree_with_a_folder_for_each_array(self):
        """Its optimizer's state is in a list, and so has no name."""
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)
        for n in (1, 3):
            tree = [
                weights(n),
                optax.adam(0.1).init(weights(n))[0]._replace(mu=weights(n)),
            ]
            ocp.Checkpointer(handler).save(P(f"run/{n}").resolve(), tree)
        found = ocp.PyTreeCheckpointer().restore(self.drop_in() / "3", tree)
        common.assert_same_bits(found, [weights(2), tree[1]])
        self.assertTrue(P("out/3/1.mu.w/zarr.json").exists())
        step = self.drop_in("--nooptimizer", "--overwrite") / "3"
        found = ocp.PyTreeCheckpointer().restore(step)
        common.assert_same_bits(found, [weights(2), None])

    def test_the_stored_name_of_the_handler_is_orbaxs_own(self):
        self.assertEqual(_orbax_writer.HANDLER, ocp.PyTreeCheckpointHandler.typestr())

    def test_chunks_are_no_coarser_and_the_optimizer_is_not_decoded(self):
        trees = {n: {"params": weights(n), "opt_state": moments(n)} for n in (1, 2)}
        run = oe.posthoc.load(stored.manager(P("run").resolve(), trees))
        with commands.reads() as read:
            run.export(run.fit(last=2), "out", drop_in=True)
        self.assertEqual({array.name for array, _ in read}, {"params.w"})
        run.export(run.fit(last=2), "plain")
        for path in ("out/2/default", "plain"):
            tree = (
                ocp.PyTreeCheckpointHandler().metadata(epath.Path(path).resolve()).tree
            )
            self.assertEqual(tuple(tree["params"]["w"].storage.chunk_shape), (2, 2))


if __name__ == "__main__":
    absltest.main()
