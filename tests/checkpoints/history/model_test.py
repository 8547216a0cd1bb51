"""A few seeds of the simulation. `make simulation` runs thousands."""

from absl.testing import absltest, parameterized

from tests import common
from tests.checkpoints.history import simulation

KINDS = ["hugging_face", "orbax"]


class ModelTest(common.TestCase):
    @parameterized.product(kind=KINDS, seed=list(range(12)))
    def test_on_a_disk(self, kind, seed):
        simulation.play("local", kind, seed)

    @parameterized.product(where=["gs", "s3"], kind=KINDS)
    def test_in_a_bucket(self, where, kind):
        simulation.play(where, kind, seed=3)


if __name__ == "__main__":
    absltest.main()
