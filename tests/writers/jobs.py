"""What the writers share. Each is a program, which is given the folders of models in floats.

It quantises each as its options.json says, into `quantized`, and puts what its library decodes from that in `decoded`.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "model.safetensors"


def run(write):
    """`write(source, target, **options)` gives the decoded weights, by their keys in a file of floats."""
    for source in map(Path, sys.argv[1:]):
        torch.manual_seed(0)
        target, decoded = source / "quantized", source / "decoded"
        weights = write(source, target, **json.loads((source / "options.json").read_text()))
        stored = load_file(target / WEIGHTS)  # calibration may have changed norms and biases too
        tensors = {key: weights[key] if key in weights else stored[key] for key in load_file(source / WEIGHTS)}
        assert weights.keys() <= tensors.keys()
        decoded.mkdir()
        save_file({key: each.float().contiguous() for key, each in tensors.items()}, decoded / WEIGHTS)
        (decoded / "config.json").write_text((source / "config.json").read_text())


def tokens():
    return torch.randint(1, 50, (8, 64))


def weight_of(layer, width):
    """By the library's own forward pass."""
    layer.bias = None
    with torch.no_grad():
        return layer(torch.eye(width, dtype=torch.float16)).T
