"""Blocks of attention and an MLP, with each norm before its branch or after the sum."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from onepass.models.blocks.attention import Attending
from onepass.models.blocks.plan import Parts, is_tokens
from onepass.models.trace import Unknown
from onepass.nn import fused
from onepass.runtime.compat.modules import children


class _Layout(NamedTuple):
    """The names of a pre-norm block's children, beside its "mlp"."""

    norm1: str
    attention: str
    norm2: str
    scales: tuple[str, ...] = ()  # each branch's LayerScale, if it may have one


_LAYOUTS = [
    _Layout("ln_1", "attn", "ln_2"),  # GPT-2
    _Layout("input_layernorm", "self_attn", "post_attention_layernorm"),  # Llama
    _Layout("layernorm_before", "attention", "layernorm_after"),  # ViT
    _Layout("layer_norm1", "self_attn", "layer_norm2"),  # CLIP
    _Layout("norm1", "attention", "norm2", ("layer_scale1", "layer_scale2")),  # DINOv2
    _Layout("norm1", "attn", "norm2", ("ls1", "ls2")),  # timm
]
_MLPS = [("gate_proj", "up_proj", "down_proj"), ("c_fc", "c_proj"), ("fc1", "fc2")]
_ACTIVATIONS = ("act", "act_fn", "activation", "activation_fn")


def _layouts(block: nn.Module) -> list[_Layout]:
    return [each for each in _LAYOUTS if children(block).keys() >= {each.norm1, each.attention, each.norm2, "mlp"}]


class PreNorm(Attending):
    title = "fused as a pre-norm block"

    @staticmethod
    def suits(block: nn.Module) -> bool:
        return bool(_layouts(block))

    def __init__(self, block: nn.Module) -> None:
        super().__init__(block)
        (first, attention, second, scales), *_ = _layouts(block)
        within = children(block.get_submodule("mlp"))
        layers = next((names for names in _MLPS if within.keys() >= set(names)), None)
        activation = next((name for name in _ACTIVATIONS if name in within), None)
        if layers is None or activation is None:
            raise Unknown("its mlp is of an unknown kind")
        self.add_dropouts(block)
        self.add(block, "norm", first, "norm1")
        self.add(block, "norm", second, "norm2")
        self.add_attention(block, attention)
        for role, name in zip(("scale1", "scale2"), scales, strict=False):
            if name in children(block) and name not in self.members:
                self.add(block, "scale", name, role)
        *self.ups, down = (f"mlp.{name}" for name in layers)
        for path in self.ups:
            self.add(block, "linear", path)
        self.add(block, "linear", down, "down")
        self.add(block, "activation", f"mlp.{activation}", "activation")
        self.groups.append(tuple(self.ups))
        self.downs += [down] if self.activation("activation") else []

    def run(self, m: Parts, x: Tensor, given: dict[str, Any]) -> Tensor | None:
        if (options := self.options(given)) is None:
            return None
        layers, ups, scale = self.projections(m["attend"]), [m[path] for path in self.ups], m.get("scale1")
        y = self.attend(m["attend"], layers, fused.normed(layers[0] if layers else None, x, m["norm1"]).values, options)
        if not (is_tokens(y) and y.shape == x.shape and y.device == x.device):
            wanted, got = (f"{each.dtype} {tuple(each.shape)} on {each.device}" for each in (x, y))
            raise RuntimeError(f"attention must give a tensor like its input, {wanted}, got {got}")
        a, x = fused.normed(fused.reader(ups), y, m["norm2"], x, scale)
        hidden = fused.hidden(a, ups, self.activation("activation"), m["activation"], m["down"])
        return fused.added(m["down"], hidden, x, m.get("scale2"))


class PostNorm(Attending):
    """BERT's, where the sum of each branch and its input goes through a norm."""

    title = "fused as a post-norm block"

    @staticmethod
    def suits(block: nn.Module) -> bool:
        return children(block).keys() >= {"attention", "intermediate", "output"}

    def __init__(self, block: nn.Module) -> None:
        super().__init__(block)
        if getattr(block, "chunk_size_feed_forward", 0):
            raise Unknown("it runs its MLP in chunks")
        self.add_attention(block, "attention.self")
        for kind, path, role in [
            ("linear", "attention.output.dense", "out"),
            ("norm", "attention.output.LayerNorm", "norm1"),
            ("linear", "intermediate.dense", "up"),
            ("activation", "intermediate.intermediate_act_fn", "activation"),
            ("linear", "output.dense", "down"),
            ("norm", "output.LayerNorm", "norm2"),
        ]:
            self.add(block, kind, path, role)
        self.downs += ["output.dense"] if self.activation("activation") else []

    def run(self, m: Parts, x: Tensor, given: dict[str, Any]) -> Tensor | None:
        if (options := self.options(given)) is None:
            return None
        y = self.attend(m["attend"], self.projections(m["attend"]), x, options)
        x = fused.normed(None, fused.added(m["out"], y, x), m["norm1"]).values
        hidden = fused.hidden(x, [m["up"]], self.activation("activation"), m["activation"], m["down"])
        return fused.normed(None, fused.added(m["down"], hidden, x), m["norm2"]).values
