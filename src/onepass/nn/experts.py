"""The experts of a mixture, quantised."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from onepass.experts import activations, ops, steps
from onepass.experts.arguments import STACK_TENSORS, Stack
from onepass.gemm.constants import MAX_CODES, MAX_GROUPS, MAX_SIZE
from onepass.gemm.problem import Activation
from onepass.nn.holder import CodesHolder
from onepass.nn.linear import MANY_ROWS, rotation_for, usual_inputs, usual_rotation
from onepass.quant import Quantized
from onepass.quant.constants import Per, group_of
from onepass.quant.ops import quantize_like
from onepass.quant.packed.ops import recode
from onepass.quant.quantized import checked_group
from onepass.quant.stacks import quantize_stack, stacked, with_whole_blocks
from onepass.runtime import checks, shards
from onepass.runtime.compat.modules import members
from onepass.runtime.gradients import wants_grad

Activating = str | Callable[[Tensor], Tensor]


class ExpertWeights(CodesHolder):
    """One linear layer of every expert. Each tensor has the expert as its first dimension."""

    def __init__(self, weight: Quantized, bias: Tensor | None) -> None:
        super().__init__()
        self.register_parameter("bias", bias if bias is None or isinstance(bias, Parameter) else Parameter(bias, False))
        self._store(_by_expert(weight))

    @property
    def weight(self) -> Quantized:
        """As `grouped_linear` takes it."""
        weight = self._quantized()
        if not self._packing and group_of(self.per).cols:
            weight.scale = weight.scale.flatten(0, 1)
        return weight

    def _tensors(self) -> tuple[Any, ...]:
        """Those of a `Stack`."""
        parameters, buffers, _ = members(self)
        if self._packing:
            weight = self._quantized()
            further = weight.global_scale if weight.zero_point is None else weight.zero_point
            return weight.codes, weight.scale, further, parameters["bias"]
        codes = parameters["codes"]
        return codes.detach() if torch.compiler.is_compiling() else codes, buffers["scale"], None, parameters["bias"]

    def _from_floats(self, weight: Tensor) -> dict[str, Tensor]:
        return _by_expert(stacked(len(weight), (quantize_like(matrix, self.weight) for matrix in weight)))._tensors()

    def extra_repr(self) -> str:
        sizes = f"{' x '.join(map(str, self._quantized().shape))}, bias={self.bias is not None}"
        return f"{sizes}, {self._packing or self.codes.dtype}, per={self.per!r}, rotation={self.rotation}"


def _by_expert(weight: Quantized) -> Quantized:
    """With the shapes that a layer keeps, which for blocks are not those of a `Quantized`."""
    if weight.format.group:
        return weight
    E, N, _ = weight.shape
    weight = with_whole_blocks(weight, N)
    return weight._with({"codes": weight.codes, "scale": weight.scale.reshape(E, -1, weight.scale.shape[-1])})


def _check_shapes(gate_up: Any, down: Any, gate_up_bias: Tensor | None, down_bias: Tensor | None) -> None:
    if len(down.shape) != 3 or 0 in down.shape:
        raise checks.ShapeError(f"down must have shape (E, H, I), with none of them 0, got {tuple(down.shape)}")
    E, H, inner = down.shape
    if tuple(gate_up.shape) not in ((E, 2 * inner, H), (E, inner, H)):
        wanted = f"{(E, 2 * inner, H)}, or {(E, inner, H)} with no gate, for a down of {(E, H, inner)}"
        raise checks.ShapeError(f"gate_up must have shape {wanted}, got {tuple(gate_up.shape)}")
    if E > MAX_GROUPS or E * max(gate_up.shape[1:]) > MAX_SIZE or gate_up.shape.numel() > MAX_CODES:
        wanted = f"at most {MAX_GROUPS} experts, {MAX_SIZE} rows and {MAX_CODES} values"
        raise checks.ShapeError(f"gate_up must have {wanted}, got shape {tuple(gate_up.shape)}")
    checks.same_device("down", down, "gate_up", gate_up)
    for name, bias, weight in ("gate_up", gate_up_bias, gate_up), ("down", down_bias, down):
        if bias is not None:
            checks.companion(f"{name}_bias", bias, checks.FLOATS, tuple(weight.shape[:2]), name, weight)


def _fused(activation: Activating, inner: int, gated: bool) -> Activation | None:
    """None for a function that must be called."""
    if callable(activation):
        learnt = isinstance(activation, Module) and bool([*activation.parameters(), *activation.buffers()])
        return None if learnt else activations.recognised(activation, inner, gated)
    allowed = [name for name, each in activations.NAMED.items() if each.gated == gated]
    if activation not in allowed:
        rows = "gate and up rows" if gated else "no gate rows"
        raise ValueError(
            f"activation must be one of {allowed} or a function, as gate_up has {rows}, got {activation!r}"
        )
    return activations.NAMED[activation]


def _is_long(indices: Tensor, count: int) -> bool:
    return isinstance(indices, Tensor) and indices.numel() >= MANY_ROWS * count


def _in_8_bits(tensors: tuple[Any, ...]) -> Stack:
    """A packed stack as rotated INT8."""
    stack = Stack._make([*tensors, 1])
    packed: Any = stack.packed
    rotation = usual_rotation(stack.shape[2]) or 1
    codes, scale = recode(*packed, torch.int8, rotation)
    return Stack(codes, scale, None, stack.bias, rotation)


class QuantExperts(Module):
    """`sum(weight * down[e](activation(gate_up[e](x))))` over each token's experts e, from (E, 2I, H) and (E, H, I).

    An expert's gate rows come before its up rows. With no gate, `gate_up` is (E, I, H). `activation` is a name, or a
    function from the rows of `gate_up` to I values. The other options are as for `QuantLinear`, except that inputs
    have no stored scale, and that a packed format takes 8-bit inputs from 1,024 routes for each expert.
    """

    __module__ = "onepass.nn"
    _is_hf_initialized = True
    gate_up: ExpertWeights
    down: ExpertWeights
    _after: Callable[[Tensor, Tensor], Tensor] | None = None  # as in `steps.Mixture`

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        dtype: torch.dtype | str = torch.float8_e4m3fn,
        *,
        activation: Activating = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        per: Per | None = None,
        inputs: str | None = "auto",
        rotation: int | str | None = "auto",
        zero_point: bool | None = None,
    ) -> None:
        super().__init__()
        checks.tensor("gate_up", gate_up)
        checks.tensor("down", down)
        _check_shapes(gate_up, down, gate_up_bias, down_bias)
        self._set_up(activation, gate_up.shape, down.shape)
        first, second = (
            quantize_stack(weight, dtype, per, rotation_for(weight.shape[2], dtype, inputs, rotation), zero_point)
            for weight in (gate_up, down)
        )
        self._hold(first, second, gate_up_bias, down_bias, inputs)

    @classmethod
    def from_quantized(
        cls,
        gate_up: Quantized,
        down: Quantized,
        *,
        activation: Activating = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        inputs: str | None = "auto",
    ) -> Self:
        """A layer around codes that already exist. Nothing is copied, unless they are not contiguous."""
        checked_group("gate_up", gate_up)
        checked_group("down", down)
        _check_shapes(gate_up, down, gate_up_bias, down_bias)
        layer = cls.__new__(cls)
        Module.__init__(layer)
        layer._set_up(activation, gate_up.shape, down.shape)
        layer._hold(gate_up, down, gate_up_bias, down_bias, inputs)
        return layer

    def _set_up(self, activation: Activating, gate_up: Sequence[int], down: Sequence[int]) -> None:
        self.num_experts, self.hidden_size, self.intermediate_size = down
        fused = _fused(activation, self.intermediate_size, gate_up[1] != self.intermediate_size)
        self.activation = activation if fused is None or isinstance(activation, str) else None
        # Plain values, since pickles hold them.
        self._function = fused and fused.function
        self._clamp = astuple(fused.clamp) if fused and fused.clamp else None

    @staticmethod
    def _check_stacks(gate_up: Quantized, down: Quantized, inputs: str | None) -> None:
        if inputs is not None and not (isinstance(inputs, str) and inputs == "row"):
            raise ValueError(f'inputs must be "row" or None, got {checks.shown(inputs)}')
        if bool(gate_up.format.group) != bool(down.format.group):
            raise ValueError(f"gate_up and down must both be packed or neither, got {gate_up} and {down}")
        if gate_up.order is not None or down.order is not None:
            raise ValueError("gate_up and down must have their columns in the order of their inputs, got an order")
        if inputs is None and (rotation := gate_up.rotation or down.rotation):
            raise ValueError(f"rotation must be None when inputs are left in 16 bits, got {rotation}")

    def _hold(
        self,
        gate_up: Quantized,
        down: Quantized,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        inputs: str | None,
    ) -> None:
        inputs = usual_inputs(inputs, gate_up)
        self._check_stacks(gate_up, down, inputs)
        self.inputs = inputs
        self.gate_up, self.down = ExpertWeights(gate_up, gate_up_bias), ExpertWeights(down, down_bias)

    def forward(self, input: Tensor, expert_indices: Tensor, expert_weights: Tensor) -> Tensor:
        """`input` is (..., H), and the other two are (..., k). The index E means no expert."""
        _, _, stacks = members(self)
        tensors = stacks["gate_up"]._tensors() + stacks["down"]._tensors()
        if shards.is_sharded(tensors[0]):
            from onepass.nn.expert_shards import on_own_experts

            return on_own_experts(self._run, input, expert_indices, expert_weights, tensors)
        return self._run(input, expert_indices, expert_weights, tensors)

    def _run(self, input: Tensor, indices: Tensor, weights: Tensor, tensors: tuple[Any, ...]) -> Tensor:
        _, _, stacks = members(self)
        rotations, quantizes = (stacks["gate_up"].rotation or 1, stacks["down"].rotation or 1), self.inputs is not None
        if quantizes and stacks["down"]._packing:
            # A backward would keep the 8-bit copies.
            quantizes = _is_long(indices, self.num_experts) and not wants_grad(input, weights)
            if quantizes:
                up, down = _in_8_bits(tensors[:STACK_TENSORS]), _in_8_bits(tensors[STACK_TENSORS:])
                tensors, rotations = up[:STACK_TENSORS] + down[:STACK_TENSORS], (up.rotation, down.rotation)
        fused, options = (
            self._function is not None and self._after is None,
            (*rotations, quantizes, self._function, self._clamp),
        )
        if fused and isinstance(input, Tensor) and input.dim() == 2:
            return ops.experts((input, indices, weights, *tensors), options)
        up, down = (
            Stack._make([*tensors[:STACK_TENSORS], rotations[0]]),
            Stack._make([*tensors[STACK_TENSORS:], rotations[1]]),
        )
        ops.check_call(input, indices, weights, up)
        tokens = input.shape[:-1].numel()
        input_rows, indices, weights = (each.reshape(tokens, each.shape[-1]) for each in (input, indices, weights))
        if fused:
            return ops.experts((input_rows, indices, weights, *tensors), options).view(input.shape)
        if indices.is_cpu and not torch.compiler.is_compiling():
            steps.check_indices(indices, len(up.codes))
        mixture = steps.Mixture(up, down, quantizes, self._activate, self._after)
        return steps.step_by_step(input_rows, indices, weights, mixture, input.dtype).view(input.shape)

    def _activate(self, z: Tensor) -> Tensor:
        if callable(self.activation):
            return self.activation(z)
        gated = z.shape[-1] != self.intermediate_size
        return activations.activate(z, activations.from_fields(str(self._function), gated, self._clamp))

    def extra_repr(self) -> str:
        function = "a function" if self._function is None else f"{'clamped ' * bool(self._clamp)}{self._function}"
        return (
            f"activation={self.activation if isinstance(self.activation, str) else function!r}, inputs={self.inputs!r}"
        )
