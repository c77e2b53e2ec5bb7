"""Private names of other libraries: where they may be used, and what happens when one has changed."""

import ast
from pathlib import Path

import pytest
from processes import python

import onepass

SOURCE = Path(onepass.__file__).parent
LIBRARIES = ("torch", "triton", "numba")

# Prints how many warnings there were, once each result has been checked against PyTorch's own in float64.
CALLS = """
import warnings, torch, torch.nn.functional as F
{change}
with warnings.catch_warnings(record=True, action="always") as seen:
    import onepass
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for _ in range(3):
        x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 32), (32,)))
        ours = onepass.gelu(onepass.layer_norm(x, 32, w))
        true = F.gelu(F.layer_norm(x.double(), (32,), w.double())).float()
        torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), (x, w))) for y in (ours, true)))
        q = onepass.quantize(x, torch.int8)
        true = onepass.dequantize(q, torch.float64) @ onepass.dequantize(q, torch.float64).T
        torch.testing.assert_close(onepass.scaled_linear(q, q), true.float())
print(sum(warning.category is onepass.FallbackWarning for warning in seen))
"""


@pytest.mark.parametrize(
    "change",
    [
        "del torch._C._dynamo.guards.TensorGuards",
        "del torch._C._functorch.is_legacy_batchedtensor",
        "torch._C._dynamo.guards._empty_strided_cpu = lambda sizes, strides, dtype: torch.empty(sizes, dtype=dtype)",
    ],
)
def test_a_changed_name_of_pytorchs_gives_right_results_and_one_warning(change):
    assert python(CALLS.format(change=change), ONEPASS_FAST_PATH="1") == ["1"]


@pytest.mark.targets  # on this path, Numba compiles every kernel again
def test_the_plain_path_can_be_asked_for_and_then_reads_no_optional_name():
    assert python(CALLS.format(change="del torch._C._dynamo.guards.TensorGuards"), ONEPASS_FAST_PATH="0") == ["0"]


def private_names(text):
    """Dotted names that start in one of LIBRARIES and have a private part."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) and node.attr.startswith("_") else []
        for library, *parts in (name.split(".") for name in names):
            if library in LIBRARIES and any(part.startswith("_") and not part.endswith("__") for part in parts):
                yield ".".join([library, *parts])


def test_private_names_are_used_behind_one_door():
    text = "import torch._dynamo\nfrom numba._a import b\ntorch._C.x(torch.__version__, self._y)"
    assert list(private_names(text)) == ["torch._dynamo", "numba._a.b", "torch._C"]
    # Benchmarks race PyTorch's own private kernels.
    paths = [path for path in SOURCE.rglob("*.py") if path.parent.name not in ("compat", "bench")]
    assert {path.name: names for path in paths if (names := list(private_names(path.read_text())))} == {}
