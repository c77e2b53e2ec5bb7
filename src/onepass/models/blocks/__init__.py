"""Transformer blocks that run as a few kernels around their 8-bit layers."""

from torch import nn

from onepass.models.blocks.flux import Double, Single
from onepass.models.blocks.plan import Plan
from onepass.models.blocks.probe import verify
from onepass.models.blocks.swapped import follow
from onepass.models.blocks.transformer import PostNorm, PreNorm
from onepass.models.trace import is_setting
from onepass.nn import fused
from onepass.nn.swapping import has_foreign_forward
from onepass.runtime.compat import modules

__all__ = ["Plans", "follow", "plan_for"]


def plan_for(block: nn.Module) -> Plan | None:
    """None for a module that resembles no known block. One that only resembles one raises `Unknown`."""
    for kind in PreNorm, PostNorm, Double, Single:
        if kind.suits(block):
            plan = kind(block)
            verify(block, plan)
            return plan
    return None


def _description(block: nn.Module, plan: Plan) -> list[object]:
    """All that making and checking such a plan can depend on. The settings of a stubbed attention are not among it."""
    stubbed = tuple(f"{member.path}." for member in plan.members.values() if member.kind == "attention")
    found: list[object] = []
    for name, module in block.named_modules(remove_duplicate=False):
        found += name, type(module), fused.sizes(module), has_foreign_forward(module)
        if not f"{name}.".startswith(stubbed):
            tensors = {**modules.own_parameters(module), **modules.own_buffers(module)}
            found += [(key, getattr(tensor, "shape", None)) for key, tensor in tensors.items()]
            own = modules.settings_of(module)
            settings = (own | {"processor": type(own.get("processor"))}).items()  # the check makes one of its own
            found += [(key, value if is_setting(value) else id(value)) for key, value in settings]
    return found


class Plans:
    """`plan_for`, during one walk of a model. Blocks that are alike share a plan, since checking one takes 15 ms."""

    def __init__(self) -> None:
        self._latest: dict[type, tuple[Plan, list[object]]] = {}

    def of(self, block: nn.Module) -> Plan | None:
        if type(block) in self._latest:
            known, description = self._latest[type(block)]
            if _description(block, known) == description:
                return known
        if (plan := plan_for(block)) is not None:
            self._latest[type(block)] = plan, _description(block, plan)
        return plan
