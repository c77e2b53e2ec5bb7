"""Make Triton's interpreter round, and drop NaN, as a GPU does. `test_interpreter.py` checks these repairs."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

SMALL = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    tl.float8e5: (torch.float8_e5m2, torch.uint8),
}


def _values(handle):
    if handle.dtype.scalar not in SMALL:
        return handle.data
    dtype, bits = SMALL[handle.dtype.scalar]
    return torch.from_numpy(np.array(handle.data)).view(bits).view(dtype).float().numpy()


def _cast(self, source, target, rounding=None):
    values, target = _values(source), target.scalar
    if target not in SMALL:
        return TensorHandle(values.astype(interpreter._get_np_dtype(target)), target)
    dtype, bits = SMALL[target]
    wide = torch.from_numpy(np.array(values, dtype=np.float32))
    if bits == torch.uint8:  # the GPU's conversion saturates, and has one NaN
        wide = torch.where(wide.isnan(), torch.nan, wide.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
    return TensorHandle(wide.to(dtype).view(bits).numpy(), target)


def _fma(self, x, y, z):
    wide = np.longdouble if z.data.dtype == np.float64 else np.float64
    return TensorHandle((x.data.astype(wide) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _dot(self, a, b, sums, *precision):
    product = np.matmul(_values(a).astype(np.float64), _values(b).astype(np.float64))
    return TensorHandle((product + sums.data).astype(sums.data.dtype), sums.dtype.scalar)


def _exp2(self, x):
    result = np.exp2(x.data)
    if result.dtype == np.float32:
        result = np.where(result < np.finfo(np.float32).tiny, np.float32(0), result)
    return TensorHandle(result, x.dtype.scalar)


def _sum(self, input):
    """A GPU adds in a tree. NumPy only does so along a contiguous axis."""
    values = input.handle.data.ravel() if self.axis is None else np.moveaxis(input.handle.data, self.axis, -1)
    total = np.ascontiguousarray(values).sum(-1, dtype=values.dtype)
    return self.to_tensor(np.expand_dims(total, self.axis) if self.keep_dims else total, input.dtype)


def repair():
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.create_fma, InterpreterBuilder.create_dot, InterpreterBuilder.create_exp2 = _fma, _dot, _exp2
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    InterpreterBuilder.get_bf16 = lambda self, value: _cast(self, self.get_fp32(value), tl.bfloat16)

    patch_tensor, reduce = interpreter._patch_lang_tensor, interpreter.ReduceOps.apply_impl

    def patch_index(tensor, scope):  # NumPy 2.4 refuses int() of a one-element array, so run-time loops would crash
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def reduce_quickly(self, input):  # the general reduction makes a Python call for each element
        if self.combine_fn.fn.__name__ == "max_nan":
            return self.min_max(input[0], val_reduce_op=np.max)
        return reduce(self, input)

    interpreter._patch_lang_tensor, interpreter.ReduceOps.apply_impl = patch_index, reduce_quickly
    interpreter.ReduceOps.sum = _sum
    np.seterr(all="ignore")
