"""What every format must do, on a local disk and in a bucket."""

import itertools
import os
import pathlib
import shutil
from unittest import mock

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.stored import _regions
from tests import bucket, commands, common, stored

P = pathlib.Path
MOMENT = "opt_state.0.mu.w"


def arrays(n, weights=None):
    """The checkpoint of step n, or what is expected where the weights differ."""
    x = n if weights is None else weights
    return {
        "params.layer.w": np.arange(35, dtype="f").reshape(5, 7) + np.float32(x),
        "params.layer.b": np.full(3, x, jnp.bfloat16),
        "params.scale": np.array(x, np.float16),
        "step": np.array(n, np.int32),
        MOMENT: np.full((5, 7), n, "f"),
    }


def without_optimizer(tree):
    return {name: x for name, x in tree.items() if name != MOMENT}


def damage(step):
    for path in [step] if step.is_file() else step.rglob("*"):
        if path.is_file() and path.suffix != ".json" and path.name[0] != "_":
            os.truncate(path, path.stat().st_size // 2)


class Case(commands.FolderTestCase):
    def save(self, kind):
        self.enter_context(mock.patch.object(_regions, "PIECE", 8))
        return stored.run(P.cwd() / "run", kind, {n: arrays(n) for n in (2, 4, 12)})


@parameterized.parameters(*stored.FORMATS)
class ContractTest(Case):
    def test_the_mean_in_memory(self, kind):
        self.save(kind)
        before = commands.files(P("run"))
        expected = without_optimizer(arrays(12, 6))
        run = oe.posthoc.load("run")
        self.assertEqual(run.steps, [2, 4, 12])
        common.assert_same_bits(stored.flat(run.reconstruct(last=3)), expected)
        like = stored.nested({k: np.zeros_like(x) for k, x in expected.items()})
        common.assert_same_bits(
            stored.flat(run.reconstruct(last=3, like=like)), expected
        )
        self.assertEqual(commands.files(P("run")), before)

    def test_the_mean_in_every_form_of_output(self, kind):
        self.save(kind)
        before = commands.files(P("run"))
        expected = without_optimizer(arrays(12, 6))
        run = oe.posthoc.load("run")
        for name in ("out", "out.safetensors", "out.npz", "out.msgpack"):
            has_provenance = name != "out" or kind not in ("msgpack", "flax_folder")
            if has_provenance:
                run.export(run.fit(last=1), name)
            run.export(run.fit(last=3), name, overwrite=True)
            common.assert_same_bits(stored.read(name), expected)
        self.assertEqual(commands.files(P("run")), before)

    def test_a_drop_in_output_differs_only_in_its_weights(self, kind):
        name = self.save(kind)[-1].name
        flags = "average", "run", "--drop_in", "--output=out"
        self.succeeds(*flags, "--last=3")
        self.assertEqual(os.listdir("out"), [name])
        common.assert_same_bits(stored.read(P("out", name)), arrays(12, 6))
        self.assertEqual(oe.posthoc.load("out").steps, [12])

    def test_a_drop_in_output_with_a_root_converts_only_what_is_under_it(self, kind):
        name = self.save(kind)[-1].name
        flags = "average", "run", "--drop_in", "--output=out"
        self.succeeds(
            *flags,
            "--last=2",
            "--nooptimizer",
            "--dtype=float32",
            "--root=params/layer",
        )
        expected = without_optimizer(arrays(12, 8)) | {"params.scale": np.float16(12)}
        expected["params.layer.b"] = np.full(3, 8, "f")
        common.assert_same_bits(stored.read(P("out", name)), expected)

    def test_an_output_says_what_made_it(self, kind):
        names = [x.name for x in self.save(kind)]
        self.succeeds("average", "run", "--weights=0,1,3", "--output=out", "--drop_in")
        for data in commands.files(P("out")).values():
            self.assertNotIn(os.getcwd().encode(), data)
        if kind not in ("msgpack", "flax_folder"):  # That format has no room for it.
            rows = rf"as weights, .*\n.*\n +4 +0.25  {names[1]}\n +12 +0.75  {names[2]}"
            self.assertRegex(self.succeeds("info", "out"), rows)

    def test_threads_that_interrupt_each_other(self, kind):
        def many(x):
            return {f"w{n}": np.full(3, x + n, "f") for n in range(12)}

        stored.run(P.cwd() / "run", kind, {n: many(n) for n in (2, 4, 12)})
        with commands.switching_threads():
            run = oe.posthoc.load("run")
            run.export(run.fit(last=3), "out")
        common.assert_same_bits(stored.read("out"), many(6))

    def test_an_input_that_is_written_again(self, kind):
        first, *_ = self.save(kind)
        run = oe.posthoc.load("run")
        run.reconstruct(last=3)
        shutil.move(first, "old")
        stored.run(P.cwd() / "run", kind, {2: arrays(5)})
        with self.assertRaisesRegex(OSError, "step-2.* after the run was opened"):
            run.export(run.fit(last=3), "out")
        self.assertFalse(P("out").exists())
        with common.caught_warnings():  # The later steps now seem left from a rollback.
            found = stored.flat(
                oe.posthoc.load("run", strict=False).reconstruct(last=3)
            )
        common.assert_same_bits(found, without_optimizer(arrays(12, 7)))

    def test_a_step_that_vanishes_matters_only_if_it_is_used(self, kind):
        first, *_ = self.save(kind)
        run = oe.posthoc.load("run")
        shutil.move(first, "gone")
        self.assertEqual(stored.flat(run.reconstruct(last=2))["params.scale"], 8)
        with self.assertRaisesRegex(FileNotFoundError, "step-2.* was removed"):
            run.reconstruct(last=3)

    def test_damage_is_named_and_matters_only_if_it_is_used(self, kind):
        *_, last = self.save(kind)
        damage(last)
        self.assert_fails("step-12.* is damaged", "run", "--last=2")
        self.assertEqual(self.average("run", "--last=2", "--step=4")["params.scale"], 3)


@parameterized.parameters(*itertools.product(stored.FORMATS, bucket.SCHEMES))
class BucketContractTest(Case):
    def upload(self, kind, scheme):
        self.paths, (self.server, self.url) = self.save(kind), bucket.fresh(scheme)
        return self.server.upload(P("run"), f"{self.url}/my run+1")

    def test_every_form(self, kind, scheme):
        source = self.upload(kind, scheme)
        run, name = oe.posthoc.load(source), self.paths[-1].name
        before, expected = self.server.under(source), without_optimizer(arrays(12, 6))
        run.export(run.fit(last=3), f"{self.url}/out[1]", drop_in=True)
        run.export(run.fit(last=3), "local", drop_in=True)
        back = self.server.download(f"{self.url}/out[1]", P("back"))
        for folder in (back, P("local")):
            self.assertEqual(os.listdir(folder), [name])
            common.assert_same_bits(stored.read(folder / name), arrays(12, 6))
        for output in (f"{self.url}/plain", f"{self.url}/one.safetensors"):
            run.export(run.fit(last=3), output)
            found = oe.posthoc.load(output).reconstruct(last=1)
            common.assert_same_bits(stored.flat(found), expected)
        self.assertEqual(self.server.under(source), before)

    def test_inputs_that_are_written_again_removed_or_damaged(self, kind, scheme):
        source = self.upload(kind, scheme)
        run, first = oe.posthoc.load(source), f"{source}/{self.paths[0].name}"
        run.reconstruct(last=3)
        _storage.remove(_storage.locate(first))
        self.assertEqual(stored.flat(run.reconstruct(last=2))["params.scale"], 8)
        with self.assertRaisesRegex(FileNotFoundError, "step-2.* was removed"):
            run.reconstruct(last=3)

        (new,) = stored.run(P.cwd() / "new", kind, {2: arrays(5)})
        self.server.upload(new.parent, source)
        with self.assertRaisesRegex(OSError, "step-2.* after the run was opened"):
            run.export(run.fit(last=3), f"{self.url}/out")
        self.assertEmpty(self.server.under(f"{self.url}/out"))

        damage(new)
        self.server.upload(new.parent, source)
        self.assert_fails("step-2.* is damaged", source, "--last=3")


if __name__ == "__main__":
    absltest.main()
