"""Runs commands side by side in a network namespace that has only loopback.

gloo, which links JAX's processes on CPU, would otherwise pick an outside interface.
"""

import fcntl
import json
import shutil
import socket
import struct
import subprocess
import sys

ISOLATE = ["unshare", "--map-root-user", "--net"]


def is_available():
    return shutil.which("unshare") and not subprocess.call([*ISOLATE, "true"])


def command(commands):
    """One command that runs all of `commands`, and exits with the worst status."""
    return [*ISOLATE, sys.executable, __file__, json.dumps(commands, default=str)]


def main(commands):
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))]:
        sys.exit("Run this under `unshare -rn`, so that gloo stays on loopback.")
    with socket.socket() as handle:  # `ip link set lo up`
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x49))
    workers = [subprocess.Popen(line) for line in commands]
    try:
        codes = [worker.wait(timeout=900) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    sys.exit(max(128 - code if code < 0 else code for code in codes))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
