"""`Team`, with a thread for each process and a barrier in place of JAX."""

import concurrent.futures
import threading
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from optax_ema_ext._checkpoints.storage import _team
from tests import common

COUNT = 3


def member(index):
    team = _team.Team()
    team.index, team.count = index, COUNT
    return team


class TeamTest(common.TestCase):
    def in_all(self, program):
        """What `program(team)` returns or raises in each member."""
        barrier, rows, local = (
            threading.Barrier(COUNT, timeout=60),
            {},
            threading.local(),
        )

        def allgather(row):
            rows[local.index] = row
            barrier.wait()
            gathered = np.stack([rows[index] for index in range(COUNT)])
            barrier.wait()
            return gathered

        def run(index):
            local.index = index
            try:
                return program(member(index))
            except Exception as error:
                return error

        with (
            mock.patch.multiple(
                _team, _allgather=allgather, _meet=barrier.wait, _ROUND=0.01
            ),
            concurrent.futures.ThreadPoolExecutor(COUNT) as pool,
        ):
            return list(pool.map(run, range(COUNT)))

    def test_all_get_values_of_any_length(self):
        results = self.in_all(lambda team: team.gather("é" * 400 * team.index))
        self.assertEqual(results, [["", "é" * 400, "é" * 800]] * COUNT)

    def test_each_gets_its_own_result(self):
        self.assertEqual(
            self.in_all(lambda x: x.everywhere(lambda: x.index)), [0, 1, 2]
        )

    def test_only_the_first_works_and_all_get_its_result(self):
        workers = []
        results = self.in_all(lambda x: x.first(lambda: workers.append(x.index) or "a"))
        self.assertEqual((workers, results), ([0], ["a"] * COUNT))

    @parameterized.parameters(OSError, ValueError)
    def test_a_failure_stops_the_work_of_its_peers(self, kind):
        were_stopped = []

        def work(team):
            if team.index == 1:
                raise kind("No room.")
            were_stopped.append(team.stop.wait(20))
            team.check()

        errors = self.in_all(lambda team: team.everywhere(lambda: work(team)))
        self.assertEqual(were_stopped, [True, True])
        self.assertEqual(set(map(type, errors)), {kind})
        told = "Process 1 failed: No room."
        self.assertEqual(list(map(str, errors)), [told, "No room.", told])

    def test_a_stop_without_a_failure_reaches_all(self):
        def work(team):
            if team.index == 2:
                team.alone().stop.set()
            return team.stop.wait(20)

        self.assertEqual(
            self.in_all(lambda x: x.everywhere(lambda: work(x))), [True] * COUNT
        )

    @parameterized.parameters(range(5))
    def test_shares_are_whole_apart_and_even(self, seed):
        sizes = dict(
            enumerate(np.random.default_rng(seed).integers(1, 99, 20).tolist())
        )
        shares = [member(index).share(sizes) for index in range(COUNT)]
        self.assertCountEqual([item for share in shares for item in share], sizes)
        loads = [sum(sizes[item] for item in share) for share in shares]
        self.assertLessEqual(max(loads) - min(loads), max(sizes.values()))


if __name__ == "__main__":
    absltest.main()
