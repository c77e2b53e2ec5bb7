"""Flux's blocks, whose norms and branches are scaled by the time step, with text and image attended to together."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onepass.gemm import scaled_linear
from onepass.models.blocks.plan import Parts, Plan, is_tokens
from onepass.models.trace import PLAIN, Unknown
from onepass.nn import fused
from onepass.nn.linear import Input
from onepass.rotary import reference, rotary_into
from onepass.runtime.compat.modules import children, member
from onepass.runtime.layout import end_to_end

_ARGUMENTS = ("hidden_states", "encoder_hidden_states", "temb", "image_rotary_emb", "joint_attention_kwargs")
_GELUS = {"tanh": "gelu_tanh", "none": "gelu"}


def _clipped(x: Tensor) -> Tensor:
    return x.clip(-65504, 65504) if x.dtype == torch.float16 else x


class _Side(NamedTuple):
    """The paths of a double block's members for text, or for the image."""

    modulation: str
    out: str  # the attention's last layer
    norm: str  # before the MLP
    mlp: str


class _Heads(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    q_norm: fused.Norm
    k_norm: fused.Norm


class _Flux(Plan):
    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self.processor: Any = type(getattr(block.attn, "processor", None))
        if self.processor.__name__ != "FluxAttnProcessor":
            raise Unknown(f"its attention's processor is {self.processor.__name__}, not FluxAttnProcessor")
        if self.positional != _ARGUMENTS:
            raise Unknown("its forward takes other arguments than Flux's")
        self.dispatch: Any = getattr(importlib.import_module(self.processor.__module__), "dispatch_attention_fn", None)
        self.streams: list[tuple[tuple[str, ...], str, str]] = []  # text first: projections, and the norms of q and k

    def add_modulation(self, block: nn.Module, path: str) -> None:
        self.add(block, "holder", f"{path}.silu")
        self.add(block, "linear", f"{path}.linear")
        self.add_bare_norm(block, f"{path}.norm")

    def add_bare_norm(self, block: nn.Module, path: str) -> None:
        self.add(block, "norm", path)
        if self.members[path].form.weight or self.members[path].form.bias:
            raise Unknown(f"its {path} has weights of its own")

    def add_stream(self, block: Any, apart: tuple[str, ...], whole: str, norm: str) -> None:
        paths = tuple(f"attn.{name}" for name in ((whole,) if block.attn.fused_projections else apart))
        for path in paths:
            self.add(block, "linear", path)
        norms = f"attn.{norm}_q", f"attn.{norm}_k"
        for path in norms:
            self.add(block, "norm", path)
        q, k = (self.members[path].form for path in norms)
        if q != k or (q.centre, q.offset, q.bias, q.shape) != (False, 0.0, None, (block.attn.head_dim,)):
            raise Unknown("its q and k do not go through like RMSNorms")
        self.groups.append(paths)
        self.streams.append((paths, *norms))

    def accepts(self, m: Parts, x: Tensor, given: dict[str, Any]) -> bool:
        text, time, angles = given["encoder_hidden_states"], given["temb"], given.get("image_rotary_emb")
        processor = m["attn"].processor
        if type(processor) is not self.processor or processor._parallel_config or given.get("joint_attention_kwargs"):
            return False
        if not (is_tokens(text) and type(time) in PLAIN and isinstance(angles, (tuple, list)) and len(angles) == 2):
            return False
        shape = text.shape[1] + x.shape[1], m["attn"].head_dim
        like_x = (text.dtype, text.device, text.shape[::2]) == (x.dtype, x.device, x.shape[::2])
        per_sample = time.dim() == 2 and time.shape[0] in (1, x.shape[0]) and time.device == x.device
        return like_x and per_sample and all(type(each) in PLAIN and each.shape == shape for each in angles)

    def readers(self, m: Parts) -> list[list[nn.Module]]:
        """For each stream, the layers that make its q, k and v."""
        return [[m[path] for path in paths] for paths, _, _ in self.streams]

    def attend(self, m: Parts, inputs: Sequence[Input], angles: Sequence[Tensor]) -> Tensor:
        streams = []
        for a, (paths, *norms) in zip(inputs, self.streams, strict=True):
            results = fused.projected(a, [m[path] for path in paths])
            parts = results if len(paths) > 1 else results[0].chunk(3, -1)
            q, k, v = (x.unflatten(-1, (-1, m["attn"].head_dim)) for x in parts)
            streams.append(_Heads(q, k, v, *(m[path] for path in norms)))
        v = torch.cat([stream.v for stream in streams], 1) if len(streams) > 1 else streams[0].v
        cos, sin = (each.to(v.device)[None] for each in angles)
        q, k, start = v.new_empty(v.shape), v.new_empty(v.shape), 0
        rotated: list[Any] = []
        for own_q, own_k, _, q_norm, k_norm in streams:
            span, start = slice(start, start + own_q.shape[1]), start + own_q.shape[1]
            shared = cos[:, span], sin[:, span], q_norm.eps, True
            if torch.compiler.is_compiling():  # which fuses these with their concatenation
                rotated.append(
                    [reference.rotated(own_q, q_norm.weight, *shared), reference.rotated(own_k, k_norm.weight, *shared)]
                )
            else:
                rotary_into(own_q, own_k, q_norm.weight, k_norm.weight, *shared, q[:, span], k[:, span])
        if rotated:
            q, k = (torch.cat(each, 1) for each in zip(*rotated, strict=True))
        return self.dispatch(q, k, v, backend=m["attn"].processor._attention_backend).flatten(2).to(v.dtype)

    def samples(self, block: Any, random: Callable[..., Tensor]) -> Iterator[dict[str, Any]]:
        width, angles = block.attn.query_dim, (random(5, block.attn.head_dim), random(5, block.attn.head_dim))
        yield dict(zip(_ARGUMENTS, (random(2, 3, width), random(2, 2, width), random(2, width), angles), strict=False))


def _modulated(norm: fused.Norm, scale: Tensor, shift: Tensor) -> fused.Norm:
    return fused.Norm(scale, shift, norm.eps, norm.centre, 1.0)


class Double(_Flux):
    title = "fused as a modulated block of two streams"
    _SIDES = (
        _Side("norm1_context", "attn.to_add_out", "norm2_context", "ff_context"),
        _Side("norm1", "attn.to_out.0", "norm2", "ff"),
    )

    @staticmethod
    def suits(block: nn.Module) -> bool:
        return children(block).keys() >= {"norm1", "norm1_context", "attn", "ff", "ff_context"}

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self.add_stream(block, ("add_q_proj", "add_k_proj", "add_v_proj"), "to_added_qkv", "norm_added")
        self.add_stream(block, ("to_q", "to_k", "to_v"), "to_qkv", "norm")
        for modulation, out, norm, mlp in self._SIDES:
            self.add_modulation(block, modulation)
            self.add_bare_norm(block, norm)
            for path in out, f"{mlp}.net.0.proj", f"{mlp}.net.2":
                self.add(block, "linear", path)
            if getattr(block.get_submodule(f"{mlp}.net.0"), "approximate", None) not in _GELUS:
                raise Unknown(f"its {mlp} does not use GELU")
            self.downs.append(f"{mlp}.net.2")

    def run(self, m: Parts, x: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
        if not self.accepts(m, x, given):
            return None
        time, tokens = F.silu(given["temb"]), (given["encoder_hidden_states"], x)
        inputs, rests, results = [], [], []
        for own, side, readers in zip(tokens, self._SIDES, self.readers(m), strict=True):
            shift, scale, *rest = m[side.modulation + ".linear"](time).chunk(6, 1)
            norm = _modulated(m[side.modulation + ".norm"], scale, shift)
            inputs.append(fused.normed(fused.reader(readers), own, norm).values)
            rests.append(rest)
        attended = self.attend(m, inputs, given["image_rotary_emb"]).split([own.shape[1] for own in tokens], 1)
        for own, y, (_, out, second, mlp), rest in zip(tokens, attended, self._SIDES, rests, strict=True):
            gate, shift, scale, mlp_gate = rest
            ups, down, kind = [m[mlp + ".net.0.proj"]], m[mlp + ".net.2"], m[mlp + ".net.0"].approximate
            own = fused.added(m[out], y, own, gate[:, None])
            a = fused.normed(fused.reader(ups), own, _modulated(m[second], scale, shift)).values
            hidden = fused.hidden(a, ups, _GELUS[kind], partial(F.gelu, approximate=kind), down)
            results.append(fused.added(down, hidden, own, mlp_gate[:, None]))
        text, image = results
        return _clipped(text), image


class Single(_Flux):
    title = "fused as a modulated block of one stream"

    @staticmethod
    def suits(block: nn.Module) -> bool:
        return children(block).keys() >= {"norm", "proj_mlp", "act_mlp", "proj_out", "attn"}

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self.add_stream(block, ("to_q", "to_k", "to_v"), "to_qkv", "norm")
        self.add_modulation(block, "norm")
        for kind, path in ("linear", "proj_mlp"), ("activation", "act_mlp"), ("linear", "proj_out"):
            self.add(block, kind, path)
        self.downs.append("proj_out")

    def run(self, m: Parts, x: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
        if not self.accepts(m, x, given):
            return None
        text, ups, out = given["encoder_hidden_states"], [m["proj_mlp"]], m["proj_out"]
        if x.shape[0] == 1 and not torch.compiler.is_compiling():  # the block before gave two views of one tensor
            x = end_to_end([text[0], x[0]])[None]
        else:
            x = torch.cat([text, x], 1)
        shift, scale, gate = m["norm.linear"](F.silu(given["temb"])).chunk(3, 1)
        (projections,) = self.readers(m)
        a = fused.normed(fused.reader(projections + ups), x, _modulated(m["norm.norm"], scale, shift)).values
        y, gate = self.attend(m, [a], given["image_rotary_emb"]), gate[:, None]
        # `out` reads the two branches side by side. A GEMM for each spares copying them together.
        D = y.shape[-1]
        apart = fused.fusable(out) and out.per in ("row", "tensor") and D % max(16, out.rotation or 1) == 0
        hidden = fused.hidden(a, ups, self.activation("act_mlp"), m["act_mlp"], out if apart else None)
        if apart:
            of_attention, of_mlp = out._columns(0, D), out._columns(D, out.in_features - D)
            for branch, weight, bias in (hidden, of_mlp, None), (y, of_attention, member(out, "bias")):
                total: Any = scaled_linear(out._encoded(branch), weight, bias, gate=gate, residual=x, out_dtype=x.dtype)
                x = total
        else:
            x = fused.added(out, torch.cat([y, cast(Tensor, hidden)], 2), x, gate)
        x = _clipped(x)
        return x[:, : text.shape[1]], x[:, text.shape[1] :]
