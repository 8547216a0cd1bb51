"""Records the factors of timm's own layer decay, for tests/labels/depths_test.py."""

import json
import pathlib
import sys
from unittest import mock

import torch

FACTOR = 0.75
MODELS = "vit_base_patch16_224", "convnext_tiny", "swin_tiny_patch4_window7_224"
RECORD = pathlib.Path(__file__).parents[1] / "data/timm_layer_decay.json"


def import_timm():
    """It imports torchvision, but needs it only for images and for frozen norms."""
    for part in "", ".ops", ".ops.misc", ".transforms", ".transforms.functional":
        sys.modules[f"torchvision{part}"] = mock.MagicMock()
    sys.modules["timm.data"] = mock.MagicMock()
    sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = torch.nn.Identity
    import timm.optim

    return timm


def record(timm, name):
    """The shape and the factor of each weight, by its name."""
    with torch.device("meta"):
        model = timm.create_model(name)
    groups = timm.optim.param_groups_layer_decay(model, layer_decay=FACTOR)
    factors = {id(x): group["lr_scale"] for group in groups for x in group["params"]}
    return {key: [x.shape, factors[id(x)]] for key, x in model.named_parameters()}


if __name__ == "__main__":
    timm = import_timm()
    models = {name: record(timm, name) for name in MODELS}
    contents = {"version": timm.__version__, "factor": FACTOR, "models": models}
    RECORD.write_text(json.dumps(contents, separators=(",", ":")) + "\n")
