"""PyTorch's private interfaces. Without `FAST`, every call goes through PyTorch's dispatcher, and none is cached."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from onepass.runtime.compat import expect, tested

PLAIN_TYPES = [Tensor, torch.nn.Parameter]  # a subclass of ours that intercepts no operator adds itself


class FastPath(NamedTuple):
    """What it takes to run a kernel without the dispatcher: knowing that nothing else wants to see the call."""

    transforms_active: Callable[[], bool]  # of torch.func
    functionalizing: Callable[[], bool]
    dual_level: Callable[[], int]  # of forward-mode differentiation; negative outside it
    forward_grad_enabled: Callable[[bool], Any]  # a context manager
    dispatch_modes: Callable[[], int]
    function_mode: Callable[[], bool]
    tracing: Callable[[], bool]
    has_storage: Callable[[Tensor], bool]
    is_zero_tensor: Callable[[Tensor], bool]
    is_legacy_batched: Callable[[Tensor], bool]
    is_transform_wrapper: Callable[[Tensor], bool]
    unwrap_if_dead: Callable[[Tensor], Tensor]
    # Dynamo's test that tensors are like these in class, dtype, device, sizes, strides and `requires_grad`. It also
    # compares dispatch keys, which change under autocast, dispatch modes, tracers and torch.func.
    # With True, it leaves out the first tensor's sizes and strides, but for its last size.
    guard: Callable[[Sequence[Tensor], bool], Callable[..., bool]]
    # Inductor's allocators, which are twice as quick. They take sizes, strides and a dtype, and use the current GPU.
    empty_cpu: Callable[..., Tensor]
    empty_gpu: Callable[..., Tensor]
    # The `apply` of a `torch.autograd.Function`, less the Python around it, which only serves torch.func.
    autograd_function: Callable[[str, Callable[..., Any], Callable[..., Any]], Callable[..., Any]]
    current_gpu: Callable[[], int]
    current_stream: Callable[[int], int]

    def allocator(self, like: Tensor) -> Callable[[], Tensor]:
        """Makes tensors that are laid out like this one, which is dense."""
        return partial(self.empty_gpu if like.is_cuda else self.empty_cpu, tuple(like.shape), like.stride(), like.dtype)


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


def _load_fast_path() -> FastPath:
    core: Any = torch._C
    functorch, guards, apply = core._functorch, core._dynamo.guards, vars(core._FunctionBase)["apply"]
    tensor_guards = guards.TensorGuards
    interpreter_stack, functionalize = functorch.get_interpreter_stack, functorch.TransformType.Functionalize
    built_for_gpus = torch.backends.cuda.is_built()

    def guard(tensors: Sequence[Tensor], any_rows: bool) -> Callable[..., bool]:
        sizes: list[list[int | None]] = [list(tensor.shape) for tensor in tensors]
        strides: list[list[int | None]] = [list(tensor.stride()) for tensor in tensors]
        if any_rows:
            *leading, width = sizes[0]
            sizes[0], strides[0] = [*[None] * len(leading), width], [None] * (len(leading) + 1)
        return tensor_guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check

    def autograd_function(title: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(title, (torch.autograd.Function,), methods)
        function._backward_cls.apply = backward  # what the engine calls; it would look `backward` up each time
        return apply.__get__(None, function)

    fast = FastPath(
        transforms_active=core._are_functorch_transforms_active,
        functionalizing=lambda: any(level.key() == functionalize for level in interpreter_stack() or ()),
        dual_level=partial(getattr, forward_ad, "_current_level"),
        forward_grad_enabled=forward_ad._set_fwd_grad_enabled,
        dispatch_modes=core._len_torch_dispatch_stack,
        function_mode=core._is_torch_function_mode_enabled,
        tracing=core._is_tracing,
        has_storage=core._has_storage,
        is_zero_tensor=Tensor._is_zerotensor,
        is_legacy_batched=functorch.is_legacy_batchedtensor,
        is_transform_wrapper=functorch.is_functorch_wrapped_tensor,
        unwrap_if_dead=functorch.unwrap_if_dead,
        guard=guard,
        empty_cpu=guards._empty_strided_cpu,
        empty_gpu=guards._empty_strided_cuda,
        autograd_function=autograd_function,
        current_gpu=core._cuda_getDevice if built_for_gpus else torch.cuda.current_device,
        current_stream=core._cuda_getCurrentRawStream if built_for_gpus else _public_stream,
    )
    _try_out(fast)
    return fast


def _try_out(fast: FastPath) -> None:
    """A name that is still there may have changed its arguments or its meaning."""
    x = torch.empty(2, 2, device="cpu", dtype=torch.float32)
    states = fast.transforms_active, fast.functionalizing, fast.dual_level, fast.dispatch_modes, fast.function_mode
    expect(all(isinstance(state(), int) for state in (*states, fast.tracing)), "the thread's state can be read")
    if type(x) is not Tensor or fast.transforms_active():
        return  # imported under a tracer, where real tensors cannot be made
    exotic = fast.is_zero_tensor(x) or fast.is_legacy_batched(x) or fast.is_transform_wrapper(x)
    expect(fast.has_storage(x) and not exotic and fast.unwrap_if_dead(x) is x, "a plain tensor is known as such")
    matches, made = fast.guard([x], False), fast.allocator(x.T)()
    unlike = x.T, x[:1], x.view(torch.int32)
    expect(matches(x.detach()) and not any(map(matches, unlike)), "a guard tells layouts apart")
    matches = fast.guard([x], True)
    expect(matches(x[:1]) and not matches(x[:, :1]) and not matches(x[None]), "a guard can leave the rows free")
    expect((made.shape, made.stride(), made.dtype) == (x.shape, (1, 2), x.dtype), "an allocator keeps the layout")
    # No backward is run: the first one starts a thread for each GPU.
    with torch.inference_mode(False), torch.enable_grad():
        apply = fast.autograd_function("Probe", lambda ctx, x: x.clone(), lambda ctx, grad: "backward")
        node = apply(torch.empty(1, device="cpu", requires_grad=True)).grad_fn
    expect(node is not None and node.apply(None) == "backward", "an autograd function records its backward")


FAST: FastPath | None = tested("PyTorch", _load_fast_path, None)


def has_storage(tensor: Tensor) -> bool:
    """False for the wrappers that `vmap` and batched gradients make."""
    try:
        tensor.untyped_storage()
    except NotImplementedError:
        return False
    return True


def is_plain(tensor: Tensor) -> bool:
    """Whether the values of `tensor` are simply those at its address."""
    if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
        return False
    if FAST is None:
        return not is_wrapped(tensor)
    return FAST.has_storage(tensor) and not FAST.is_zero_tensor(tensor)


def write_count(tensor: Tensor) -> int | None:
    """How often PyTorch has seen `tensor` written to; None if it does not count, or no longer tells."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a transform, or forward-mode differentiation, is following `tensor`. It needs no private name."""
    if not has_storage(tensor) or torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


def transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is known to be active."""
    return FAST is not None and (FAST.transforms_active() or FAST.dual_level() >= 0)


def watched() -> bool:
    """Whether a mode or a tracer is known to expect to see each operator."""
    if FAST is None:
        return torch.jit.is_tracing()
    return bool(FAST.dispatch_modes() or FAST.function_mode() or FAST.tracing())


def autocast_widens(operator: str, otherwise: tuple[str, ...]) -> tuple[str, ...]:
    """The device types on which autocast has a rule for ATen's `operator`. That differs between releases."""

    def ask() -> tuple[str, ...]:
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        kinds = "cpu", "cuda", "mps", "xpu"
        return tuple(kind for kind in kinds if has_kernel(f"aten::{operator}", f"Autocast{kind.upper()}"))

    return tested("PyTorch", ask, otherwise, optional=False)


def register_container(
    cls: type,
    name: str,
    fields: Callable[[Any], Iterable[str]],
    context: Callable[[Any], str],
    build: Callable[[Iterable[Any], str], Any],
) -> None:
    """Let `torch.export`, `torch.func` and hooks find the tensors in the `fields` of an instance of `cls`."""

    def register() -> None:
        from torch.utils import _pytree

        node, key = _pytree.register_pytree_node, _pytree.GetAttrKey
        node(
            cls,
            lambda value: ([getattr(value, field) for field in fields(value)], context(value)),
            build,
            serialized_type_name=name,
            flatten_with_keys_fn=lambda value: (
                [(key(field), getattr(value, field)) for field in fields(value)],
                context(value),
            ),
        )

    tested("PyTorch", register, None, optional=False)
