"""Models of diffusers and transformers with random weights, and a call of each as users make it.

With `full` the widths are those of a published model, with fewer blocks. Without, they are tiny.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Built(NamedTuple):
    model: Any
    call: Callable[[Any], Tensor]  # of the model, or of a converted copy
    blocks: tuple[str, ...]  # the names of its lists of blocks


def in_bfloat16(make: Callable[[], nn.Module]) -> Any:
    """In bfloat16, but for the buffers that a model keeps in float32."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        return make().eval()
    finally:
        torch.set_default_dtype(before)


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _diffusers(name: str, **sizes: Any) -> Any:
    return in_bfloat16(partial(getattr(import_module("diffusers"), name), **sizes))


def _transformers(name: str, options: dict[str, Any] | None = None, /, **sizes: Any) -> Any:
    kind = getattr(import_module("transformers"), name)
    return in_bfloat16(partial(kind, kind.config_class(**sizes), **options or {}))


def wan(full: bool) -> Built:
    sizes = {} if full else {"num_attention_heads": 2, "ffn_dim": 512, "text_dim": 256}
    model = _diffusers("WanTransformer3DModel", num_layers=2, **sizes)
    latents = randn(1, 16, 21, 60, 104) if full else randn(1, 16, 1, 4, 8)
    time, text = torch.tensor([500]), randn(1, 512 if full else 8, model.config.text_dim)
    return Built(model, lambda model: model(latents, time, text).sample, ("blocks",))


def qwen_image(full: bool) -> Built:
    sizes, side = ({}, 83) if full else ({"num_attention_heads": 2, "joint_attention_dim": 256}, 4)
    model = _diffusers("QwenImageTransformer2DModel", num_layers=3, **sizes)
    for block in model.transformer_blocks:  # or its gates are so small that rounding hides what the blocks add
        for modulation in block.img_mod, block.txt_mod:
            nn.init.normal_(modulation[-1].bias, std=0.5)
    given = {
        "hidden_states": randn(1, side * side, 64),
        "encoder_hidden_states": randn(1, 128 if full else 8, model.config.joint_attention_dim),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [(1, side, side)],
    }
    return Built(model, lambda model: model(**given).sample, ("transformer_blocks",))


def _flux_inputs(model: Any, full: bool) -> dict[str, Tensor]:
    (image, text), axes = (4096, 512) if full else (16, 8), len(model.config.axes_dims_rope)
    return {
        "hidden_states": randn(1, image, model.config.in_channels),
        "encoder_hidden_states": randn(1, text, model.config.joint_attention_dim),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randint(64, (image, axes)).float(),
        "txt_ids": torch.zeros(text, axes),
    }


def flux(full: bool) -> Built:
    sizes = {} if full else {"num_attention_heads": 2, "joint_attention_dim": 256}
    model = _diffusers("FluxTransformer2DModel", num_layers=2, num_single_layers=4, **sizes)
    given = _flux_inputs(model, full) | {"pooled_projections": randn(1, 768)}
    return Built(model, lambda model: model(**given).sample, ("transformer_blocks", "single_transformer_blocks"))


def flux2(full: bool) -> Built:
    sizes = {} if full else {"num_attention_heads": 2, "joint_attention_dim": 256}
    model = _diffusers("Flux2Transformer2DModel", num_layers=2, num_single_layers=4, **sizes)
    for modulation in model.double_stream_modulation_img, model.single_stream_modulation:  # as for Qwen-Image
        modulation.linear.weight.data *= 8
    given = _flux_inputs(model, full) | {"guidance": torch.tensor([4.0])}
    return Built(model, lambda model: model(**given).sample, ("transformer_blocks", "single_transformer_blocks"))


def sd3(full: bool) -> Built:
    heads, side, text = (38, 128, 333) if full else (4, 8, 8)
    sizes = {"num_attention_heads": heads, "caption_projection_dim": 64 * heads, "qk_norm": "rms_norm"}
    model = _diffusers("SD3Transformer2DModel", num_layers=4, **sizes)
    given = randn(2, 16, side, side), randn(2, text, 4096), randn(2, 2048), torch.tensor([500, 500])
    return Built(model, lambda model: model(*given).sample, ("transformer_blocks",))


