"""Runs other libraries' averagers and records their outputs for peers_test.py.

    python tests/record_peers.py {objax,tensorflow,torch,keras}

Each needs an environment of its own; `make peers` builds them and runs this.
"""

import importlib.metadata
import importlib.util
import itertools
import json
import os
import pathlib
import sys

import numpy as np

STEPS = 130  # Past ema-pytorch's default delay.
WALK = np.random.default_rng(0).integers(-64, 65, (STEPS + 1, 2)).cumsum(0) / 256
WALK = np.float32(1 + WALK)  # Multiples of 1/256, so that SGD lands on them exactly.


def load(package, path):
    """Imports one file of a package whose other dependencies are not installed."""
    file = importlib.metadata.distribution(package).locate_file(path)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_objax(**options):
    import jax.numpy as jnp
    import objax

    weight = objax.TrainVar(jnp.asarray(WALK[0]))
    ema = objax.optimizer.ExponentialMovingAverage(
        objax.VarCollection(w=weight), **options
    )
    for value in WALK[1:]:
        objax.TrainRef(weight).value = jnp.asarray(value)
        ema()
        yield ema.replace_vars(lambda: weight.value)()


def run_model_garden(**options):
    import tensorflow as tf
    import tf_keras

    peer = load("tf-models-official", "official/modeling/optimization/ema_optimizer.py")
    model = tf_keras.Model()
    model.w = tf.Variable(WALK[0])
    ema = peer.ExponentialMovingAverage(tf_keras.optimizers.legacy.SGD(1.0), **options)
    ema.shadow_copy(model)
    for value in WALK[1:]:
        ema.apply_gradients([(model.w - value, model.w)])
        yield ema.get_slot(model.w, "average").numpy()


def torch_model():
    """A model, and an iterator that moves it along the walk and yields n."""
    import torch

    model = torch.nn.Module()
    model.w = torch.nn.Parameter(torch.tensor(WALK[0]))

    def steps():
        for n in range(1, STEPS + 1):
            model.w.data.copy_(torch.tensor(WALK[n]))
            yield n

    return model, steps()


def run_timm(**options):
    model, steps = torch_model()
    ema = load("timm", "timm/utils/model_ema.py").ModelEmaV3(model, **options)
    for n in steps:
        ema.update(model, step=n)
        yield ema.module.w


def run_diffusers(**options):
    from diffusers.training_utils import EMAModel

    model, steps = torch_model()
    ema = EMAModel(model.parameters(), **options)
    for _ in steps:
        ema.step(model.parameters())
        yield ema.shadow_params[0]


def run_ema_pytorch(**options):
    from ema_pytorch import EMA

    model, steps = torch_model()
    ema = EMA(model, **options)
    for _ in steps:
        ema.update()
        yield ema.ema_model.w


def run_torch_ema(**options):
    from torch_ema import ExponentialMovingAverage

    model, steps = torch_model()
    ema = ExponentialMovingAverage(model.parameters(), **options)
    for _ in steps:
        ema.update()
        yield ema.shadow_params[0]


def run_swa_utils(decay=None):
    from torch.optim import swa_utils

    model, steps = torch_model()
    blend = None if decay is None else swa_utils.get_ema_multi_avg_fn(decay)
    ema = swa_utils.AveragedModel(model, multi_avg_fn=blend)
    for _ in steps:
        ema.update_parameters(model)
        yield ema.module.w


def run_keras(**options):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    weight = keras.Variable(WALK[0])
    sgd = keras.optimizers.SGD(1.0, use_ema=True, **options)
    for value in WALK[1:]:
        sgd.apply([weight - value], [weight])
        sgd.finalize_variable_values([weight])
        yield weight.numpy()
        weight.assign(value)


def run_kauldron(**options):
    from kauldron import optim

    tx = optim.ema_params(**options)
    state = tx.init(WALK[0])
    for before, after in itertools.pairwise(WALK):
        state = tx.update(after - before, state, before)[1]
        yield state.ema_params


# Environment -> (package, runner, configurations).
PEERS = {
    "objax": [
        ("objax", run_objax, [
            {},
            {"momentum": 0.9},
            {"momentum": 0.9, "debias": True},
            {"momentum": 0.99, "debias": True, "eps": 0.1},
        ]),
    ],
    "tensorflow": [
        ("tf-models-official", run_model_garden, [
            {},
            {"average_decay": 0.8, "start_step": 1},
            {"average_decay": 0.9, "start_step": 7},
            {"average_decay": 0.9, "dynamic_decay": False},
            {"average_decay": 0.9, "start_step": 5, "dynamic_decay": False},
        ]),
    ],
    "torch": [
        ("timm", run_timm, [
            {},
            {"decay": 0.5, "min_decay": 0.8, "update_after_step": 4},
            {"use_warmup": True},
            {"decay": 0.9, "min_decay": 0.5, "update_after_step": 3, "use_warmup": True,
             "warmup_gamma": 2.0, "warmup_power": 0.75},
        ]),
        ("diffusers", run_diffusers, [
            {},
            {"decay": 0.8, "min_decay": 0.4, "update_after_step": 4},
            {"decay": 0.5, "min_decay": 0.8},
            {"use_ema_warmup": True},
            {"decay": 0.9, "min_decay": 0.5, "update_after_step": 3,
             "use_ema_warmup": True, "inv_gamma": 2.0, "power": 0.75},
        ]),
        ("ema-pytorch", run_ema_pytorch, [
            {},
            {"update_after_step": 0, "update_every": 1},
            {"beta": 0.5, "min_value": 0.8, "update_after_step": 6, "update_every": 3},
            {"beta": 0.9, "update_after_step": 5, "update_every": 4, "inv_gamma": 2.0,
             "power": 0.75, "min_value": 0.6},
        ]),
        ("torch-ema", run_torch_ema, [
            {"decay": 0.9},
            {"decay": 0.9, "use_num_updates": False},
        ]),
        ("torch", run_swa_utils, [{}, {"decay": 0.9}]),
    ],
    "keras": [
        ("keras", run_keras, [{"ema_momentum": 0.99}, {"ema_momentum": 0.8}]),
        ("kauldron", run_kauldron, [
            {"decay": 0.999},
            {"decay": 0.8},
            {"decay": 0.9, "debias": False},
        ]),
    ],
}  # fmt: skip


def main(environment):
    folder = pathlib.Path(__file__).parent / "data" / "peers"
    folder.mkdir(exist_ok=True)
    for package, run, configurations in PEERS[environment]:
        runs = [
            {
                "options": c,
                "averages": [np.round(x.tolist(), 8).tolist() for x in run(**c)],
            }
            for c in configurations
        ]
        version = importlib.metadata.version(package)
        record = {"version": version, "weights": WALK.tolist(), "runs": runs}
        text = json.dumps(record, separators=(",", ":"))
        (folder / f"{package}.json").write_text(text + "\n")
        print(package, version)


if __name__ == "__main__":
    main(sys.argv[1])
