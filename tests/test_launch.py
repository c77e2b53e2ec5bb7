"""The generated launch code against a fake launcher, and the fallback from the Hopper kernel.

Triton cannot both interpret and compile, so each check is this file run as a script.
"""

import inspect
import signal
import sys
import traceback
import warnings

import pytest
import torch
from processes import script

pytest.importorskip("triton")

import targets

import onepass
from onepass.gemm.ops import with_low_rank
from onepass.runtime.compat import FAST_PATH, pytorch
from onepass.runtime.compat import triton as private
from onepass.runtime.gpu.launch import Launch

STREAM = 7
fast_path = pytest.mark.skipif(not FAST_PATH, reason="the plain path generates no launch code")


@fast_path
@pytest.mark.parametrize("nested", ["flat", "nested"])
def test_a_direct_launch_passes_what_tritons_dispatch_would(nested):
    assert script(__file__, "arguments", nested) == sorted(
        "activation_backward activation_codes activation_forward gemm_finish gemm_hopper norm_backward norm_forward"
        " norm_parameter_grads norm_row_sums norm_split quant_decode quant_encode"
        " quant_scales quant_tile_maxima".split()
    )


@fast_path
def test_a_traceback_shows_the_generated_source():
    assert script(__file__, "traceback") == ["shown"]


def test_a_timeout_during_the_first_hopper_compile_is_raised_and_changes_nothing():
    assert script(__file__, "timeout") == ["gemm_hopper"]


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def _codes(rows, K):
    return onepass.Quantized(_empty(rows, K, dtype=torch.int8), torch.ones(rows, 1), "row")


def _fake_launcher(function, nested=False):
    """Nothing is compiled. A descriptor is encoded as what it describes."""

    def launcher(compiled, descriptors):
        return private.Launcher(function, ("before",), ("after",), nested, [lambda *given: given] * len(descriptors))

    pytorch.FAST = pytorch.FAST._replace(current_stream=lambda index: STREAM)
    Launch._compile, private.launcher = lambda self, arguments: None, launcher


def _as_c_arguments(value):
    """An argument of Triton's own dispatch, as its C function would get it."""
    if hasattr(value, "block_shape"):
        return [value.base.data_ptr(), *value.shape, value.strides[0]]
    if isinstance(value, tuple):
        return [tuple(item for each in value for item in _as_c_arguments(each))]
    return [value.data_ptr() if isinstance(value, torch.Tensor) else value]


def _arguments(nested):
    calls, launched = [], set()
    _fake_launcher(lambda *args: calls.append(args), nested == "nested")

    def checked(launch, run, *tensors):
        calls.clear()
        run(*tensors)
        function = launch.kernel.function
        parameters = inspect.signature(function.fn)
        constants = {name: value for name, value in launch.kernel.constants.items() if name in parameters.parameters}
        bound = parameters.bind(*launch._arguments(tensors), *launch.scalars, **constants)
        expected = [item for value in bound.args for item in _as_c_arguments(value)]
        expected = [tuple(expected)] if nested == "nested" else expected
        assert calls == [("before", *launch.grid, STREAM, "after", *expected)], function.__name__
        launched.add(function.__name__)

    call, bind = Launch.__call__, Launch.bind
    Launch.__call__ = lambda self, *tensors: checked(self, call.__get__(self), *tensors)

    def checked_bind(self, *like, **options):
        run = bind(self, *like, **options)
        return lambda *tensors: checked(self, run, *tensors)

    Launch.bind = checked_bind
    layer = onepass.nn.QuantLinear(torch.nn.Linear(768, 768).bfloat16().requires_grad_(False), torch.int8)
    for _ in range(2):  # the second calls are cached ones
        for N in 768, 200_000:
            x, weight = _empty(64, N).requires_grad_(), _empty(N).requires_grad_()
            onepass.layer_norm(x, N, weight, weight.detach()).backward(_empty(64, N))
        x = _empty(64, 768).requires_grad_()
        onepass.swiglu(x, _empty(64, 768)).backward(_empty(64, 768))
        onepass.gelu(x.detach(), quantize_to=torch.int8)
        onepass.rms_norm(_empty(64 * 768 + 1)[1:].view(64, 768), 768)  # not on a 16-byte boundary
        for per in "tensor", "row":
            onepass.dequantize(onepass.quantize(x, torch.float8_e4m3fn, per))
        for M, N, K in (1, 256, 16384), (16, 4096, 4096), (4096, 512, 1024):
            onepass.scaled_linear(_codes(M, K), _codes(N, K), _empty(N), residual=_empty(M, N))
        for M in 3, 1, 16, 700, 701:
            layer(_empty(M, 768))
        with_low_rank(_codes(4608, 3072), _codes(3072, 3072), None, _empty(4608, 32), _empty(3072, 32))
    print(*sorted(launched))


def _traceback():
    _fake_launcher(lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError) as raised:
        onepass.gelu(_empty(8))
    assert "function(*grid, stream(index)" in "".join(traceback.format_tb(raised.tb))
    print("shown")


def _timeout():
    import triton
    from triton.compiler.code_generator import CodeGenerator

    def expire(number, frame):
        raise TimeoutError

    def interrupted(self, node):
        CodeGenerator.visit_While = visit
        signal.raise_signal(signal.SIGALRM)

    signal.signal(signal.SIGALRM, expire)
    visit, CodeGenerator.visit_While = CodeGenerator.visit_While, interrupted
    a = _codes(256, 256)
    with triton.knobs.compilation.scope(), pytest.raises(TimeoutError):
        triton.knobs.compilation.always_compile = True
        onepass.scaled_linear(a, a)
    onepass.scaled_linear(a, a)
    print(*(kernel.name for kernel in built))


if __name__ == "__main__":
    what, *options = sys.argv[1:]
    built = targets.pretend("sm_90")
    warnings.simplefilter("error", onepass.FallbackWarning)
    with onepass.backend("triton"):
        globals()["_" + what](*options)