def z_image(full: bool) -> Built:
    sizes = {} if full else {"dim": 384, "n_heads": 3, "n_kv_heads": 3}
    model = _diffusers("ZImageTransformer2DModel", n_layers=4, n_refiner_layers=2, **sizes)
    side, text = (128, 128) if full else (16, 32)
    given = [randn(16, 1, side, side)], torch.tensor([0.5]), [randn(text, 2560)]
    return Built(model, lambda model: model(*given).sample[0], ("noise_refiner", "context_refiner", "layers"))


def _decoder(name: str, full: bool, **sizes: Any) -> Built:
    tiny = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = _transformers(name, num_hidden_layers=6, vocab_size=256, pad_token_id=0, **sizes if full else tiny)
    ids = torch.randint(1, 256, (1, 4096 if full else 16))
    return Built(model, lambda model: model(ids).last_hidden_state, ("layers",))


def gemma3(full: bool) -> Built:
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024}
    return _decoder("Gemma3TextModel", full, hidden_size=3840, intermediate_size=15360, **sizes)


def phi3(full: bool) -> Built:
    return _decoder("Phi3Model", full)


def t5(full: bool) -> Built:
    sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64} if full else {"d_model": 256, "d_ff": 512, "num_heads": 4}
    model = _transformers("T5EncoderModel", num_layers=6, vocab_size=256, feed_forward_proj="gated-gelu", **sizes)
    ids = torch.randint(1, 256, (4, 512) if full else (2, 8))
    return Built(model, lambda model: model(ids).last_hidden_state, ("encoder.block",))


def vit(full: bool) -> Built:
    width, layers, batch, side = (1024, 24, 96, 224) if full else (256, 2, 2, 32)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    model = _transformers("ViTModel", {"add_pooling_layer": False}, num_hidden_layers=layers, image_size=side, **sizes)
    pixels = randn(batch, 3, side, side)
    return Built(model, lambda model: model(pixels).last_hidden_state, ("layers",))


def bert(full: bool) -> Built:
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
    model, (batch, length) = _transformers("BertModel", **{} if full else sizes), (32, 128) if full else (2, 8)
    ids = torch.randint(1, 256, (batch, length))
    mask = (torch.arange(length) < torch.randint(length // 2, length, (batch, 1))).long()
    return Built(model, lambda model: model(ids, attention_mask=mask).last_hidden_state, ("encoder.layer",))


def llama(name: str, full: bool, layers: int, vocabulary: int) -> Any:
    """Llama-8B as the class `name`, with as many layers and words."""
    heads = 32 if full else 4
    return _transformers(
        name,
        hidden_size=heads * 128,
        intermediate_size=heads * 448,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        num_hidden_layers=layers if full else 1,
        vocab_size=vocabulary if full else 256,
        max_position_embeddings=8192,
        eos_token_id=None,
    )


class Architecture(NamedTuple):
    title: str
    library: str
    build: Callable[[bool], Built]


ARCHITECTURES = [
    Architecture("Wan, 2 blocks, 32,760 + 512 tokens", "diffusers", wan),
    Architecture("Qwen-Image, 3 blocks, 6,889 + 128 tokens", "diffusers", qwen_image),
    Architecture("Flux, 2 + 4 blocks, 4,096 + 512 tokens", "diffusers", flux),
    Architecture("Flux.2, 2 + 4 blocks, 4,096 + 512 tokens", "diffusers", flux2),
    Architecture("SD3.5 Large, 4 blocks, 2 x (4,096 + 333) tokens", "diffusers", sd3),
    Architecture("Z-Image, 2 + 2 + 4 blocks, 4,096 + 128 tokens", "diffusers", z_image),
    Architecture("Gemma 3 12B, 6 layers, 4,096 tokens", "transformers", gemma3),
    Architecture("Phi-3 mini, 6 layers, 4,096 tokens", "transformers", phi3),
    Architecture("T5-XXL's encoder, 6 layers, 4 x 512 tokens", "transformers", t5),
    Architecture("ViT-L, batch 96", "transformers", vit),
    Architecture("BERT-base, 32 x 128 tokens with padding", "transformers", bert),
]
