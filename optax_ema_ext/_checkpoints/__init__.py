"""Checkpoint files. Data flows one way: path, checkpoint, plan, sink.

These folders make one average:

- `storage` reaches files, buckets and the other processes of a job.
- `stored` has the types that describe a checkpoint and an output.
- `formats` reads and writes each format.
- `rules` finds checkpoints, says which leaves are weights, and checks that they agree.
- `runs` fits a target to the steps of a run, and makes the plan for that fit.
- `engine` computes the weighted sums of a plan.
- `outputs` puts a result into a user's tree, or publishes it as a checkpoint.

These folders build on them:

- `snapshots` saves the tracker's averages during training.
- `history` keeps means of the checkpoints that the trainer deletes.
- `search` looks for the average that scores best.
- `following` keeps a history and searches it while the run trains.

`_opening` turns what a user points at into a run, `_vocabulary` holds the lists of
names that the rules and formats use, and `_installation` checks the environment. A
plain average of Orbax or safetensors checkpoints, in one process, does not import JAX.
"""

from optax_ema_ext._checkpoints import _installation

_installation.check_reading()
