"""Small models of transformers and diffusers with random weights, and what to call them with."""

import pytest
import torch
from conftest import GPU

from onepass.nn import QuantLinear

DEVICE = "cuda" if GPU else "cpu"
IDS = torch.arange(1, 15, device=DEVICE).view(2, 7)
SMALL = {"min_features": 16}


def varied(model):
    """So that every weight matters, and none is what a new model starts with."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.12) if parameter.dim() > 1 else parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.to(DEVICE).eval()


def language_model(name="Llama", kind="ForCausalLM", **options):
    library = pytest.importorskip("transformers")
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, vocab_size=50)
    sizes |= dict(num_key_value_heads=2, pad_token_id=0, bos_token_id=None, eos_token_id=None)
    model = getattr(library, name + kind)
    return varied(model(model.config_class(**sizes | options)))


def word_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate("_?abcd")}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return pytest.importorskip("transformers").PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")


def flux(heads=4):
    sizes = dict(in_channels=16, num_layers=1, num_single_layers=2, attention_head_dim=16, num_attention_heads=heads)
    widths = dict(joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 6, 6))
    return varied(pytest.importorskip("diffusers").FluxTransformer2DModel(**sizes, **widths))


def flux_pipeline(transformer):
    library = pytest.importorskip("diffusers")
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    pipeline = library.FluxPipeline(library.FlowMatchEulerDiscreteScheduler(), transformer=transformer, **absent)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def image_pipeline():
    """One that can be loaded with nothing more said, as all its parts are there."""
    library = pytest.importorskip("diffusers")
    transformer = library.DiTTransformer2DModel(4, 64, num_layers=1, sample_size=4, num_embeds_ada_norm=4)
    return library.DiTPipeline(transformer, library.AutoencoderKL(), library.DDIMScheduler())


def drawn(pipeline, steps=2):
    """The change that the model makes to the latents."""
    generator, dtype = torch.Generator().manual_seed(0), pipeline.transformer.dtype
    text, pooled, noise = (
        torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in ((1, 3, 32), (1, 32), (1, 4, 16))
    )
    options = dict(height=32, width=32, num_inference_steps=steps, output_type="latent", latents=noise)
    return pipeline(prompt_embeds=text, pooled_prompt_embeds=pooled, **options).images - noise


def output(model):
    if hasattr(model, "single_transformer_blocks"):
        return drawn(flux_pipeline(model))
    with torch.no_grad():
        return model(IDS, **{"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {})[0]


def layers_of(model):
    return [name for name, module in model.named_modules() if isinstance(module, QuantLinear)]


def error(got, true):
    return ((got.double() - true.double()).norm() / true.double().norm()).item()
