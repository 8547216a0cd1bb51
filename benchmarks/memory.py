"""The memory that an export needs beyond the imports, for a run of one huge leaf.

    python -m benchmarks.memory    # It needs 45 GB of disk.

Each case is the mean of 3 float32 Orbax checkpoints, with the default budget.
"""

import pathlib
import tempfile

from benchmarks import measuring

MB = 2**20
# The bytes of the leaf and of each chunk, and whether Adam's moments are copied too.
CASES = {
    "1 GB in 32 MB chunks": (1024 * MB, 32 * MB, False),
    "10 GB in 32 MB chunks": (10240 * MB, 32 * MB, False),
    "1 GB in one chunk": (1024 * MB, 1024 * MB, False),
    "1 GB in 32 MB chunks, with Adam's state": (1024 * MB, 32 * MB, True),
    "1 GB in 4 MB chunks, with Adam's state": (1024 * MB, 4 * MB, True),
}


def prepare(folder, size, chunk, with_optimizer):
    import jax
    import numpy as np
    import orbax.checkpoint as ocp

    handler = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    ocp.type_handlers.register_type_handler(np.ndarray, handler, override=True)
    # The rows repeat, but too far apart for the compressor to notice.
    row = np.random.default_rng(0).standard_normal(2 * MB, np.float32)
    with ocp.CheckpointManager(folder) as manager:
        for step in range(3):
            w = np.broadcast_to(
                row + np.float32(step / 100), (size // row.nbytes, row.size)
            )
            tree = {"params": w}
            if with_optimizer:
                tree["opt_state"] = {"mu": w, "nu": w} if step == 2 else {}
            args = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk), tree)
            manager.save(step, args=ocp.args.PyTreeSave(tree, save_args=args))
            manager.wait_until_finished()


def export(folder, output, options):
    from optax_ema_ext import posthoc

    def call():
        run = posthoc.load(folder)
        run.export(run.fit(last=3), output, **options)

    return measuring.call(call)


def main():
    for title, (size, chunk, with_optimizer) in CASES.items():
        with tempfile.TemporaryDirectory() as name:
            folder = pathlib.Path(name)
            measuring.fresh(prepare, folder / "run", size, chunk, with_optimizer)
            forms = [{"drop_in": True, "optimizer": x} for x in (False, True)]
            for n, options in enumerate(forms if with_optimizer else [{}]):
                seconds, peak, _ = measuring.fresh(
                    export, folder / "run", folder / f"{n}", options
                )
                print(
                    f"{title:<42}{peak / 1e6:5.0f} MB{seconds:7.1f} s  {options or ''}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
