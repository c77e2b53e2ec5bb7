"""Tiny models with each kind of block that onepass fuses. The stored pickles name these classes, so they must stay.

They are written out here so that no release of another library can change them.
"""

import torch
import torch.nn.functional as F
from torch import nn

import onepass

D, HEAD = 16, 8


def holder(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def heads(x):
    return x.unflatten(-1, (-1, HEAD))


def dispatch_attention_fn(q, k, v, backend=None):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(D, D) for _ in range(3))

    def forward(self, x):
        return dispatch_attention_fn(heads(self.q(x)), heads(self.k(x)), heads(self.v(x))).flatten(2)


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(D, D, bias=False) for _ in range(3))
        self.act_fn = nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class PreNormBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2, self.mlp = nn.RMSNorm(D, 1e-6), Attention(), nn.LayerNorm(D), GatedMLP()

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class PostNormBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = holder(self=Attention(), output=holder(dense=nn.Linear(D, D), LayerNorm=nn.LayerNorm(D)))
        self.intermediate = holder(dense=nn.Linear(D, D), intermediate_act_fn=nn.GELU())
        self.output = holder(dense=nn.Linear(D, D), LayerNorm=nn.LayerNorm(D))

    def forward(self, x):
        x = self.attention.output.LayerNorm(x + self.attention.output.dense(self.attention.self(x)))
        hidden = self.intermediate.intermediate_act_fn(self.intermediate.dense(x))
        return self.output.LayerNorm(x + self.output.dense(hidden))


class FluxAttnProcessor:
    _attention_backend = _parallel_config = None


def flux_attention(*others):
    attn = holder(**{name: nn.Linear(D, D) for name in ("to_q", "to_k", "to_v", *others)})
    for name in "norm_q", "norm_k", *["norm_added_q", "norm_added_k"] * bool(others):
        attn.add_module(name, nn.RMSNorm(HEAD, 1e-6))
    attn.processor, attn.fused_projections, attn.head_dim, attn.query_dim = FluxAttnProcessor(), False, HEAD, D
    return attn


def bare_norm():
    return nn.LayerNorm(D, 1e-6, elementwise_affine=False)


def modulation(count):
    return holder(silu=nn.SiLU(), linear=nn.Linear(D, count * D), norm=bare_norm())


def modulated(module, x, time):
    shift, scale, *rest = module.linear(module.silu(time))[:, None].split(D, -1)
    return module.norm(x) * (1 + scale) + shift, *rest


def attended(q, k, v, angles):
    cos, sin = (each[:, None] for each in angles)
    q, k = (x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(3) * sin for x in (q, k))
    return dispatch_attention_fn(q, k, v).flatten(2)


class DoubleBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm1_context = modulation(6), modulation(6)
        self.norm2, self.norm2_context = bare_norm(), bare_norm()
        self.attn = flux_attention("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
        self.attn.to_out = nn.ModuleList([nn.Linear(D, D)])
        self.ff, self.ff_context = (
            holder(net=nn.ModuleList([holder(proj=nn.Linear(D, D)), nn.Dropout(0.0), nn.Linear(D, D)])) for _ in "it"
        )
        self.ff.net[0].approximate = self.ff_context.net[0].approximate = "tanh"

    def forward(self, hidden_states, encoder_hidden_states, temb, image_rotary_emb=None, joint_attention_kwargs=None):
        def finished(x, y, norm, mlp, gate, shift, scale, mlp_gate):
            x = x + gate * y
            return x + mlp_gate * mlp.net[2](F.gelu(mlp.net[0].proj(norm(x) * (1 + scale) + shift), approximate="tanh"))

        a, image, text = self.attn, hidden_states, encoder_hidden_states
        (i, *of_image), (t, *of_text) = modulated(self.norm1, image, temb), modulated(self.norm1_context, text, temb)
        q = torch.cat([a.norm_added_q(heads(a.add_q_proj(t))), a.norm_q(heads(a.to_q(i)))], 1)
        k = torch.cat([a.norm_added_k(heads(a.add_k_proj(t))), a.norm_k(heads(a.to_k(i)))], 1)
        v = heads(torch.cat([a.add_v_proj(t), a.to_v(i)], 1))
        t, i = attended(q, k, v, image_rotary_emb).split([text.shape[1], image.shape[1]], 1)
        text = finished(text, a.to_add_out(t), self.norm2_context, self.ff_context, *of_text)
        return text, finished(image, a.to_out[0](i), self.norm2, self.ff, *of_image)


class SingleBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn, self.act_mlp = modulation(3), flux_attention(), nn.GELU("tanh")
        self.proj_mlp, self.proj_out = nn.Linear(D, D), nn.Linear(2 * D, D)

    def forward(self, hidden_states, encoder_hidden_states, temb, image_rotary_emb=None, joint_attention_kwargs=None):
        a, x = self.attn, torch.cat([encoder_hidden_states, hidden_states], 1)
        n, gate = modulated(self.norm, x, temb)
        y = attended(a.norm_q(heads(a.to_q(n))), a.norm_k(heads(a.to_k(n))), heads(a.to_v(n)), image_rotary_emb)
        x = x + gate * self.proj_out(torch.cat([y, self.act_mlp(self.proj_mlp(n))], 2))
        return tuple(x.split([encoder_hidden_states.shape[1], hidden_states.shape[1]], 1))


class PatchEmbed(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Conv2d(3, D, 2, 2)

    def forward(self, pixels):
        return self.proj(pixels).flatten(2).mT


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.pre, self.post = PatchEmbed(), PreNormBlock(), PostNormBlock()
        self.double_block, self.single_block = DoubleBlock(), SingleBlock()
        self.head = nn.Linear(D, 4)

    def forward(self, pixels):
        x = self.post(self.pre(self.patches(pixels)))
        text, image, time, angles = x[:, :1], x[:, 1:], x.mean(1), (x[0, :, :HEAD].cos(), x[0, :, :HEAD].sin())
        for block in self.double_block, self.single_block:
            text, image = block(image, text, time, angles)
        return self.head(image)


def unquantized():
    """What `accelerate` swaps: norms, an activation, a gated MLP, and the function that PyTorch's layer holds."""
    encoder = nn.TransformerEncoderLayer(D, 2, D, 0.0, "gelu")
    return nn.Sequential(PatchEmbed(), nn.LayerNorm(D), nn.GELU(), GatedMLP(), nn.RMSNorm(D), encoder)


def by_hand():
    """The modules of `onepass.nn`, with each kind of scale."""
    kinds = {"per": "tensor", "inputs": 0.02}, {"per": (128, 128)}, {"per": (1, 128), "inputs": None}
    layers = [onepass.nn.QuantLinear(nn.Linear(D, D), **kind) for kind in kinds]
    layers.append(onepass.nn.QuantLinear(nn.Linear(D, D), torch.float8_e5m2))
    mlp = onepass.nn.QuantMLP(nn.RMSNorm(D), nn.Linear(D, 2 * D), nn.Linear(D, D), torch.int8, activation="swiglu")
    return nn.Sequential(PatchEmbed(), onepass.nn.LayerNorm(D), *layers, onepass.nn.GELUTanh(), mlp)


def quantized(dtype):
    model = Model().eval()
    onepass.quantize_model(model, dtype, min_features=D)
    return model


def accelerated():
    model = unquantized().eval()
    onepass.accelerate(model)
    return model


def adapted():
    model = quantized(torch.float8_e4m3fn)
    for parameter in onepass.lora.add(model, ["pre.attn.q", "down_proj", "head"], rank=2, alpha=3):
        nn.init.normal_(parameter, std=0.2)
    return model


BUILDERS = {"int8": lambda: quantized(torch.int8), "adapted": adapted, "accelerated": accelerated, "by_hand": by_hand}
