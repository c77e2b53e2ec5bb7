"""Independent, more precise definitions of the ops, in NumPy's float64 or wider. None of it calls onepass."""

import numpy as np
import torch
from scipy.special import erfc, expit

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
CODES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]
LARGEST = {torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344, torch.int8: 127}


def wide(tensor):
    return tensor.detach().cpu().double().numpy()


def bits(tensor):
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8)


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def ulps(got, true):
    """The error of each element, in units of the last place of `got`'s type at the true value."""
    info = torch.finfo(got.dtype)
    exponent = np.floor(np.log2(np.maximum(np.abs(true), info.tiny)))
    return np.abs(wide(got) - true) / (info.eps * 2.0**exponent)


def assert_rounded_once(got, true, slack=16, size=None):
    """Half an ulp for the store, and `slack` ulps of the compute type at `size`, by default the largest value."""
    info, true = torch.finfo(got.dtype), np.asarray(true)
    assert got.shape == true.shape
    size = np.abs(true).max(initial=0) if size is None else size
    compute = 2.0**-52 if got.dtype == torch.float64 else 2.0**-23
    bound = 0.5 * info.eps * np.maximum(np.abs(true), info.tiny) + slack * compute * size
    error = np.abs(wide(got) - true)
    assert (error <= bound).all(), f"off by {np.nanmax(error / bound):.3g} times the bound, {np.isnan(error).sum()} NaN"


def norm(x, weight, grad, centre=True, eps=1e-5):
    """Over the last dimension of arrays: the normalised values, and the gradient of `x`."""
    x = x.astype(np.longdouble)
    centred, g = x - x.mean(-1, keepdims=True) * centre, grad * weight
    rstd = 1 / np.sqrt((centred**2).mean(-1, keepdims=True) + eps)
    normed = centred * rstd
    return normed, rstd * (g - g.mean(-1, keepdims=True) * centre - normed * (g * normed).mean(-1, keepdims=True))


def layer_norm(x, weight, bias, grad, eps=1e-5):
    """The result and the three gradients."""
    x, weight, bias, grad = (wide(t).astype(np.longdouble) for t in (x, weight, bias, grad))
    (normed, dx), rows = norm(x, weight, grad, True, eps), tuple(range(x.ndim - 1))
    return normed * weight + bias, dx, (grad * normed).sum(rows), grad.sum(rows)


def gelu_tanh(x):
    """Value and derivative, in the sigmoid form, which does not cancel."""
    z, dz = 2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3), 2 * np.sqrt(2 / np.pi) * (1 + 3 * 0.044715 * x**2)
    return x * expit(z), expit(z) * (1 + x * expit(-z) * dz)


def gelu(x):
    below = erfc(-x / np.sqrt(2)) / 2
    return x * below, below + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def silu(x):
    return x * expit(x), expit(x) * (1 + x * expit(-x))


ACTIVATIONS = {
    None: lambda x: x,
    "gelu_tanh": lambda x: gelu_tanh(x)[0],
    "gelu": lambda x: gelu(x)[0],
    "silu": lambda x: silu(x)[0],
    "geglu": lambda x: gelu_tanh(np.split(x, 2, -1)[0])[0] * np.split(x, 2, -1)[1],
    "swiglu": lambda x: ACTIVATIONS["silu"](np.split(x, 2, -1)[0]) * np.split(x, 2, -1)[1],
}


def code_values(dtype):
    """The finite, non-negative values of a code type, in order of their codes, from its definition."""
    if dtype == torch.int8:
        return np.arange(128.0)
    mantissa, bias, count = (3, 7, 127) if dtype == torch.float8_e4m3fn else (2, 15, 124)
    exponent, fraction = np.divmod(np.arange(count), 2**mantissa)
    return (fraction / 2**mantissa + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)


def nearest_codes(quotient, dtype):
    """Bytes of the nearest codes, by search; ties go to the even one."""
    values = code_values(dtype)
    middles, size = (values[1:] + values[:-1]) / 2, np.abs(quotient).astype(np.float64)
    below, above = np.searchsorted(middles, size, "left"), np.searchsorted(middles, size, "right")
    code = np.where(below % 2 == 0, below, above)
    if dtype == torch.int8:
        return np.where(np.isnan(quotient), 0, np.where(quotient < 0, -code, code)).astype(np.int8).view(np.uint8)
    return np.where(np.isnan(quotient), 0x7F, code + 128 * np.signbit(quotient)).astype(np.uint8)


def group_of_each(shape, per):
    """For each element, the flat index of its scale."""
    N = shape[-1] if shape else 1
    row, col = np.divmod(np.arange(np.prod(shape, dtype=int)).reshape(shape), max(N, 1))
    if isinstance(per, str):
        return row * (per == "row")
    return row // per[0] * -(-N // per[1]) + col // per[1]


