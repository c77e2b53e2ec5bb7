"""One new process with no Triton, as on a server that has only a CPU, imports onepass and runs exported programs."""

import os
import subprocess
import sys

import torch
from conftest import Place
from oracles import same_bits
from table import OPS
from torch.utils import _pytree

SERVER = """
import pathlib, sys, warnings, torch
before = set(sys.modules)
import onepass
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
sys.modules["triton"] = None
warnings.simplefilter("error", onepass.FallbackWarning)
results = {}
for path in pathlib.Path().glob("*.pt2"):
    program = torch.export.load(path)
    results[path.stem] = program.module()(*program.example_inputs[0])
torch.save(results, "results.pt")
"""


class Program(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, *tensors):
        return self.call(*tensors)


def test_the_import_is_light_and_every_saved_program_runs_without_triton(tmp_path):
    wanted = {}
    for op in OPS:
        tensors = tuple(tensor.detach() for tensor in op.sample(Place("numba", "cpu"), 6))
        torch.export.save(torch.export.export(Program(op.call), tensors), tmp_path / f"{op.name}.pt2")
        wanted[op.name] = op.call(*tensors)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.split())
    assert "onepass" in loaded and not loaded & {"triton", "numba", "safetensors", "transformers", "typer", "rich"}
    results = torch.load(tmp_path / "results.pt")
    for name, result in wanted.items():
        (got, structure), (leaves, expected) = _pytree.tree_flatten(results[name]), _pytree.tree_flatten(result)
        assert structure == expected and all(map(same_bits, got, leaves)), name
