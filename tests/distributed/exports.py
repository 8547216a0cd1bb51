"""Exports by several processes. jobs_test.py runs each class in its namespace."""

import contextlib
import itertools
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.stored import _regions
from tests import bucket, commands, common, stored
from tests.distributed import bystander, worker

P = pathlib.Path
PORTS, STEPS = itertools.count(20000), (1, 2, 3)


def arrays(step):
    """The 74 rows in a chunk of "big" do not divide into pieces.

    The chunks of "prime" have a prime length.
    """
    start, rng = np.random.default_rng(0), np.random.default_rng(step)

    def near(*shape):
        return np.asarray(start.normal(size=shape) + rng.normal(size=shape) / 9, "f")

    weights = {"prime": near(3 * 131)}
    weights |= {"big": near(592, 8), "b": near(7).astype(jnp.bfloat16), "s": near()}
    return {
        **{f"params.{name}": x for name, x in weights.items()},
        **{f"opt_state.mu.{name}": -x for name, x in weights.items()},
        "step": np.array(step, np.int32),
    }


def orbax(chunks, **options):
    """Writes a step whose large leaves have that many chunks at each step."""

    def write(path, step):
        tree = stored.nested(arrays(step))
        size = 592 * 8 * 4 // chunks[step - 1]
        args = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=size), tree)
        args["params"]["prime"] = ocp.SaveArgs(chunk_byte_size=4 * 131)
        saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
        saver.save(path, args=ocp.args.PyTreeSave(tree, args))

    return write


def items(path, step):
    """The optimizer's state is an item of its own, which is copied as files."""
    tree = stored.nested(arrays(step))
    args = {k: ocp.args.PyTreeSave(tree[k]) for k in ("params", "opt_state")}
    saver = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
    saver.save(path, args=ocp.args.Composite(**args))


WRITERS = {
    "orbax": orbax([8, 8, 8]),
    "zarr3_resharded": orbax([16, 4, 8], use_zarr3=True),
    "no_ocdbt": orbax([8, 8, 8], use_ocdbt=False),
    "items": items,
    "one_chunk": lambda path, step: stored.orbax(path, {"w": np.full(3, step * 1.0)}),
    "levanter": lambda path, step: stored.levanter(path, arrays(step)),
    "hugging_face": lambda path, step: stored.hugging_face(path, arrays(step), 3),
    "file": lambda path, step: stored.file(P(f"{path}.safetensors"), arrays(step)),
}


def save(kind):
    for step in STEPS:
        WRITERS[kind](P.cwd() / kind / f"step-{step}", step)
    return kind


def loaded(folder, drop_in):
    """An output's arrays, as the format's own loader gives them."""
    (path,) = folder.iterdir() if drop_in else [folder]
    if (path / "params/_METADATA").exists():
        return {x: stored.read(path / x) for x in ("params", "opt_state")}
    return stored.read(path)


def slurm(rank):
    names = {"JOB_ID": 7, "STEP_NODELIST": "127.0.0.1", "NTASKS": 2}
    names |= {"PROCID": rank, "LOCALID": rank}
    return {f"SLURM_{name}": str(x) for name, x in names.items()}


