"""Each of LyCORIS's adapters on a linear layer and on convolutions, written by LyCORIS."""

import torch
from torch import nn

from support import answers
from support.toy import trained

LYCORIS = {
    "LoCon": {"algo": "locon"},
    "LoCon with lora_mid": {"algo": "locon", "use_tucker": True},
    "DoRA by row": {"algo": "locon", "dora_wd": True, "wd_on_output": True},
    "DoRA by column": {"algo": "locon", "dora_wd": True, "wd_on_output": False},
    "LoHa": {"algo": "loha"},
    "LoHa with cores": {"algo": "loha", "use_tucker": True},
    "LoHa with DoRA": {"algo": "loha", "dora_wd": True},
    "LoKr": {"algo": "lokr", "factor": 2},
    "LoKr in full": {"algo": "lokr", "full_matrix": True},
    "LoKr of factors": {"algo": "lokr", "decompose_both": True, "linear_dim": 1, "conv_dim": 1},
    "LoKr with a core": {"algo": "lokr", "factor": 2, "use_tucker": True},
    "GLoRA": {"algo": "glora"},
    "OFT": {"algo": "diag-oft", "linear_dim": 4, "conv_dim": 4},
    "OFT with a constraint and a rescale": {"algo": "diag-oft", "linear_dim": 4, "constraint": 0.01, "rescaled": True},
    "BOFT": {"algo": "boft", "linear_dim": 4, "conv_dim": 4},
    "BOFT with a constraint and a rescale": {
        "algo": "boft",
        "linear_dim": 4,
        "conv_dim": 8,
        "constraint": 0.02,
        "rescaled": True,
    },
}


def convolutions():
    torch.manual_seed(0)
    layers = {
        "fc": nn.Linear(24, 32),
        "point": nn.Conv2d(24, 32, 1),
        "square": nn.Conv2d(24, 32, 3),
        "cube": nn.Conv3d(24, 32, (1, 2, 2)),
    }
    return nn.ModuleDict(layers).requires_grad_(False)


def with_lycoris(kind, folder):
    """The layers with the adapter on them, their weights without it, and its file."""
    from lycoris import create_lycoris

    model = convolutions()
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    options = {"linear_dim": 2, "linear_alpha": 3, "conv_dim": 2, "conv_alpha": 1} | LYCORIS[kind]
    network = create_lycoris(model, 1.0, **options)
    network.apply_to()
    trained(network).eval().save_weights(str(folder / "lycoris.safetensors"), torch.float32, {})
    return model, base, folder / "lycoris.safetensors"


def assert_same_outputs(weights, model, tolerance=1e-5):
    (plain := convolutions()).load_state_dict(weights)
    shapes = {"fc": (5, 24), "point": (1, 24, 5, 5), "square": (1, 24, 5, 5), "cube": (1, 24, 2, 4, 4)}
    for name, shape in shapes.items():
        x = torch.randn(shape)
        assert answers.error(plain[name](x), model[name](x).detach()) < tolerance, name
