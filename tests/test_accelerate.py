"""`accelerate` against the unmodified model. Float64 makes any change of function stand far above rounding."""

import copy
import importlib.util
import inspect
import io
import random
import subprocess
import sys
import weakref
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

import onepass

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
N = 16
F32, F64, BF16 = torch.float32, torch.float64, torch.bfloat16


def randn(*shape, dtype=F32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def pair(model, dtype=F32):
    """The model, with no weight left at 0 or 1, an accelerated copy, and its report."""
    model = model.to(DEVICE, dtype).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    fast = copy.deepcopy(model)
    return model, fast, onepass.accelerate(fast)


def kernels(model, *args, **kwargs):
    return [call.op for call in onepass.explain(model, *args, **kwargs).calls]


def assert_near(got, expected, tolerance):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert (got.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def assert_same(model, fast, *args, tolerance=2e-5, **kwargs):
    """Outputs, and the gradients of parameters and inputs."""
    args = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
    found = []
    for each in fast, model:
        outputs = [y for y in tree_leaves(each(*args, **kwargs)) if torch.is_tensor(y)]
        loss = sum((y * torch.arange(y.numel(), device=DEVICE).view(y.shape).sin()).sum() for y in outputs)
        leaves = [leaf for leaf in (*args, *each.parameters()) if leaf.requires_grad]
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        found.append([*outputs, torch.cat([gradient.flatten() for gradient in gradients])])
    for got, expected in zip(*found, strict=True):
        assert_near(got, expected, tolerance)


@pytest.fixture(scope="module")
def timm():
    """timm imports torchvision for its data loaders, which PyTorch's CPU build has no wheel of on PyPI."""
    parts = "", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"
    with pytest.MonkeyPatch.context() as patch:
        for part in () if importlib.util.find_spec("torchvision") else parts:
            patch.setitem(sys.modules, "torchvision" + part, MagicMock(FrozenBatchNorm2d=type("Frozen", (), {})))
        return pytest.importorskip("timm")


@pytest.fixture
def uncompiled():
    """Numba takes seconds for each mix of dtypes, so on a CPU only float32 runs its kernels."""
    with onepass.backend("triton" if DEVICE == "cuda" else "reference"):
        yield


def library(path):
    module, name = path.rsplit(".", 1)
    pytest.importorskip(module.split(".")[0])
    return getattr(importlib.import_module(module), name)


def modeling(model, name):
    return library(f"transformers.models.{model}.modeling_{model}.{name}")


class Custom(nn.LayerNorm):
    """Computes `function(self, x)`."""

    def __init__(self, function):
        super().__init__(N, eps=0.1)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def rms(x, eps=0.1, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


class Plain(nn.LayerNorm):
    pass


class Gated(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.a, self.b, self.act, self.out = nn.Linear(N, N), nn.Linear(N, N), act or nn.SiLU(), nn.Linear(N, N)

    def forward(self, x):
        return self.out(self.act(self.a(x)) * self.b(x))


def small():
    return nn.Sequential(nn.Linear(N, N), nn.LayerNorm(N), nn.GELU(), Gated(), nn.RMSNorm(N))


SMALL = ["norm", "activation", "activation", "norm"]
EQUAL = {
    "layer_norm": lambda: nn.LayerNorm(N, eps=0.1),
    "two dimensions": lambda: nn.LayerNorm((N, N), bias=False),
    "subclass": lambda: Plain(N, elementwise_affine=False),
    "rms_norm": lambda: nn.RMSNorm(N),
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "offset": lambda: Custom(lambda m, x: (m.weight + 1) * rms(x) + m.bias),
    "divided": lambda: Custom(lambda m, x: x / (m.eps + (x * x).mean(dim=-1, keepdim=True)).sqrt() * m.weight),
    "functional": lambda: Custom(lambda m, x: F.layer_norm(x, m.weight.shape, m.weight, None, 0.3)),
    "swiglu": Gated,
    "geglu": lambda: Gated(nn.GELU()),
    "geglu_tanh": lambda: Gated(nn.GELU("tanh")),
}
SEEN = []
OTHER = {
    "another dimension": lambda m, x: rms(x, dim=1) * m.weight,
    "channels first": lambda m, x: F.layer_norm(x.transpose(1, 2), (N,)).transpose(1, 2),
    "by rank": lambda m, x: rms(x, dim=1 if x.dim() == 3 else -1),
    "by value": lambda m, x: rms(x) if x.mean() < 9 else x,
    "eps outside": lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-12),
    "unbiased": lambda m, x: (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + m.eps).rsqrt(),
    "scaled": lambda m, x: rms(x) * 1.000001,
    "other offset": lambda m, x: rms(x) * (2 + m.weight),
    "one minus": lambda m, x: rms(x) * (1 - m.weight),
    "clipped": lambda m, x: F.gelu(x).clamp(-100, 100),
    "quick": lambda m, x: x * torch.sigmoid(1.702 * x),
    "detached": lambda m, x: rms(x) * m.weight.detach(),
    "no gradient": torch.no_grad()(lambda m, x: rms(x)),
    "rounded": lambda m, x: rms(x).to(BF16).to(x.dtype),
    "noisy": lambda m, x: rms(x) + 0 * torch.rand(()),
    "storing": lambda m, x: setattr(m, "last", x.detach()) or rms(x),
}


@pytest.mark.parametrize("name", EQUAL)
def test_what_computes_a_known_function_is_swapped(name, uncompiled):
    model, fast, report = pair(EQUAL[name](), F64)
    x = randn(2, N, N, dtype=F64)
    assert "" in report.swapped and not report.left and len(kernels(fast, x)) == 1
    assert_same(model, fast, x, tolerance=1e-13)


@pytest.mark.parametrize("name", OTHER)
def test_what_computes_something_else_is_left(name):
    module = Custom(OTHER[name])
    state = torch.get_rng_state()
    report = onepass.accelerate(module)
    assert "forward" not in vars(module) and not report.swapped and report.left[""] in str(report)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_forward_with_effects_is_left_and_not_run():
    class Logging(nn.LayerNorm):
        def forward(self, x):
            SEEN.append(x)
            return super().forward(x)

    class Skipping(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) if random.random() < 2 else x

    replaced, state = nn.LayerNorm(N), random.getstate()
    replaced.forward = torch.neg
    report = onepass.accelerate(nn.Sequential(Logging(N), Skipping(N), replaced))
    assert list(report.left) == ["0", "1", "2"] and not SEEN and random.getstate() == state


NORMS = {
    "torch": lambda: nn.LayerNorm(N),
    "llama": lambda: modeling("llama", "LlamaRMSNorm")(N, 0.1),
    "gemma": lambda: modeling("gemma", "GemmaRMSNorm")(N, 0.1),
    "t5": lambda: modeling("t5", "T5LayerNorm")(N, 0.1),
    "cohere": lambda: modeling("cohere", "CohereLayerNorm")(N, 0.1),
    "diffusers": lambda: library("diffusers.models.normalization.RMSNorm")(N, 0.1, bias=True),
    "fp32": lambda: library("diffusers.models.normalization.FP32LayerNorm")(N, 0.1),
    "new gelu": lambda: library("transformers.activations.NewGELUActivation")(),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("weights, input", [(F32, F32), (F32, BF16), (BF16, BF16)])
@pytest.mark.parametrize("autocast", [False, True])
def test_result_types_are_the_originals(name, weights, input, autocast, uncompiled):
    model, fast, _ = pair(NORMS[name](), weights)
    x = randn(2, 3, N, dtype=input)
    with torch.autocast(DEVICE, BF16, autocast), torch.no_grad():
        if (name, DEVICE, autocast) == ("torch", "cuda", False) and weights != input:
            pytest.skip("PyTorch does not take this mix on a GPU")
        assert len(kernels(fast, x)) == 1
        assert_near(fast(x), model(x), 1e-6 if input == F32 else 1e-2)


def test_a_llama_norm_differs_by_its_early_rounding_alone(uncompiled):
    model, fast, _ = pair(modeling("llama", "LlamaRMSNorm")(N, 0.1), BF16)
    x = randn(64, N, dtype=BF16)
    normed = rms(x.double())
    once, twice = (normed * model.weight).to(BF16), normed.to(BF16) * model.weight
    assert (fast(x) != once).sum() <= 1 and (model(x) != twice).sum() <= 1 and (once != twice).sum() > 100


def test_library_modules_that_differ_are_left():
    modules = nn.ModuleList([
        modeling("convnext", "ConvNextLayerNorm")(N, data_format="channels_first"),
        modeling("qwen3_next", "Qwen3NextRMSNormGated")(N),
        modeling("cohere", "CohereLayerNorm")((2, N)),
        library("transformers.activations.QuickGELUActivation")(),
        library("transformers.activations.ClippedGELUActivation")(-10, 10),
    ])  # fmt: skip
    report = onepass.accelerate(modules)
    assert list(report.left) == list("01234") and not report.swapped


def test_an_optional_argument_is_never_ignored():
    class Optional(nn.RMSNorm):
        def forward(self, x, gate=None):
            return super().forward(x if gate is None else x * F.silu(gate))

    model, fast, _ = pair(Optional(N))
    x, gate = randn(2, N), randn(2, N)
    assert kernels(fast, x) == ["norm"] and not kernels(fast, x, gate) and torch.equal(fast(x, gate), model(x, gate))


SIZES = dict(hidden_size=N, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=32)
TOKENS = dict(bos_token_id=0, eos_token_id=1, pad_token_id=0)


def transformer(name, **config):
    transformers = pytest.importorskip("transformers")
    kind = transformers.AutoModelForCausalLM if name == "llama" else transformers.AutoModel
    return kind.from_config(transformers.AutoConfig.for_model(name, **SIZES, **TOKENS, **config))


@pytest.mark.parametrize("name, launches", [("gpt2", 4), ("bert", 4), ("vit", 4), ("llama", 4), ("phi3", 4)])
def test_transformers_models(name, launches):
    model, fast, report = pair(transformer(name, **(dict(image_size=8, patch_size=4) if name == "vit" else {})))
    x = randn(2, 3, 8, 8) if name == "vit" else torch.randint(32, (2, 5), device=DEVICE)
    assert len(kernels(fast, x)) == launches and not report.left
    assert_same(model, fast, x)


def test_norms_of_one_class_run_the_kernel_at_every_width():
    class Scaled(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(width))

        def forward(self, x):
            return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    model, fast, _ = pair(nn.Sequential(Scaled(16), nn.Linear(16, 8), Scaled(8)))
    assert kernels(fast, x := randn(3, 16)) == ["norm", "norm"]
    assert_same(model, fast, x)


def test_a_size_that_a_forward_reads_is_each_modules_own():
    class Gated(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight, self.up = nn.Parameter(torch.ones(width)), nn.Linear(width, width)

        def forward(self, x):
            return F.silu(self.up(x)) * x * self.weight / self.weight.shape[0]

    for width in 16, 8:
        model, fast, _ = pair(Gated(width))
        assert_same(model, fast, randn(3, width))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_generating_checkpointing_and_saving(tmp_path):
    model, fast, report = pair(transformer("llama", tie_word_embeddings=True))
    assert report.swapped["model.layers.0.mlp"] == "swiglu" and fast.lm_head.weight is fast.model.embed_tokens.weight
    x = torch.randint(2, 32, (2, 5), device=DEVICE)
    assert torch.equal(*(each.generate(x, max_new_tokens=4, do_sample=False) for each in (model, fast)))
    fast.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path).to(DEVICE)(x).logits, model(x).logits)
    fast.gradient_checkpointing_enable()
    assert_same(model.train(), fast.train(), x, use_cache=False)


def test_flux():
    flux = library("diffusers.FluxTransformer2DModel")(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=N, pooled_projection_dim=N, axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    model, fast, report = pair(flux)
    assert list(report.swapped.values()).count("ada_layer_norm") == 4
    args = randn(2, 6, 4), randn(2, 3, N), randn(2, N)
    kwargs = dict(timestep=randn(2).abs(), img_ids=randn(6, 3), txt_ids=randn(3, 3))
    assert sorted(kernels(fast, *args, **kwargs)) == ["activation"] * 3 + ["norm"] * 12
    assert_same(model, fast, *args, **kwargs)


@pytest.mark.parametrize("name, outcome", [("GELU", "gelu"), ("GEGLU", "geglu"), ("SwiGLU", "swiglu")])
def test_diffusers_activations(name, outcome, uncompiled):
    model, fast, report = pair(library(f"diffusers.models.activations.{name}")(N, N), F64)
    x = randn(2, 3, N, dtype=F64)
    assert report.swapped == {"": outcome} and kernels(fast, x) == ["activation"]
    assert_same(model, fast, x, tolerance=1e-13)


def test_a_modulated_norm_is_one_kernel_until_its_norm_has_a_hook():
    model, fast, _ = pair(library("diffusers.models.normalization.AdaLayerNormZero")(N))
    x, emb, seen = randn(2, 2, N), randn(2, N), []
    assert_same(model, fast, x, emb=emb)
    assert_same(model, fast, x[0], emb=emb)  # which broadcasts as the kernel would not
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x, emb=emb)
    assert "aten::linear" in (ops := {event.name for event in profile.events()}) and "aten::mul" not in ops
    fast.norm.register_forward_hook(lambda *_: seen.append(1))
    assert_same(model, fast, x, emb=emb)
    assert seen == [1]


def test_timm(timm, uncompiled):
    layers = timm.layers
    modules = nn.Sequential(
        layers.LayerNorm(N), layers.RmsNorm(N), layers.Mlp(N), layers.SwiGLU(N), layers.SwiGLUPacked(N, 2 * N),
        layers.GluMlp(N, 2 * N, act_layer=layers.GELUTanh), layers.GluMlp(N, 2 * N), layers.LayerNorm2d(N),
    )  # fmt: skip
    model, fast, report = pair(modules, F64)
    assert [report.swapped[name] for name in "01345"] == ["layer_norm", "rms_norm", "swiglu", "swiglu", "geglu"]
    x = randn(2, N, 3, N, dtype=F64)
    assert set(report.left) == {"6", "7"} and len(kernels(fast, x)) == 6
    assert_same(model, fast, x, tolerance=1e-12)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_transformer_encoder_and_nested_tensors():
    layer = nn.TransformerEncoderLayer(N, 2, 32, 0.0, "gelu", batch_first=True)
    model, fast, _ = pair(nn.TransformerEncoder(layer, 1, nn.LayerNorm(N)))
    x, padding = randn(2, 4, N), torch.arange(8, device=DEVICE).view(2, 4) > 5
    assert kernels(fast, x) == ["norm", "activation", "norm", "norm"]
    assert_same(model, fast, x)
    with torch.no_grad():
        assert_near(fast(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding), 1e-5)
        for layout in torch.strided, torch.jagged:
            nested = torch.nested.nested_tensor([x[0], x[1, :2]], layout=layout)
            assert torch.equal(fast.norm(nested).unbind()[1], model.norm(nested).unbind()[1])
            assert torch.equal(fast.layers[0].activation(nested).unbind()[1], F.gelu(nested).unbind()[1])


def test_identities_hooks_and_a_second_call():
    model, fired = small().to(DEVICE), []
    model.append(model[1])
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: fired.append(module))
    modules, state, classes = list(model.modules()), model.state_dict(keep_vars=True), list(map(type, model.modules()))
    x, text = randn(2, N), repr(model)
    model(x)
    expected, fired[:] = fired[:], []
    first = onepass.accelerate(model)
    assert not fired and onepass.accelerate(model) == first and list(map(type, model.modules())) == classes
    assert list(model.modules()) == modules and repr(model) == text
    assert [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()] == [(k, id(v)) for k, v in state.items()]
    model(x)
    assert fired == expected
    assert "1 x Gated (3): swiglu" in str(first)


@pytest.mark.parametrize("change", ["hook", "backward hook", "global hook", "forward", "child", "setting"])
def test_a_fused_block_follows_later_changes(change, uncompiled):
    model, fast, _ = pair(Gated(nn.GELU()), F64)
    x = randn(2, N, dtype=F64)
    assert_same(model, fast, x, tolerance=1e-13)
    for each in model, fast:
        if change == "hook":
            each.act.register_forward_pre_hook(lambda _, args: args[0] * 2)
        elif change == "backward hook":
            each.act.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,))
        elif change == "forward":
            each.act.forward = torch.tanh
        elif change == "child":
            each.act = nn.ReLU()
        elif change == "setting":
            each.act.approximate = "tanh"
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y * 2) as handle:
        if change != "global hook":
            handle.remove()
        assert_same(model, fast, x, tolerance=1e-13)


