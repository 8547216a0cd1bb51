"""The cached property that threads share."""

import threading
import time

from absl.testing import absltest

from optax_ema_ext._checkpoints.storage import _concurrency


class Lazy:
    def __init__(self, compute):
        self.compute = compute

    @_concurrency.once
    def value(self):
        return self.compute()


class OnceTest(absltest.TestCase):
    def test_threads_compute_one_objects_value_once(self):
        calls = []

        def compute():
            calls.append(None)
            time.sleep(0.02)
            return len(calls)

        found = _concurrency.each(lambda x: x.value, [Lazy(compute)] * 8)
        self.assertEqual((found, len(calls)), ([1] * 8, 1))

    def test_different_objects_do_not_wait_for_each_other(self):
        barrier = threading.Barrier(4, timeout=60)
        objects = [Lazy(barrier.wait) for _ in range(4)]
        self.assertCountEqual(_concurrency.each(lambda x: x.value, objects), range(4))

    def test_a_failure_is_not_cached(self):
        divisors = [2, 0]
        lazy = Lazy(lambda: 1 / divisors.pop())
        self.assertRaises(ZeroDivisionError, lambda: lazy.value)
        self.assertEqual(lazy.value, 0.5)


if __name__ == "__main__":
    absltest.main()
