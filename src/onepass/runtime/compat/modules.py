"""Private interfaces of `nn.Module` and of tensor subclasses.

Where a module's tables have changed, their public iterators take their place, and every module counts as hooked, so
that blocks run their own forward.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules import module as registry

from onepass.runtime.compat import expect, tested

_registry: Any = registry


def _try_out() -> bool:
    module, child = Module(), Module()
    module.child = child
    module.register_parameter("weight", None)
    module.register_buffer("table", None)
    tables = module._modules, module._parameters, module._buffers
    expect(tables == ({"child": child}, {"weight": None}, {"table": None}), "a module lists its members")
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    module.register_full_backward_hook(print)
    module.register_full_backward_pre_hook(print)
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    expect(all(list(table.values()) == [print] for table in hooks), "a module lists its hooks")
    for kind in "forward", "forward_pre", "backward", "backward_pre":
        expect(isinstance(getattr(registry, f"_global_{kind}_hooks"), dict), "global hooks are listed")
    return True


KNOWN = tested("PyTorch", _try_out, False, optional=False)


def children(module: Module) -> Mapping[str, Any]:
    return module._modules if KNOWN else dict(module.named_children())


def own_parameters(module: Module) -> Mapping[str, Parameter | None]:
    return module._parameters if KNOWN else dict(module.named_parameters(recurse=False))


def own_buffers(module: Module) -> Mapping[str, Tensor | None]:
    return module._buffers if KNOWN else dict(module.named_buffers(recurse=False))


def unsaved_buffers(module: Module) -> set[str]:
    """The names of its own buffers that are not persistent."""
    names = getattr(module, "_non_persistent_buffers_set", None)
    return own_buffers(module).keys() - module.state_dict().keys() if names is None else names


def members(module: Module) -> tuple[Mapping[str, Any], Mapping[str, Any], Mapping[str, Any]]:
    """Its parameters, buffers and children in one call. Each name that it has registered is there, if only as None."""
    if KNOWN:
        return module._parameters, module._buffers, module._modules
    attributes = _Attributes(module)
    return attributes, attributes, attributes


class _Attributes(dict[str, Any]):
    def __init__(self, module: Module) -> None:
        self._module = module

    def __missing__(self, name: str) -> Any:
        return getattr(self._module, name)


def member(module: Module, name: str) -> Any:
    """`getattr`, five times as quick for what a module has registered. A small call makes many such look-ups."""
    if KNOWN:
        if name in module._parameters:
            return module._parameters[name]
        if name in module._buffers:
            return module._buffers[name]
        if name in module._modules:
            return module._modules[name]
    return getattr(module, name)


def has_forward_hooks(module: Module) -> bool:
    return not KNOWN or bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: Module) -> bool:
    return not KNOWN or bool(module._backward_hooks or module._backward_pre_hooks)


def only_output_hooks(module: Module) -> list[Callable[..., Any]] | None:
    """The hooks that run after the forward, or None if any runs before it."""
    return list(module._forward_hooks.values()) if KNOWN and not module._forward_pre_hooks else None


def has_global_forward_hooks() -> bool:
    return not KNOWN or bool(_registry._global_forward_hooks or _registry._global_forward_pre_hooks)


def has_global_backward_hooks() -> bool:
    return not KNOWN or bool(_registry._global_backward_hooks or _registry._global_backward_pre_hooks)


def uncompiled(module: Module) -> Module:
    """The module within `torch.compile`'s wrapper, or `module` itself."""
    return children(module).get("_orig_mod", module)


def plain_name(name: str) -> str:
    """A dotted name, less the parts that wrappers for compiling and for activation checkpointing put into it."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


_COMMON = vars(Module()).keys() | {"_compiled_call_impl"}


def settings_of(module: Module) -> dict[str, Any]:
    """Its plain attributes: not its members, its hooks, or the call that `compile` binds to it."""
    return {name: value for name, value in vars(module).items() if name not in _COMMON}


def with_members(module: Module, parameters: Mapping[str, Any], buffers: Mapping[str, Any], cls: type) -> Any:
    """A shallow copy of class `cls` with other tensors, which may have gradients of their own."""
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(module), _parameters=parameters, _buffers=buffers)
    return twin


def replace_state_dict(module: Module, hook: Callable[..., Any]) -> None:
    """As `register_state_dict_post_hook`, but `hook` may return another mapping."""
    tested("PyTorch", lambda: module._register_state_dict_hook(hook), None, optional=False)


class PickledState(NamedTuple):
    """The keys of a module's members in the state that it is pickled with."""

    parameters: str = "_parameters"
    buffers: str = "_buffers"


PICKLED = PickledState()
# Methods that PyTorch calls on a module's instance: for `to` and its kin, and for `nn.DataParallel`.
APPLY, REPLICATE = "_apply", "_replicate_for_data_parallel"


def _load_modes() -> Callable[[], AbstractContextManager[Any]]:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes


_unchanged: Callable[[], AbstractContextManager[Any]] = nullcontext
without_dispatch_modes = tested("PyTorch", _load_modes, _unchanged, optional=False)
is_tracing: Callable[[], bool] = tested("PyTorch", lambda: torch._C._is_tracing, torch.jit.is_tracing)


def is_exporting() -> bool:
    """While compiling. In PyTorch 2.11, Dynamo answers `torch.compiler.is_exporting()` with True in every graph."""
    return not torch.compiler.is_dynamo_compiling() or getattr(torch.compiler, "_is_exporting_flag", False)


def tensor_without_storage(cls: type, like: Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass whose `__torch_dispatch__` supplies its values."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device)


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that an ATen operator writes to."""
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | dict(kwargs)
    written = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [given[name] for name in written if name in given]
