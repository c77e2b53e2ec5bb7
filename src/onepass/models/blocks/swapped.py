"""Making a block follow a plan, and keeping its weights joined. Pickles name these functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from onepass.models.blocks.plan import Plan
from onepass.models.offloading import onloaded
from onepass.nn import joined, swapping
from onepass.runtime.compat import modules


def _forward(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if modules.has_global_forward_hooks():
        return None
    if torch.compiler.is_compiling() or not block._fusion.is_placed_by_hooks(block):
        return block._fusion.call(block, args, kwargs)
    with onloaded(block, [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]):
        result = block._fusion.call(block, args, kwargs)
        return type(block).forward(block, *args, **kwargs) if result is None else result


def _rejoin(block: Any, *_: Any) -> None:
    """Moves, copies and loads may all leave joined weights apart."""
    for layers in block._fusion.joined_layers(block):
        joined.join(layers)


def _on_cpu(block: nn.Module) -> bool:
    return all(parameter.is_cpu for parameter in block.parameters())


def _apply(block: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    was_on_cpu = _on_cpu(block)
    getattr(type(block), modules.APPLY)(block, fn, recurse)
    if was_on_cpu or not _on_cpu(block):  # offloading should not pay for a second copy
        _rejoin(block)
    return block


class _Rejoining(swapping.Method):
    """A block's `_apply`. Its copy joins the copied layers, which are whole by then, though the block is not."""

    def __reduce__(self) -> tuple[Any, ...]:
        block: Any = self.module()
        return *super().__reduce__(), block._fusion.joined_layers(block) or None

    def __setstate__(self, groups: list[list[nn.Module]]) -> None:
        for layers in groups:
            joined.join(layers)


def _swap(block: nn.Module) -> None:
    swapping.swap(block, _forward)
    vars(block)[modules.APPLY] = _Rejoining(block, _apply)
    _rejoin(block)


def follow(block: Any, plan: Plan) -> None:
    if "_fusion" not in vars(block):
        block.register_load_state_dict_post_hook(_rejoin)
    block._fusion = plan
    _swap(block)


def blank(base: Any) -> nn.Module:
    """Pickles of release 0.1.0 make a fused block with this, and then give it its state."""
    block = object.__new__(base)

    def restore(state: dict[str, Any]) -> None:
        del vars(block)["__setstate__"]
        block.__setstate__(state)
        _swap(block)

    vars(block)["__setstate__"] = restore
    return block