def test_a_norm_follows_later_changes():
    model, fast, _ = pair(Custom(lambda m, x: x if m.training else rms(x, m.eps) * m.weight))
    x = randn(2, N)
    for change in lambda m: m, lambda m: setattr(m, "eps", 2.0), nn.Module.train, nn.Module.eval:
        change(model), change(fast)
        assert_same(model, fast, x)
        assert len(kernels(fast, x)) == (not fast.training)


def test_strides_broadcasting_and_errors_are_the_originals():
    model, fast, _ = pair(Custom(lambda m, x: rms(x) * m.weight))
    for x in randn(2, 3, 4, N).permute(1, 2, 0, 3), randn(N, 3).T, randn(3, 1), randn(3, N, dtype=F64):
        assert fast(x).stride() == model(x).stride()
        assert_same(model, fast, x)
    with pytest.raises(RuntimeError, match="must match the size"):
        fast(randn(2, N + 1))


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "meta"])
def test_copies_stay_fast_and_use_their_own_weights(how):
    model, fast, _ = pair(small())
    if how == "meta":
        with torch.device("meta"):
            twin = small()
            onepass.accelerate(twin)
            assert twin(torch.empty(2, N)).shape == (2, N)
        twin.load_state_dict(model.state_dict(), assign=True)
    elif how == "pickle":
        torch.save(fast, file := io.BytesIO())
        twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        twin = copy.deepcopy(fast)
    nn.init.zeros_(fast[1].weight)
    assert kernels(twin, randn(2, N)) == SMALL
    assert_same(model, twin, randn(2, N))


