"""How a quantised weight looks to other libraries: its codes as a frozen parameter, and its values as a tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from onepass.quant import Quantized, dequantize
from onepass.quant.ops import quantize_like
from onepass.runtime.compat import modules, pytorch


class Codes(Parameter):
    """Offloaders move parameters, and counts include them. This one never trains, and is not a float to be cast.

    So `model.requires_grad_()` passes it by, and `model.dtype` does not take FP8 for the model's type.
    """

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        return super().__new__(cls, data.detach(), False)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        pass

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self

    def is_floating_point(self) -> bool:
        return False


pytorch.PLAIN_TYPES.append(Codes)


def frozen(codes: Tensor) -> Parameter:
    """Another subclass, such as DTensor, keeps its own class."""
    if isinstance(codes, Codes):
        return codes
    return Codes(codes) if type(codes) in (Tensor, Parameter) else Parameter(codes, requires_grad=False)


def requantize(weight: Quantized, values: Tensor) -> None:
    """Write `values` into the memory of `weight`, under new scales."""
    if values.shape != weight.shape:
        raise ValueError(f"weight must keep its shape, {tuple(weight.shape)}, got {tuple(values.shape)}")
    for name, new in quantize_like(values.detach().to(weight.device), weight)._tensors().items():
        getattr(weight, name).copy_(new)
    torch.autograd.graph.increment_version([weight.codes, weight.scale])  # which a write from a view's op does not


class WeightView(Tensor):
    """A view of a quantised weight's values. Each read dequantises it, and each write quantises it again."""

    __torch_function__ = Parameter.__torch_function__  # which turns it off
    _is_hf_initialized = True  # or transformers would fill it with random values after loading
    _whole: Quantized
    _steps: tuple[Callable[[Tensor], Tensor], ...]  # that make this view from the whole

    def __new__(cls, whole: Quantized, steps: tuple[Callable[[Tensor], Tensor], ...] = ()) -> Self:
        like = _followed(steps, torch.empty(whole.shape, dtype=whole.dtype, device="meta"))
        view = modules.tensor_without_storage(cls, like, whole.device)
        view._whole, view._steps = whole, steps
        return view

    def __init__(self, *args: Any) -> None:
        pass

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is self:  # as after `weight.data += update`
            return
        if values.shape != self.shape or values.device != self.device:
            wanted, got = (f"{tuple(each.shape)} on {each.device}" for each in (self, values))
            raise ValueError(
                f"the data of a quantised weight must be {wanted}, got {got}: move the layer with layer.to(device), or"
                " resize it before it is converted"
            )
        self.copy_(values.detach())

    def dequantize(self) -> Tensor:
        return _followed(self._steps, dequantize(self._whole))

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.dequantize()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dequantize())

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        (first, *rest), kwargs = args, kwargs or {}
        if operator.is_view and isinstance(first, WeightView):
            step = partial(_view, operator, rest, kwargs)
            made = step(torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta"))
            with torch.inference_mode(first.is_inference()):  # as a view is of its base's kind
                if isinstance(made, Tensor):
                    return WeightView(first._whole, (*first._steps, step))
                return [WeightView(first._whole, (*first._steps, partial(step, part=i))) for i in range(len(made))]
        values: dict[Quantized, Tensor] = {}

        def read(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [read(each) for each in value]
            if not isinstance(value, WeightView):
                return value
            if value._whole not in values:
                values[value._whole] = dequantize(value._whole)
            return _followed(value._steps, values[value._whole])

        result = operator(*map(read, args), **{name: read(value) for name, value in kwargs.items()})
        for written in modules.written_arguments(operator, tuple(args), kwargs):
            for target in written if isinstance(written, (list, tuple)) else [written]:
                if isinstance(target, WeightView):
                    requantize(target._whole, values[target._whole])
                    result = target if isinstance(result, Tensor) else result
        return result


def _view(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], base: Tensor, part: int | None = None) -> Any:
    made = operator(base, *args, **kwargs)
    return made if part is None else made[part]


def _followed(steps: Sequence[Callable[[Tensor], Tensor]], values: Tensor) -> Tensor:
    for step in steps:
        values = step(values)
    return values


class LayerWeight(WeightView, Quantized):
    """`QuantLinear.weight`: a `Quantized` to onepass, and the tensor of its values to code written for `nn.Linear`."""

    def __init__(self, whole: Quantized) -> None:
        vars(self).update(whole._tensors(), per=whole.per, rotation=whole.rotation)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A move keeps the codes, and a cast gives the values."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype != self.dtype or kwargs.get("copy"):
            return self.dequantize().to(*args, **kwargs)
        return LayerWeight(self._whole.to(like.device, non_blocking=kwargs.get("non_blocking", False)))

    def narrow(self, dim: int, start: int, length: int) -> Any:  # type: ignore[override]
        return LayerWeight(self._whole.narrow(dim, start, length))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain `Quantized`, whose state then replaces the fields that it was made with."""
        placeholder = torch.zeros(1, dtype=torch.int8, device="cpu"), torch.ones((), dtype=torch.float32, device="cpu")
        return Quantized, (*placeholder, "tensor"), self._whole.__getstate__()

    def __deepcopy__(self, memo: Any) -> Any:
        return self._with({name: each.clone() for name, each in self._tensors().items()})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._whole)
