"""The hash of weights depends on their values alone."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.history import _hashing, _stamps
from optax_ema_ext._checkpoints.stored import _regions
from optax_ema_ext._checkpoints.stored._leaves import Spec
from tests import common, stored


def hash_of(array, piece=None):
    hasher = _hashing.Hasher({("w",): Spec(array.shape, array.dtype)})
    for box in _regions.tiles(_regions.whole(array.shape), piece or array.shape):
        hasher.write(("w",), box, np.asarray(array[_regions.slices(box)]))
    return hasher.result()


class HashingTest(common.TestCase):
    @parameterized.parameters(range(16))
    def test_any_pieces_give_the_formula(self, seed):
        rng = np.random.default_rng(seed)
        shape = tuple(map(int, rng.integers(1, 7, seed % 4)))
        dtype = [np.float32, jnp.bfloat16, np.float64, np.complex64][seed // 4]
        array = np.asarray(rng.normal(size=shape)).astype(dtype)
        wide = array.astype(np.float32) if array.itemsize < 4 else array
        words = wide.reshape(-1).view(np.uint32).tolist()
        total = sum(x * 0x9E3779B97F4A7C15**n for n, x in enumerate(words)) % 2**64
        piece = tuple(int(rng.integers(1, n + 1)) for n in shape)
        self.assertEndsWith(hash_of(array, piece), _stamps.digest([total]))

    def test_an_order_a_sign_or_one_bit_changes_it(self):
        array = np.arange(1.0, 17).reshape(4, 4)
        nudged = array.copy()
        nudged[2, 1] = np.nextafter(nudged[2, 1], 99)
        variants = array, array.T, array[::-1], -array, nudged
        self.assertLen({hash_of(x) for x in variants}, len(variants))

    def test_every_format_gives_the_same(self):
        folder, hashes = self.folder(), set()
        weights = {"a.w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(2)}
        for kind in stored.FORMATS:
            (path,) = stored.run(folder / kind, kind, {1: weights})
            hashes.add(_hashing.of(oe.posthoc.load(path)._points[0]))
        self.assertLen(hashes, 1)


if __name__ == "__main__":
    absltest.main()