@pytest.mark.parametrize("before", [True, False])
def test_parametrized_weights(before):
    model, x = nn.LayerNorm(N, device=DEVICE), randn(2, N)
    if not before:
        onepass.accelerate(model)
    parametrize.register_parametrization(model, "weight", nn.Softplus())
    untouched = copy.deepcopy(model)
    onepass.accelerate(model)
    assert len(kernels(untouched, x)) == (not before)
    for _ in range(2):
        assert kernels(model, x) == ["norm"]
        assert_near(model(x), F.layer_norm(x, (N,), F.softplus(torch.ones(N, device=DEVICE))), 1e-6)
        if parametrize.is_parametrized(model):
            parametrize.remove_parametrizations(model, "weight")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_compilers_take_the_model():
    model, fast, _ = pair(small())
    x = randn(2, N)
    assert_same(model, torch.compile(fast, fullgraph=True, backend="aot_eager"), x)
    assert_same(model, torch.fx.symbolic_trace(fast), x)
    assert "onepass" not in str(torch.export.export(fast, (x,)).graph)
    assert_near(torch.jit.script(fast)(x), model(x), 1e-6)


def test_a_swapped_module_is_freed_at_once_and_a_replica_uses_its_own_weights():
    model, x = nn.LayerNorm(N, device=DEVICE), randn(2, N)
    onepass.accelerate(model)
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    replica = model._replicate_for_data_parallel()  # as nn.DataParallel does
    replica.weight, replica.bias = model.weight * 2, model.bias + 0
    assert kernels(replica, x) == ["norm"] and torch.equal(replica(x), model(x) * 2)
    alive = weakref.ref(model)
    del model, replica
    assert alive() is None


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match="model must be a torch.nn.Module, got OrderedDict"):
        onepass.accelerate(small().state_dict())


def test_no_other_library_is_imported():
    code = (
        "import sys, torch, onepass; assert onepass.accelerate(torch.nn.LayerNorm(4)).swapped;"
        "assert not {'transformers', 'timm', 'diffusers', 'numba', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
