"""Norms and activations behave as PyTorch's do: under its transforms, its autocast, and its own test samples."""

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU, Place
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, vjp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import onepass

BEST = Place("triton", "cuda") if GPU else Place("numba", "cpu")


def _added(norm):
    def composed(x, residual, weight, gate):
        total = residual + x * gate.unsqueeze(-2)
        return norm(total, (5,), weight) * total

    return composed


def _ours_added(norm):
    return lambda x, residual, weight, gate: torch.mul(*norm(x, residual, (5,), weight, gate=gate))


FULL, ROW, SAMPLE = (2, 3, 5), (5,), (2, 5)
# ours, PyTorch's, and the shapes of the arguments
PAIRS = {
    "layer_norm": (
        *(lambda x, w, b, f=f: f(x, (5,), w, b) for f in (onepass.layer_norm, F.layer_norm)),
        FULL,
        ROW,
        ROW,
    ),
    "rms_norm": (*(lambda x, w, f=f: f(x, (3, 5), w) for f in (onepass.rms_norm, F.rms_norm)), FULL, (3, 5)),
    "add_layer_norm": (_ours_added(onepass.add_layer_norm), _added(F.layer_norm), FULL, FULL, ROW, SAMPLE),
    "add_rms_norm": (_ours_added(onepass.add_rms_norm), _added(F.rms_norm), FULL, FULL, ROW, SAMPLE),
    "ada_layer_norm": (
        onepass.ada_layer_norm,
        lambda x, scale, shift: F.layer_norm(x, (5,), eps=1e-6) * (1 + scale[:, None]) + shift,
        *(FULL, SAMPLE, FULL),
    ),
    "gelu": (onepass.gelu, F.gelu, FULL),
    "geglu": (onepass.geglu, lambda gate, up: F.gelu(gate, approximate="tanh") * up, FULL, FULL),
    "swiglu": (onepass.swiglu, lambda gate, up: F.silu(gate) * up, FULL, FULL),
}
each_op = pytest.mark.parametrize("name", PAIRS)


def sample(name, on=BEST, dtype=torch.float64):
    ours, theirs, *shapes = PAIRS[name]
    return ours, theirs, [on.randn(*shape, dtype=dtype) for shape in shapes]


def loss(function):
    return lambda *args: function(*args).sin().sum()


@each_op
def test_second_and_forward_derivatives_against_finite_differences(name):
    ours, _, args = sample(name)
    args = [arg.requires_grad_() for arg in args]
    assert torch.autograd.gradcheck(ours, args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, args, check_fwd_over_rev=True, fast_mode=True)


@each_op
def test_vmap_and_per_sample_gradients_run_the_kernels(name, on_kernels):
    ours, theirs, args = sample(name, on_kernels)
    every = tuple(range(len(args)))
    for batched in {0, len(args) - 1}:
        dims = tuple(1 if i == batched else None for i in every)
        given = [torch.stack([arg, arg + 1, arg * 2], 1) if i == batched else arg for i, arg in enumerate(args)]
        for transform in (lambda f: f), (lambda f: grad(loss(f), every)):
            assert_close(vmap(transform(ours), dims)(*given), vmap(transform(theirs), dims)(*given))
    calls = onepass.explain(vmap(grad(loss(ours)), dims), *given).calls
    assert [call.backend for call in calls] == [on_kernels.backend] * 2


@each_op
def test_jacobians_and_hessians(name):
    ours, theirs, args = sample(name)
    every = tuple(range(len(args)))
    for transform in jacrev, jacfwd:
        assert_close(transform(ours, every)(*args), transform(theirs, every)(*args))
    assert_close(vjp(ours, *args)[1](args[0]), vjp(theirs, *args)[1](args[0]))
    # PyTorch's own norms get some of these orders wrong, so all are held to plain double backward.
    true = torch.autograd.functional.hessian(lambda x: loss(theirs)(x, *args[1:]), args[0])
    for transform in (
        hessian,
        (lambda f: jacrev(jacrev(f))),
        (lambda f: jacfwd(jacfwd(f))),
        (lambda f: jacrev(jacfwd(f))),
    ):
        assert_close(transform(loss(ours))(*args), true)


def test_a_dual_level_leaves_other_tensors_alone(on):
    x = on.randn(4, 5)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(onepass.rms_norm(x, 5)).tangent is None
        codes = onepass.gelu(forward_ad.make_dual(x, x.clone()), quantize_to=torch.int8)
        assert forward_ad.unpack_dual(codes.scale).tangent is None


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracing_and_functionalising_are_right_and_warn():
    ours, theirs, args = sample("geglu")
    with pytest.warns(onepass.FallbackWarning, match="torch.jit.trace"):
        assert_close(torch.jit.trace(lambda gate, up: ours(gate, up), args)(*args[::-1]), theirs(*args[::-1]))
    with pytest.warns(onepass.FallbackWarning, match="torch.func"):
        assert_close(torch.func.functionalize(ours)(*args), theirs(*args))


