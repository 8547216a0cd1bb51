"""Arrays as NumPy saves them, with `np.load` as the reference."""

import pathlib

import numpy as np
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import commands, common

LARGE = np.random.default_rng(0).random((301, 500), "f")  # It takes several reads.


class NpzTest(commands.FolderTestCase):
    @parameterized.parameters(np.savez, np.savez_compressed)
    def test_every_layout_of_an_array(self, save):
        save(
            "x.npz",
            large=LARGE,
            fortran=LARGE.T,
            big_endian=LARGE[:2].astype(">f4"),
            empty=np.zeros((0, 3), "f"),
            scalar=np.int32(7),
            text=np.array("größe", ">U5"),
        )
        found = oe.posthoc.load("x.npz").reconstruct(last=1)
        with np.load("x.npz") as expected:
            np.testing.assert_equal(found, dict(expected))

    @common.named(
        a_value=(LARGE[200].tobytes(), LARGE[201].tobytes()),
        a_smaller_shape=(b"(301, 500)", b"(101, 500)"),
        a_larger_shape=(b"(301, 500)", b"(901, 500)"),
    )
    def test_changed_bytes_are_damage(self, old, new):
        np.savez(path := pathlib.Path("x.npz"), w=LARGE)
        path.write_bytes(path.read_bytes().replace(old, new))
        self.assert_fails("x.npz is damaged: 'w'", "x.npz", "--last=1")

    @parameterized.parameters((6, 128), (8, 1), (10, 64))
    def test_a_flipped_bit_in_the_zip_files_directory(self, offset, bit):
        np.savez(path := pathlib.Path("x.npz"), w=LARGE[0])
        data = bytearray(path.read_bytes())
        data[data.index(b"PK\x01\x02") + offset] ^= bit
        path.write_bytes(data)
        self.assert_fails("x.npz is damaged", "x.npz", "--last=1")


if __name__ == "__main__":
    absltest.main()
