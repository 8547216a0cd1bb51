"""What is called damage, and what is not."""

import pathlib

import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

from optax_ema_ext._checkpoints import formats
from optax_ema_ext._checkpoints.storage import _storage
from tests import commands, common, stored

P = pathlib.Path


class DamageTest(commands.FolderTestCase):
    @parameterized.product(
        is_an_item=[False, True], use_zarr3=[False, True], size=[9, 2**20 + 1]
    )
    def test_a_truncated_chunk_of_the_optimizers_state(
        self, is_an_item, use_zarr3, size
    ):
        """An export copies those chunks, and without OCDBT nothing has their length."""
        params = {"w": np.random.default_rng(0).random(size, "f")}
        adam = optax.ScaleByAdamState(np.int32(1), params, params)
        trees = {"state": {"params": params, "opt_state": adam}}
        trees = trees["state"] if is_an_item else trees
        for name, tree in trees.items():
            handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=use_zarr3)
            ocp.Checkpointer(handler).save(P.cwd() / "run/step-1" / name, tree)
        chunk = next(P("run").glob("*/*/*nu.w/" + ("c/0" if use_zarr3 else "0")))
        chunk.write_bytes(chunk.read_bytes()[: chunk.stat().st_size // 2])
        self.assert_fails("step-1 is damaged", "run", "--last=1", "--drop_in")

    @common.named(
        bad_request="Bad Request [http_response_code='400']",
        credentials="INTERNAL: Failed to resolve credentials",
        region="FAILED_PRECONDITION: Error opening: bucket has no valid region",
        token="UNKNOWN: Unexpected content of the JSON credentials file",
        connection="DATA_LOSS: CURL error [curl_code='18']",
        disk="FAILED_PRECONDITION: Expected a read [os_error_code='5']",
    )
    def test_a_stores_passing_failure_is_not_damage(self, message):
        path = stored.file(P.cwd() / "a.safetensors", stored.level(1))
        checkpoint = formats.identify(_storage.look_up(_storage.locate(path)))
        with (
            self.assertRaisesRegex(OSError, "check the storage and try again"),
            checkpoint.reading("an array"),
        ):
            raise ValueError(message)


if __name__ == "__main__":
    absltest.main()
