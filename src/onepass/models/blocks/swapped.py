"""The class that a fused block gets: a subclass of its own, with the same name, whose forward follows a plan."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as hooks

from onepass.models.blocks.plan import Plan
from onepass.models.trace import original_class


def _rejoin(block: Any, *_: Any) -> None:
    """Moves, copies and loads may all leave joined weights apart."""
    block._fusion.join(block)


@cache
def _fused_class(base: Any) -> Any:
    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        watched = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
        result = None if watched else self._fusion.call(self, args, kwargs)
        return base.forward(self, *args, **kwargs) if result is None else result

    def apply(self: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        base._apply(self, fn, recurse)
        _rejoin(self)
        return self

    def restore(self: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        _rejoin(self)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return blank, (base,), self.__getstate__()

    forward.unswapped = base  # type: ignore[attr-defined]
    members = {"forward": forward, "_apply": apply, "__setstate__": restore, "__reduce_ex__": reduce}
    return type(base)(base.__name__, (base,), members | {"__module__": base.__module__, "__doc__": base.__doc__})


def blank(base: Any) -> nn.Module:
    """Pickles name this function, since a swapped class has no name of its own to be found by."""
    return object.__new__(_fused_class(base))


def follow(block: Any, plan: Plan) -> None:
    if "_fusion" not in vars(block):
        block.__class__ = _fused_class(original_class(block))
        block.register_load_state_dict_post_hook(_rejoin)
    block._fusion = plan
    _rejoin(block)
