"""Selectors on large and tangled models. Work is counted, and never timed."""

import itertools
import re
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from optax_ema_ext._tree import _paths
from optax_ema_ext._util import _globs, _keys
from tests import common, features
from tests.features import nnx


def as_regex(glob):
    """What a glob means, in a form that is simple and slow."""
    pattern = ""
    for segment in glob.split("/"):
        inner = re.escape(segment).replace(r"\*\*", ".*").replace(r"\*", "[^/]*")
        pattern += "(?:[^/]*/)*" if segment == "**" else f"{inner}/"
    return pattern


def selected(params, selector):
    labels = oe.label_tree(params, {selector: True}, default=False)
    return {"/".join(key) for key, flag in _paths.by_key(labels).items() if flag}


def tangle(count):
    """Modules that all refer to each other."""
    parts = {f"m{n}": nnx.Linear(1, 1, rngs=nnx.Rngs(0)) for n in range(count)}
    for (_, a), (name, b) in itertools.permutations(parts.items(), 2):
        setattr(a, name, b)
    return nnx.Dict(**parts, apart=nnx.Linear(1, 1, rngs=nnx.Rngs(0)))


class GlobsTest(common.TestCase):
    def work(self, call):
        real = _globs.Glob._skipping
        with mock.patch.object(_globs.Glob, "_skipping", autospec=True) as spy:
            spy.side_effect = real
            call()
        return spy.call_count

    @parameterized.parameters(range(3))
    def test_random_globs_mean_what_their_regex_does(self, seed):
        rng = np.random.default_rng(seed)
        names = ["a", "b", "ab", "a/b", "b.a"]
        keys = list(itertools.product(names, names[:4], names[:3]))
        params = _keys.nest(dict.fromkeys(keys, np.ones(1, "f")))
        paths = set(map("/".join, keys))
        parts = ["a", "b", "ab", "*", "**", "**", "a*", "*b", "a**", "**b", "b.a"]
        for _ in range(100):
            glob = "/".join(rng.choice(parts, rng.integers(1, 5)))
            expected = {x for x in paths if re.match(as_regex(glob), f"{x}/")}
            test = _globs.Glob(glob).matches
            self.assertEqual({"/".join(k) for k in keys if test(k)}, expected, glob)
            if expected:
                self.assertEqual(selected(params, glob), expected, glob)

    @parameterized.parameters("blocks/layer_{:04}", "**/layer_{:04}/kernel")
    def test_a_rule_for_each_layer_takes_linear_work(self, rule):
        def label(count):
            layers = {f"layer_{n:04}": {"kernel": np.ones(1)} for n in range(count)}
            rules = {rule.format(n): n for n in range(count)}
            labels = oe.label_tree({"blocks": layers}, rules)
            self.assertEqual(
                [x["kernel"] for x in labels["blocks"].values()], [*range(count)]
            )

        self.assertEqual(
            self.work(lambda: label(200)), 10 * self.work(lambda: label(20))
        )

    def test_many_double_stars(self):
        params = _keys.nest({("a",) * 40: jnp.ones(1), ("b",): jnp.ones(1)})
        glob = "**/" * 30 + "b"
        self.assertEqual(selected(params, glob), {"b"})
        self.assertEqual(common.size(oe.get_ema(oe.swa(mask=glob).init(params))), 1)

    def test_modules_that_all_refer_to_each_other(self):
        features.require(features.NNX)
        model = tangle(12)
        self.assertLen(selected(model, "m7/m3/m9/bias"), 1)
        self.assertLen(selected(model, "m7"), 24)
        self.assertLen(selected(model, nnx.Param), 26)
        self.assertLen(selected(tangle(5), re.compile("^m4/m2/m3/bias")), 1)

    def test_a_regex_over_too_many_paths_is_refused(self):
        features.require(features.NNX)
        model = tangle(12)
        with (
            mock.patch("optax_ema_ext._tree._index._MOST_PATHS", 1000),
            self.assertRaisesRegex(ValueError, "too many.*Use a glob"),
        ):
            selected(model, re.compile("bias"))

    def test_a_label_may_be_any_object_but_a_dict(self):
        features.require(features.NNX, features.MUON)
        model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        numbers = optax.contrib.MuonDimensionNumbers(0, 1)
        labels = oe.label_tree(model, {"kernel": numbers, "bias": None})
        self.assertEqual((labels["kernel"], labels["bias"]), (numbers, None))
        table = oe.label_table(model, labels)
        self.assertRegex(table, r"bias +\(3,\) +Adam\nkernel .*Muon \(in 0; out 1\)")
        with self.assertRaisesRegex(TypeError, "anything but a dict"):
            oe.label_tree(model, {nnx.Param: {"rate": 1}})


if __name__ == "__main__":
    absltest.main()
