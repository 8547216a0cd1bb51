"""Checkpoint files. Data flows one way: path, checkpoint, plan, sink.

`inputs` finds checkpoints, `formats` reads and writes them, `engine` computes sums, and
`outputs` takes the results. The modules beside those folders are what they share. Only
a result in a user's tree, or an agreement between processes, imports JAX.
"""

from optax_ema_ext._checkpoints import _installation

_installation.check_reading()
