"""An older Orbax writes a run, restores our outputs, and resumes in one.

    python -m tests.old_orbax path/to/optax-ema

It runs in an environment that has that Orbax, and need not have this package.
"""

import pathlib
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from tests import loopback


def items(step, weight):
    params = {
        "w": jnp.full((4, 3), weight, jnp.bfloat16),
        "b": jnp.full(3, weight - 150.0),
    }
    moments = {
        "count": jnp.int32(step),
        "mu": jax.tree.map(lambda x: jnp.full_like(x, step), params),
    }
    state = {
        "step": step,
        "opt_state": [moments, None],
        "key": jax.random.PRNGKey(step),
    }
    return {"params": params, "train_state": state}


def save(folder, *steps):
    with ocp.CheckpointManager(folder, metadata={"name": "run"}) as manager:
        for step in steps:
            trees = {k: ocp.args.StandardSave(x) for k, x in items(step, step).items()}
            manager.save(
                step, args=ocp.args.Composite(**trees, data=ocp.args.JsonSave([step]))
            )


def assert_equal(found, expected):
    def plain(x):
        is_key = jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x, float)

    np.testing.assert_equal(*(jax.tree.map(plain, x) for x in (found, expected)))


def assert_run(folder, step, weight):
    with ocp.CheckpointManager(folder) as manager:
        assert manager.all_steps() == [step], manager.all_steps()
        trees = {k: ocp.args.StandardRestore(x) for k, x in items(0, 0).items()}
        found = manager.restore(
            step, args=ocp.args.Composite(**trees, data=ocp.args.JsonRestore())
        )
    assert_equal(dict(found), items(step, weight) | {"data": [step]})


def main(command, folder):
    def average(run, output, *flags, count=0):
        line = [command, "average", folder / run, f"--output={folder / output}", *flags]
        if count:
            peers = "--coordinator=127.0.0.1:29500", f"--num_processes={count}"
            line += ["--distributed", *peers]
            line = loopback.command(
                [[*line, f"--process_id={n}"] for n in range(count)]
            )
        result = subprocess.run(line, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return folder / output

    save(folder / "run", 100, 200)
    expected = items(200, 150)
    del expected["train_state"]["opt_state"]
    plain = average("run", "plain", "--last=2")
    assert_equal(ocp.PyTreeCheckpointer().restore(plain), expected)
    assert_equal(ocp.StandardCheckpointer().restore(plain, expected), expected)
    assert_run(average("run", "resumed", "--last=2", "--drop_in"), 200, 150)
    save(folder / "resumed", 250, 350)
    assert_run(average("resumed", "again", "--last=3", "--drop_in"), 350, 250)
    for count in (2, 4):
        plain = average("run", f"plain{count}", "--last=2", count=count)
        assert_equal(ocp.StandardCheckpointer().restore(plain, expected), expected)
        whole = average("run", f"whole{count}", "--last=2", "--drop_in", count=count)
        assert_run(whole, 200, 150)
    typed = {"w": jnp.ones(2), "key": jax.random.key(1)}
    ocp.PyTreeCheckpointer().save(folder / "typed", typed)
    assert_equal(
        ocp.PyTreeCheckpointer().restore(average("typed", "key", "--last=1")), typed
    )
    print(f"Orbax {ocp.__version__} restores our outputs, and resumes in one.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1], pathlib.Path(name))