def quantize(x, dtype, per, scale=None):
    """Bytes of the codes, and the flat scales."""
    x, group = x.detach().cpu().float().numpy(), group_of_each(tuple(x.shape), per)
    with np.errstate(all="ignore"):
        if scale is None:
            amax = np.zeros(group.max() + 1, np.float32)
            np.maximum.at(amax, group, np.abs(x))
            scale = np.where(np.isfinite(amax), np.maximum(amax / np.float32(LARGEST[dtype]), 2.0**-126), np.nan)
        scale = np.asarray(scale, np.float32).ravel()
        return nearest_codes(x / scale[group], dtype), scale


def assert_row_codes(got, true, dtype):
    """A `Quantized` with row scales, which is the nearest to `true` but for the rounding of the compute type."""
    assert (got.codes.dtype, got.per, got.shape) == (dtype, "row", true.shape)
    scale = np.maximum(np.abs(true).max(-1, keepdims=True) / LARGEST[dtype], 2.0**-126).astype(float)
    np.testing.assert_allclose(wide(got.scale), scale, rtol=2e-6)
    values = code_values(dtype)
    step = np.diff(values)[np.searchsorted(values, np.abs(true) / scale).clip(1, len(values) - 1) - 1]
    assert (np.abs(values_of(got) - true) <= (0.5 * step + 2e-6 * LARGEST[dtype]) * scale).all()


E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def raw(tensor):
    return tensor.detach().cpu().view(torch.uint8).numpy().astype(np.int64)


def nibbles(codes):
    return np.stack([raw(codes) % 16, raw(codes) // 16], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])


def packed_values(q, outer=True):
    """From each format's definition. `outer` is whether to apply the global scale."""

    def for_each(of_groups):
        return np.repeat(of_groups, q.per[1], -1)[..., : q.shape[-1]]

    if q.codes.dtype != torch.uint8:
        values = wide(q.codes.cpu().float())
    elif q.scale.itemsize == 1:
        values = np.concatenate([E2M1, -E2M1])[nibbles(q.codes)]
    else:
        values = nibbles(q.codes) - (8 if q.zero_point is None else for_each(raw(q.zero_point)))
    powers = q.scale.dtype == torch.float8_e8m0fnu
    scale = (
        np.where(raw(q.scale) == 255, np.nan, 2.0 ** (raw(q.scale) - 127)) if powers else wide(q.scale.cpu().float())
    )
    values = values * for_each(scale) * (wide(q.global_scale) if outer and q.global_scale is not None else 1)
    return values if q.order is None else values[..., np.argsort(q.order.cpu().numpy())]


def values_of(q):
    if isinstance(q, torch.Tensor):
        return wide(q)
    if q.scale.dtype != torch.float32 or q.codes.dtype == torch.uint8:
        return packed_values(q)
    return wide(q.codes.cpu().float()) * wide(q.scale).ravel()[group_of_each(tuple(q.shape), q.per)]


def ball_pool(points, queries, features, radius):
    """The pooled values and the winning indices, by the contract's predicate on every pair."""
    points, queries, features = points.cpu().numpy(), queries.cpu().numpy(), wide(features)
    pooled = np.zeros((*queries.shape[:2], features.shape[2]))
    winners = np.full(pooled.shape, -1)
    with np.errstate(all="ignore"):
        r2 = points.dtype.type(radius * radius)
        for b, q in np.ndindex(queries.shape[:2]):
            dx, dy, dz = (points[b] - queries[b, q]).T
            finite = np.isfinite(points[b]).all(1) & np.isfinite(queries[b, q]).all()
            ball = np.flatnonzero(finite & ((dx * dx + dy * dy) + dz * dz <= r2))
            if len(ball):
                pooled[b, q], winners[b, q] = features[b, ball].max(0), ball[features[b, ball].argmax(0)]
    return pooled, winners


def distances(points, query):
    """The contract's squared distances from one query to one cloud; NaN where either is not finite."""
    with np.errstate(all="ignore"):
        squares = sum(offset * offset for offset in (points - query).T)
    return np.where(np.isfinite(points).all(1) & np.isfinite(query).all(), squares, np.nan).astype(points.dtype)


def neighbours(points, queries, radius=np.inf, inclusive=True):
    """For each query of one cloud, its ball as (squared distance, index), by index. No queries: each other point."""
    points, balls = points.detach().cpu().numpy(), []
    with np.errstate(over="ignore"):
        r2 = points.dtype.type(radius * radius)
    for q, query in enumerate(points if queries is None else queries.detach().cpu().numpy()):
        squares = distances(points, query)
        inside = np.flatnonzero(squares <= r2 if inclusive else squares < r2)
        inside = inside[inside != q] if queries is None else inside
        balls.append(list(zip(squares[inside].tolist(), inside.tolist(), strict=True)))
    return balls


def farthest(points, count, start=0):
    points, chosen = points.cpu().numpy(), []
    left = np.flatnonzero(np.isfinite(points).all(1))
    nearest = np.full(len(left), np.inf)
    while len(chosen) < count and len(left):
        chosen.append(start if not chosen and start in left else int(left[nearest.argmax()]))
        left, nearest = left[left != chosen[-1]], nearest[left != chosen[-1]]
        nearest = np.minimum(nearest, distances(points[left], points[chosen[-1]]))
    return chosen + [-1] * (count - len(chosen))
