"""`onepass.compile`: choosing what to compile and what to capture."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from onepass.models import compiled_blocks, generation, replaying
from onepass.models.names import checked_model, dotted, outermost
from onepass.models.report import Report
from onepass.nn import swapping
from onepass.nn.linear import QuantLinear


@dataclass(repr=False)
class _LiveReport(Report):
    """Compiling and capturing happen at later calls, so it says more once those have been made."""

    _kinds: list[compiled_blocks.Kind] = field(default_factory=list)
    _replays: list[replaying.Replays] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [line for kind in self._kinds for line in kind.described()]
        for replays in self._replays:
            lines += [f"Calls of {n} shape{'s' * (n > 1)}: {outcome}" for outcome, n in replays.outcomes.items()]
        return "\n".join([super().__repr__(), *lines])


def _repeated_blocks(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of module lists that hold 8-bit layers and have a sibling of their class.

    Failing those within it, a lone member with several such layers, which may be called again and again.
    """
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential))
    kinds = Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        child_path = dotted(path, name)
        is_member = is_list and not isinstance(child, (nn.ModuleList, QuantLinear))
        layers = sum(isinstance(inner, QuantLinear) for inner in child.modules()) if is_member else 0
        if layers and kinds[type(child)] > 1:
            yield child_path, child
        elif within := list(_repeated_blocks(child, child_path)):
            yield from within
        elif layers > 1:
            yield child_path, child


def _is_taken(model: nn.Module) -> bool:
    """Whether its forward has been replaced, other than by an earlier `compile`."""
    return swapping.has_foreign_forward(model) or (swapping.is_swapped(model) and "_replays" not in vars(model))


def compile(model: nn.Module, *, dynamic: bool | None = None, quantize_head: bool = False) -> Report:
    """Make a converted model quicker through its own `forward` and `generate`, in place. Returns a report.

    Each kind of repeated block that `quantize_model` did not fuse is compiled at its first call, by the "onepass"
    backend; `dynamic` is as for `torch.compile`. On a GPU, transformers' `generate` replays a CUDA graph for each
    token, and so does a forward that is bound by the host. `quantize_head` gives `generate` an INT8
    copy of the model's head. Printed after the first calls, the report also says what was fused and captured.
    """
    checked_model(model)
    for name, value, allowed in (
        ("dynamic", dynamic, (None, False, True)),
        ("quantize_head", quantize_head, (False, True)),
    ):
        if not any(value is each for each in allowed):
            raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {value!r}")
    generators = outermost(model, "GenerationMixin")
    if quantize_head and not any(isinstance(each.get_output_embeddings(), nn.Linear) for each in generators.values()):
        raise ValueError("quantize_head must be False for a model that has no generate with a linear head")
    report = _LiveReport()
    for name, block in _repeated_blocks(model):
        if "_fusion" in vars(block):
            report.left[name] = "it is fused already, without compiling"
        elif swapping.has_foreign_forward(block):
            report.left[name] = "its forward has been replaced"
        else:
            kind = compiled_blocks.speed_up(block, dynamic)
            report._kinds += [kind] * (kind not in report._kinds)
            report.swapped[name] = "compiled at its first call"
    for name, generator in generators.items():
        if (reason := generation.obstacle(generator)) is not None:
            report.left[name] = f"generate runs as before, because {reason}"
        else:
            generation.speed_up(generator, quantize_head)
            report.swapped[name] = "on a GPU, generate replays a captured step" + ", with an INT8 head" * quantize_head
    found = report.swapped | report.left
    # Wrappers such as sentence-transformers' call the models within them.
    for name, whole in (outermost(model, "PreTrainedModel") or {"": model}).items():
        if name not in found and not _is_taken(whole):
            report._replays.append(replaying.speed_up(whole))
            report.swapped[name] = "on a GPU, repeated calls that are bound by the host replay a CUDA graph"
    if not found:
        report.left[""] = "it has no generate, and no repeated blocks with 8-bit layers: call quantize_model first"
    report._classes = {name: type(model.get_submodule(name)).__name__ for name in report.swapped | report.left}
    return report