def test_gradients_that_autograd_batches_are_right_and_warn():
    ours, theirs, args = sample("layer_norm")
    with pytest.warns(onepass.FallbackWarning, match="batched its gradients"):
        assert_close(*(torch.autograd.functional.jacobian(f, tuple(args), vectorize=True) for f in (ours, theirs)))


@each_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    ours, theirs, args = sample(name)
    args = [arg.requires_grad_() for arg in args]
    checkpoint(loss(ours), *args, use_reentrant=reentrant).backward()
    assert_close([arg.grad for arg in args], list(torch.autograd.grad(loss(theirs)(*args), args)))


def test_a_gradient_penalty_under_hooks_on_saved_tensors():
    ours, theirs, args = sample("add_layer_norm")
    args = [arg.requires_grad_() for arg in args]

    def penalised(function):
        (slope,) = torch.autograd.grad(loss(function)(*args), args[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), args)

    with torch.autograd.graph.save_on_cpu():
        assert_close(penalised(ours), penalised(theirs))


def test_transforms_inside_a_compiled_function():
    ours, theirs, args = sample("rms_norm")
    args[0], each = torch.stack([args[0]] * 2), (0, None)
    compiled = torch.compile(vmap(grad(loss(ours)), each), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*args), vmap(grad(loss(theirs)), each)(*args))


@each_op
def test_gradients_that_are_not_plain_memory(name):
    ours, theirs, args = sample(name)
    args = [arg.requires_grad_() for arg in args]
    for _ in range(2):  # the second time, after the same call with plain tensors
        negated = torch.complex(args[0], args[0]).detach().conj().imag
        assert_close(*(torch.autograd.grad(f(negated, *args[1:]) + f(*args), args, negated) for f in (ours, theirs)))
        assert not any(g.any() for g in torch.autograd.grad(ours(*args).sgn().sum(), args))  # a tensor with no memory
        assert_close(*(torch.autograd.grad(f(*args).sum(), args) for f in (ours, theirs)))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "gelu", "swiglu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_gives_the_types_that_pytorch_does(name, dtype):
    ours, theirs, args = sample(name, dtype=dtype)
    assert ours(*args).dtype == dtype
    with torch.autocast(BEST.device, torch.bfloat16):
        assert_close(ours(*args), theirs(*args), rtol=0.02, atol=0.02)
    assert ours(*args).dtype == dtype


def _opinfo(name):
    database = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
    return next(info for info in database if info.name == name)


@pytest.mark.xdist_group("opinfo")  # the import takes seconds
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "gelu"])
def test_pytorchs_own_samples(on, name, dtype):
    def both_ways(function, sample):
        y = function(sample.input, *sample.args, **sample.kwargs)
        leaves = [value for value in (sample.input, *sample.args) if isinstance(value, torch.Tensor)]
        return [y, *torch.autograd.grad(y, leaves, torch.arange(y.numel()).remainder(3).view(y.shape).to(y))]

    def widened(value):
        return value.detach().double().requires_grad_() if isinstance(value, torch.Tensor) else value

    if on.interpreted and dtype in (torch.float64, torch.float16):
        pytest.skip("two dtypes are enough in the interpreter")
    samples = list(_opinfo(f"nn.functional.{name}").sample_inputs(on.device, dtype, requires_grad=True))
    assert len(samples) >= 6
    for dense in samples:
        if name == "rms_norm":  # the default depends on the dtype
            dense.kwargs.setdefault("eps", 2.0**-23)
        true = both_ways(getattr(F, name), dense.transform(widened))
        for sample in dense, dense.noncontiguous():
            for got, expected in zip(both_ways(getattr(onepass, name), sample), true, strict=True):
                assert got.dtype == dtype
                assert_close(got, expected.to(dtype))


@pytest.mark.xdist_group("opinfo")
@pytest.mark.parametrize("name", ["native_layer_norm", "nn.functional.rms_norm", "nn.functional.gelu"])
def test_pytorchs_own_error_inputs(name):
    errors = list(_opinfo(name).error_inputs(BEST.device))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match="must"):
            getattr(onepass, name.split(".")[-1].removeprefix("native_"))(sample.input, *sample.args, **sample.kwargs)


X = torch.ones(3, 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda f: f.layer_norm(X.long(), (4,)),
        lambda f: f.layer_norm(X, (4,), X[0].double()),
        lambda f: f.layer_norm(X, (4,), X[0].bfloat16()),
        lambda f: f.layer_norm(X, (4,), eps=None),
        lambda f: f.layer_norm([1.0], (1,)),
        lambda f: f.rms_norm(X, (2, 3, 4)),
        lambda f: f.rms_norm(X.long(), (4,)),
        lambda f: f.gelu(X.long()),
        lambda f: f.gelu(1.0),
    ],
)
def test_other_bad_arguments_raise_what_pytorch_raises(call):
    with pytest.raises((TypeError, ValueError, RuntimeError)) as theirs:
        call(F)
    with pytest.raises(theirs.type, match="must"):
        call(onepass)