class Case(commands.FolderTestCase):
    @contextlib.contextmanager
    def started(self, lines, variables=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with contextlib.ExitStack() as stack:
            children = []
            for rank, line in enumerate(lines):
                env = common.environment() | (variables(rank) if variables else {})
                child = subprocess.Popen(
                    [sys.executable, "-m", *line], env=env, **pipes
                )
                children.append(stack.enter_context(child))
                stack.callback(child.kill)
            yield children

    def work(self, count, tasks, status=0):
        """For each task, what each process returned and the warnings that it gave."""
        port, tasks = str(next(PORTS)), json.dumps(tasks)
        lines = [
            [worker.__name__, port, str(count), str(n), tasks] for n in range(count)
        ]
        with self.started(lines) as children:
            texts = [child.communicate(timeout=240) for child in children]
        for child, (_, err) in zip(children, texts, strict=True):
            self.assertEqual(child.returncode, status, err)
        rows = [
            [json.loads(x[2:]) for x in out.splitlines() if x.startswith("= ")]
            for out, _ in texts
        ]
        return list(zip(*rows, strict=True))


class Two(Case):
    COUNT = 2

    def test_every_format_and_storage_gives_the_bits_of_one_process(self):
        self.enter_context(mock.patch.object(_regions, "PIECE", worker.PIECE))
        servers, tasks = dict(bucket.fresh(x)[::-1] for x in bucket.SCHEMES), {}
        for kind, drop_in in itertools.product(map(save, WRITERS), (False, True)):
            run = oe.posthoc.load(kind)
            run.export(run.fit(last=3), f"alone/{kind}{drop_in}", drop_in=drop_in)
            for place in (".", *servers):
                if place in servers:
                    servers[place].upload(P(kind), f"{place}/{kind}")
                output = f"{place}/shared/{kind}{drop_in}"
                task = {"run": f"{place}/{kind}", "output": output, "drop_in": drop_in}
                tasks[place, kind, drop_in] = task
        tracked = f"{list(servers)[1]}/snapshots"
        *results, saved, exported = self.work(
            self.COUNT,
            [*tasks.values(), {"folder": tracked}, {"run": tracked, "output": "mean"}],
        )

        for (place, kind, drop_in), result in zip(tasks, results, strict=True):
            with self.subTest(place=place, kind=kind, drop_in=drop_in):
                read, said = zip(*result, strict=True)
                self.assertEqual(
                    [(type(x), y) for x, y in result], [(int, [])] * len(said), result
                )
                output = P("shared", f"{kind}{drop_in}")
                if place in servers:
                    output = servers[place].download(
                        f"{place}/{output}", place[:2] / output
                    )
                expected = loaded(P("alone", output.name), drop_in)
                common.assert_same_bits(loaded(output, drop_in), expected)
                if kind in ("orbax", "no_ocdbt"):  # The shares are within a chunk.
                    self.assertLess(max(read) - min(read), len(STEPS) * 74 * 8 * 4)

        exact = np.mean([arrays(n)["params.big"] for n in STEPS], 0, dtype=float)
        found = stored.read("shared/orbaxFalse")["params.big"]
        np.testing.assert_array_equal(found, exact.astype("f"))
        for name, chunks in {"big": [2, 8], "prime": [64]}.items():  # Within a piece.
            text = P(f"shared/no_ocdbtFalse/params.{name}/.zarray").read_text()
            self.assertEqual(json.loads(text)["chunks"], chunks)
        parts = [x.name for x in P("shared/orbaxFalse").glob("ocdbt.process_*")]
        self.assertLen(parts, self.COUNT)

        self.assertEqual(saved, ([None, []],) * self.COUNT)
        self.assertEqual(oe.posthoc.load(tracked).steps, [2, 3, 4], exported)
        mean = np.arange(400, dtype="f").reshape(8, 50) + 3
        np.testing.assert_equal(
            stored.read("mean"), {"rows": mean, "copies": mean, "scale": 3}
        )


class Four(Two):
    COUNT = 4


class Failures(Case):
    def test_all_fail_if_one_does_and_nothing_is_left(self):
        server, url = bucket.fresh("s3")
        save("orbax")
        save("hugging_face")
        save("file")
        for step in STEPS:
            w = np.full((8, 64), 1.0)
            w[-1, -1] = np.nan if step == 2 else 1
            stored.levanter(P.cwd() / f"nan/step-{step}", {"a": np.ones(999), "w": w})
        before = commands.files(P())
        cases = {
            "disk is full": {"trouble": "full"},
            "The disk is full": {"trouble": "full", "run": "hugging_face"},
            "is full": {"trouble": "full", "run": "file", "victim": 0},
            "see different checkpoints.* --step": {"trouble": "other window"},
            "does not see all that the others wrote": {"trouble": "lost part"},
            "step-2 has NaN or infinity in 'w'": {"run": "nan"},
            "`dtype` must be": {"dtype": "int8"},
        }
        tasks = [
            {"run": "orbax", "output": output, "drop_in": True} | task
            for task in cases.values()
            for output in ("new/out", f"{url}/out")
        ]
        results = self.work(2, tasks)
        for n, result in enumerate(results):
            for error, _ in result:
                self.assertRegex(
                    str(error), f"(Error|NotFinite): .*{list(cases)[n // 2]}"
                )
        self.assertEqual(
            results[0][0][0], "OSError: Process 1 failed: The disk is full."
        )
        self.assertEqual((commands.files(P()), server.under(url)), (before, {}))
        self.assertFalse(P("new").exists())

    def test_what_one_process_notices_reaches_process_0(self):
        for step in STEPS:
            other = np.random.default_rng(step).normal(size=(6, 6))
            stored.levanter(
                P.cwd() / f"run/step-{step}", {"a": np.ones(60), "w": other}
            )
        ((first, second),) = self.work(2, [{"run": "run", "output": "out"}])
        self.assertEqual((first[0], second[0]), (3 * 8 * 60, 3 * 8 * 36))
        self.assertRegex(first[1][0], "look like unrelated runs")

    def test_a_process_that_is_late_is_waited_for(self):
        task = {"run": save("one_chunk"), "output": "out", "trouble": "late"}
        (results,) = self.work(2, [task])
        self.assertEqual([type(read) for read, _ in results], [int, int], results)
        np.testing.assert_equal(stored.read("out"), {"w": np.full(3, 2.0)})

    def test_without_a_job(self):
        run = oe.posthoc.load(save("file"))
        with self.assertRaisesRegex(
            ValueError, "first call jax.distributed.initialize"
        ):
            run.export(run.fit(last=2), "out", distributed=True)


class Command(Case):
    def lines(self, *words, count=2):
        peers = f"--coordinator=127.0.0.1:{next(PORTS)}", f"--num_processes={count}"
        line = "optax_ema_ext", "average", "--last=3", "--distributed", *peers, *words
        return [[*line, f"--process_id={n}"] for n in range(count)]

    def ends(self, lines, variables=None):
        with self.started(lines, variables) as children:
            return [(*x.communicate(timeout=120), x.returncode) for x in children]

    def test_slurm_s_variables_are_enough_and_process_0_reports(self):
        line = "optax_ema_ext", "average", save("one_chunk"), "--last=3", "--output=out"
        first, second = self.ends([[*line, "--distributed"]] * 2, slurm)
        self.assertEqual((first[1:], second[1:]), (("", 0), ("", 0)))
        self.assertIn("Wrote", first[0])
        self.assertNotIn("Wrote", second[0])
        np.testing.assert_equal(stored.read("out"), {"w": np.full(3, 2.0)})

    def test_a_job_in_the_same_allocation_survives(self):
        address = "127.0.0.1:61447"  # JAX's own choice for Slurm's job 7.
        line = (
            "optax_ema_ext",
            "average",
            save("one_chunk"),
            "--last=3",
            "--distributed",
        )

        def exported(rank):  # As a job's script may set it for the trainer.
            return slurm(rank) | {"JAX_COORDINATOR_ADDRESS": address}

        with self.started([[bystander.__name__]] * 2, slurm) as job:
            commands.wait_for(lambda: len(list(P().glob("started-*"))) == 2)
            by_default = self.ends([[*line, "--output=out"]] * 2, exported)
            at_its_port = self.ends(
                [[*line, "--output=other", f"--coordinator={address}"]] * 2, slurm
            )
            P("end").touch()
            ends = [
                (*child.communicate(timeout=120), child.returncode) for child in job
            ]
        for out, err, status in ends:
            self.assertEqual((out.splitlines()[-1], status), ("The job has 2", 0), err)
        self.assertEqual([status for *_, status in by_default], [0, 0])
        np.testing.assert_equal(stored.read("out"), {"w": np.full(3, 2.0)})
        self.assertRegex(at_its_port[0][1], r"\A.*cannot listen on port 61447.*\n\Z")
        self.assertRegex(at_its_port[1][1], r"\A.*is in use by another job.*\n\Z")
        self.assertFalse(P("other").exists())

    def test_under_open_mpi_5_the_coordinator_is_enough(self):
        def mpi(rank):
            return {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": str(rank)}

        line = "optax_ema_ext", "average", save("one_chunk"), "--last=3", "--output=out"
        flags = "--distributed", f"--coordinator=127.0.0.1:{next(PORTS)}"
        self.ends([[*line, *flags]] * 2, mpi)
        np.testing.assert_equal(stored.read("out"), {"w": np.full(3, 2.0)})

    def test_process_0_names_a_run_that_another_cannot_open(self):
        lines = self.lines("--output=out")
        first, second = self.ends([[*lines[0], save("file")], [*lines[1], "typo"]])
        self.assertRegex(first[1], r"\Aoptax-ema: Process 1 failed: .*typo.*\n\Z")
        self.assertEqual((first[2], second[2], os.listdir()), (1, 1, ["file"]))

    @parameterized.parameters(
        (1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGTERM)
    )
    def test_the_others_end_if_one_is_killed(self, victim, number):
        server, url = bucket.fresh()
        server.upload(P(save("orbax")), f"{url}/run")
        before, is_writing = server.under(f"{url}/run"), threading.Event()

        def fault(method, path):
            if url[5:] in path and "ocdbt.process_" in path:
                is_writing.set()
                server.latency = 1

        server.fault = fault
        lines = self.lines(f"{url}/run", f"--output={url}/out", count=3)
        with self.started(lines) as children:
            self.assertTrue(is_writing.wait(120))
            children[victim].send_signal(number)
            errors = [child.communicate(timeout=120)[1] for child in children]
        server.reset()
        self.assertNotIn(0, [child.returncode for child in children])
        if victim:
            self.assertIn("optax-ema: Another process has ended", errors[0])
        self.assertEqual(server.under(f"{url}/run"), before)
        with self.assertRaises((ValueError, FileNotFoundError)):
            oe.posthoc.load(f"{url}/out").reconstruct(last=1)
        self.assertNotIn("_METADATA", server.under(f"{url}/out"))

    def test_flags_that_do_not_fit(self):
        run = save("file")
        for subcommand in ("info", "search", "follow", "extract"):
            status, _, err = commands.command(subcommand, run, "--distributed")
            self.assertEqual(status, 2)
            self.assertIn(f"{subcommand} does not take --distributed", err)
        self.assert_fails("--process_id goes with --distributed", run, "--process_id=0")
        self.assert_fails(
            "HOST:PORT", run, "--last=2", "--distributed", "--coordinator=a"
        )
        with socket.create_server(("127.0.0.1", 29400)):
            flags = "--distributed", "--coordinator=127.0.0.1:29400", "--process_id=0"
            self.assert_fails("is not enough here", run, "--last=2", *flags)
            flags += ("--num_processes=2",)
            self.assert_fails("cannot listen.* another port", run, "--last=2", *flags)
        line = "optax_ema_ext", "average", run, "--last=2", "--output=out"
        ((_, err, status),) = self.ends([[*line, "--distributed"]])
        self.assertRegex(err, r"\A.*--coordinator.*--num_processes.*--process_id.*\n\Z")
        self.assertEqual(status, 1)


if __name__ == "__main__":
    absltest.main()
