"""The state under donation, abstract evaluation and optax's tree tools."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, features
from tests.common import half, with_sgd
from tests.features import ocp


def donating(tx):
    step = functools.partial(common.climb, tx, steps=1)
    return jax.jit(
        lambda state, params: step(params, state=state), donate_argnums=(0, 1)
    )


class StateTest(common.TestCase):
    @parameterized.parameters(False, True)
    def test_init_and_reset_share_no_buffer(self, jit):
        wrap = jax.jit if jit else lambda fn: fn
        tx, params = with_sgd(half(), oe.swa(name="mean")), {"w": jnp.zeros(2)}
        state, params = donating(tx)(wrap(tx.init)(params), params)
        state, params = donating(tx)(wrap(oe.reset_ema)(state, params), params)
        np.testing.assert_array_equal(oe.get_ema(state)["w"], 1.5)

    @parameterized.parameters(False, True)
    def test_what_was_read_survives_a_donated_step(self, jit):
        def read(state, params):
            return oe.get_ema(state, params), oe.get_ema(state), oe.ema_info(state)

        tx, params = with_sgd(half(mask="w")), {"w": jnp.zeros(()), "b": jnp.zeros(())}
        state, params = common.climb(tx, params, 1)
        found = (jax.jit(read) if jit else read)(state, params)
        donating(tx)(state, params)
        self.assertTrue(params["b"].is_deleted())
        self.assertEqual(found, ({"w": 0.5, "b": 1}, {"w": 0.5, "b": None}, (1, 0.5)))

    def test_optax_tree_get_still_finds_other_fields(self):
        tx = optax.chain(optax.adam(0.1), optax.ema(0.5, debias=False), half())
        state = common.climb(tx, jnp.zeros(()), 3)[0]
        self.assertIs(optax.tree_utils.tree_get(state, "ema"), state[1].ema)
        self.assertEqual(optax.tree_utils.tree_get((state[0], state[2]), "count"), 3)

    @parameterized.parameters(2**31 - 4, 2**32 - 4)
    def test_averaging_goes_on_where_the_counter_would_overflow(self, step):
        for tx in (half(every=2), oe.ema_params(oe.schedules.ramp(0.5), every=2)):
            state = tx.init(jnp.zeros(()))._replace(
                ema_step=jnp.uint32(step), ema_total=jnp.float32(-1e6)
            )
            for _ in range(8):
                state = tx.update(None, state, jnp.ones(()))[1]
            np.testing.assert_allclose(oe.get_ema(state), 1 - 0.5**8, rtol=1e-6)

    @parameterized.parameters(
        [None], ["w"], [{"w": True, "b": False}], [lambda p: {"w": True, "b": False}]
    )
    def test_placeholders_and_shapes_are_enough_for_init(self, mask):
        tx, params = half(mask=mask), {"w": jnp.ones(3), "b": jnp.ones(2)}
        state = optax.tree_map_params(tx, lambda x: 3 * x, tx.init(params))
        np.testing.assert_array_equal(oe.get_ema(state)["w"], 3)
        shapes = jax.eval_shape(tx.init, jax.eval_shape(lambda: params))
        self.assertEqual(shapes, jax.eval_shape(lambda: state))

    @parameterized.parameters((None, 4), (jnp.bfloat16, 2))
    def test_only_selected_floats_take_storage(self, dtype, size):
        params = {
            "w": jnp.ones(1000, jnp.bfloat16),
            "frozen": jnp.ones(1000),
            "other": [
                jnp.arange(9),
                jnp.bool(True),
                jax.random.key(0),
                "text",
                0.5,
                len,
            ],
        }
        state = half(mask=("w", "other"), accumulator_dtype=dtype).init(params)
        self.assertEqual(
            sum(x.nbytes for x in jax.tree.leaves(state)), 1000 * size + 20
        )
        found = oe.get_ema(state, params)["other"]
        common.assert_same_bits(found[:3], params["other"][:3])
        self.assertEqual(found[3:], params["other"][3:])

    def test_weights_that_are_not_arrays_are_refused_by_path(self):
        class Tensor:
            shape, dtype, ndim = (2,), "torch.float32", 1

        params = {"w": jnp.ones(2), "other": {"t": Tensor()}}
        for mask in (None, "**", lambda path, leaf: leaf.ndim > 0):
            with self.assertRaisesRegex(TypeError, "'other/t' is a Tensor.*`mask`"):
                half(mask=mask).init(params)
        self.assertIsNone(oe.get_ema(half(mask="w").init(params))["other"]["t"])

    def test_keys_that_are_spelled_alike_are_refused(self):
        params = collections.OrderedDict({0: jnp.zeros(2), "0": jnp.ones(2)})
        for use in (half().init, oe.label_tree):
            self.assertRaisesRegex(ValueError, "same as strings", use, params)

    @parameterized.parameters([None], ["**"], [("w", "b")], [{"w": True, "b": True}])
    def test_a_wider_mask_is_an_error(self, mask):
        params = {"w": jnp.ones(2), "b": jnp.ones(2)}
        with self.assertRaisesRegex(ValueError, "no average for 'b'.*set_ema"):
            half(mask=mask).update(None, half(mask="w").init(params), params)

    def test_a_python_number_may_become_an_array(self):
        tx, params = half(), {"w": jnp.ones(2), "scale": 1.0}
        state = jax.jit(tx.update)(None, tx.init(params), params)[1]
        self.assertIsNone(oe.get_ema(state)["scale"])

    def test_a_checkpoint_that_was_saved_while_swapped_is_named(self):
        features.require(features.FILES)
        state, params = common.climb(common.with_sgd(half()), {"w": jnp.zeros(2)}, 2)
        state, params = oe.swap_ema(state, params)
        path = self.folder() / "a"
        ocp.PyTreeCheckpointer().save(path, {"params": params, "opt_state": state})
        with self.assertWarnsRegex(UserWarning, "with an average swapped in"):
            oe.posthoc.load(path)

    def test_weights_may_have_the_names_of_fields(self):
        names = "ema_parked", "ema_step", "posthoc_step"
        params = {name: jnp.zeros(()) for name in names}
        tx = optax.chain(optax.sgd(1.0, momentum=0.0), half(), oe.posthoc.track())
        state, params = common.climb(tx, params, 2)
        expected = dict.fromkeys(names, 1.25)
        self.assertEqual(oe.get_ema(state, params), expected)
        self.assertEqual(oe.get_ema(self.through_orbax(state), params), expected)
        features.require(features.WRITING)
        with oe.posthoc.SnapshotWriter(folder := self.folder()) as writer:
            writer.save(state, params)
        self.assertEqual(oe.posthoc.load(folder).reconstruct(last=1), params)

    def test_the_mask_is_evaluated_once(self):
        calls = []
        tx = half(mask=lambda params: calls.append(1) or True)
        common.climb(tx, jnp.zeros(2), 3)
        self.assertLen(calls, 1)

    def test_values_pass_through_a_chain_or_groups_of_averagers(self):
        start, values = ({"a": jnp.float32(x), "b": jnp.float32(x)} for x in (0, 2))
        tx = optax.chain(half(), oe.swa(name="mean"))
        updates, state = tx.update(None, tx.init(start), values)
        self.assertIsNone(updates)
        self.assertEqual(oe.get_ema(state), {"a": 1, "b": 1})
        self.assertEqual(oe.get_ema(state, name="mean"), values)
        tx = optax.multi_transform({"a": half(), "b": oe.swa()}, oe.label_tree(start))
        state = tx.update(start, tx.init(start), values)[1]
        self.assertEqual(oe.get_ema(state), {"a": 1, "b": 2})


if __name__ == "__main__":
    absltest.main()
