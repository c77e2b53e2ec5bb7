"""Many of transformers' architectures at small sizes: each block fuses, and agrees with its unfused self."""

import hub_models
import pytest
import rewriting
import torch

transformers = pytest.importorskip("transformers")

LANGUAGE = """
albert apertus arcee bart bert bloom camembert codegen cohere cohere2 deberta-v2 distilbert electra ernie4_5 esm
exaone4 gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neox gptj granite helium llama m2m_100 marian mbart
megatron-bert mistral modernbert mpnet mpt mt5 nemotron olmo olmo2 olmo3 opt pegasus persimmon phi phi3 qwen2 qwen3
roberta roformer seed_oss smollm3 stablelm starcoder2 t5 xglm
""".split()
VISION = "beit clip_vision_model deit dinov2 dinov3_vit ijepa siglip_vision_model vit vit_mae".split()
SIZES = {
    64: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim",
    128: "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers num_key_value_heads",
    4: "num_attention_heads num_heads encoder_attention_heads decoder_attention_heads",
    16: "head_dim d_kv image_size",
    8: "patch_size rotary_dim",
    50: "vocab_size",
    0: "pad_token_id",
}
ALWAYS = ("gemma2", "opt", "distilbert")


def small(kind):
    usual = vars(transformers.AutoConfig.for_model(kind))
    renamed = type(transformers.AutoConfig.for_model(kind)).attribute_map
    sizes = {renamed.get(name, name): size for size, names in SIZES.items() for name in names.split()}
    config = transformers.AutoConfig.for_model(kind, **{name: size for name, size in sizes.items() if name in usual})
    return hub_models.varied(transformers.AutoModel.from_config(config))


def call(model):
    if model.main_input_name == "pixel_values":
        return model(torch.randn(2, 3, 16, 16, device=hub_models.DEVICE))
    options = {"decoder_input_ids": hub_models.IDS} if model.config.is_encoder_decoder else {}
    return model(hub_models.IDS, **options, **{"use_cache": False} if hasattr(model.config, "use_cache") else {})


@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in ALWAYS else pytest.mark.sweep) for kind in LANGUAGE + VISION]
)
def test_its_blocks_fuse_and_agree(kind):
    verdict = rewriting.judged(small(kind), call)
    assert verdict.error < 0.05 and (verdict.planned or verdict.rules)
