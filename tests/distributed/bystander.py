"""A process of a job that JAX finds by Slurm's variables, and that runs until "end"."""

import os
import time

import jax
import numpy as np
from jax.experimental import multihost_utils

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize()
    multihost_utils.process_allgather(np.int32(0))
    os.mkdir(f"started-{jax.process_index()}")
    while not os.path.exists("end"):
        time.sleep(0.1)
    print("The job has", multihost_utils.process_allgather(np.int32(1)).sum())
