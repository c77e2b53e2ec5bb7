"""8-bit attention against float64, and the calls that it leaves to PyTorch."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU, TRITON, Place

import onepass
from onepass.attention import ops, plan
from onepass.runtime import control
from onepass.runtime.device import Device, facts

BF16, F16 = torch.bfloat16, torch.float16
HOPPER = GPU and facts(0).sm == 90
BOUND = {"int8": 0.02, "fp8": 0.04}


def exact(q, k, v, mask=None, is_causal=False, scale=None, **_):
    q, k, v = q.double(), *(x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device)
    seen = (seen.tril() if is_causal else seen) & (True if mask is None else mask)
    scores = (q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)).masked_fill(~seen, -torch.inf)
    return scores.softmax(-1).masked_fill(~seen, 0) @ v


def error(got, true):
    return ((got.double() - true).norm() / true.norm()).item()


def alike(got, other):
    """On a GPU, another layout may add the sample up in another order, and so change a few codes."""
    return error(got, other.double()) < 0.005 if GPU else torch.equal(got, other)


class Way(Place):
    values = "int8"

    def attend(self, *args, **options):
        return onepass.attention(*args, values=self.values, **options)

    def qkv(self, B, heads, L, S, D, key_heads=None, dtype=BF16):
        return self.randn(B, heads, L, D, dtype=dtype), *(
            self.randn(B, key_heads or heads, S, D, dtype=dtype) for _ in "kv"
        )

    def check(self, *args, room=1, **options):
        got = self.attend(*args, **options)
        assert got.shape == args[0].shape and got.dtype == args[0].dtype
        assert error(got, exact(*args, **options)) <= room * BOUND[self.values]
        return got


@pytest.fixture(params=["reference int8", "reference fp8", "triton int8", *["triton fp8", "portable int8"] * HOPPER])
def way(request):
    name, values = request.param.split()
    if name != "reference" and not TRITON:
        pytest.skip("Triton is not installed")
    tile = plan.portable_tile(128, facts(0)) if name == "portable" else None
    with control.under(control.Control(forced="triton" if tile else name, plan=tile)):
        made = Way("triton" if tile else name, "cuda" if GPU else "cpu")
        object.__setattr__(made, "values", values)
        yield made


@pytest.mark.parametrize(("D", "dtype", "causal"), [(128, BF16, False), (64, F16, False), (128, BF16, True)])
def test_the_error_on_normal_inputs_and_that_calls_repeat(way, D, dtype, causal):
    L, S = (1000, 3000) if GPU else (200, 600)
    q, k, v = way.qkv(2 if GPU else 1, 4 if GPU else 2, L, S, D, 2 if GPU else 1, dtype)
    got = way.check(q, k, v, is_causal=causal, enable_gqa=True)
    assert error(got, exact(q, k, v, is_causal=causal)) > 0.005  # 16 bits would be closer
    assert torch.equal(got, way.attend(q, k, v, is_causal=causal, enable_gqa=True))


@pytest.mark.parametrize("causal", [False, True])
def test_lengths_around_a_block_align_as_in_pytorch(way, causal):
    for L, S in (1, 1), (127, 129), (129, 127), (1, 300), (200, 1), (70, 260), *[(193, 128), (700, 385)] * GPU:
        q, k, v = way.qkv(1, 2, L, S, 64)
        got = way.check(q, k, v, is_causal=causal, room=1.4)  # few numbers
        assert error(got, F.scaled_dot_product_attention(q, k, v, is_causal=causal).double()) < 0.06


def test_slices_of_one_buffer_and_other_strides(way):
    q, k, v = way.randn(2, 130, 3, 2, 40, dtype=BF16).permute(2, 0, 3, 1, 4)
    got = way.check(q, k, v, scale=-0.12)
    assert got.transpose(1, 2).is_contiguous()
    assert alike(got, way.attend(q.contiguous(), k.contiguous(), v.contiguous(), scale=-0.12))
    if not GPU or way.values == "int8":  # each layout is compiled
        shifted = torch.cat([k.new_zeros(1), k.flatten()])[1:].view(k.shape)
        assert alike(got, way.attend(q, shifted, v.mT.contiguous().mT, scale=-0.12))


def test_other_numbers_of_dimensions_and_empty_ones(way):
    q, k, v = way.qkv(2, 2, 9, 20, 64)
    mask = way(torch.rand(2, 1, 1, 20) < 0.7)
    whole = way.attend(q, k, v, mask)
    assert alike(way.attend(q[1], k[1], v[1], mask[1, 0, 0]), whole[1])
    assert alike(way.attend(q[None], k[None], v[None], mask.expand(2, 2, 9, 20))[0], whole)
    assert torch.equal(way.attend(q, k[:, :, :0], v[:, :, :0]), torch.zeros_like(q))
    assert way.attend(q[:, :, :0], k, v, mask).shape == (2, 2, 0, 64)
    assert way.attend(q[:0], k[:0], v[:0], mask[:0]).shape == (0, 2, 9, 64)


@pytest.mark.parametrize("causal", [False, True])
def test_what_a_mask_hides_has_no_effect(way, causal):
    L, S = (900, 1000) if GPU else (140, 400)
    (q, k, v), places = way.qkv(4, 2, L, S, 64), torch.arange(S)
    shown = [places < 200, places >= 135, (torch.rand(S) < 0.5) & (places // 128 != 1), places < 0]
    mask = way(torch.stack(shown))[:, None, None]
    got = way.check(q, k, v, mask, is_causal=causal)
    spoilt = k.masked_fill(~mask.mT, torch.nan), v.masked_fill(~mask.mT, torch.inf)
    assert torch.equal(got, way.attend(q, *spoilt, mask, is_causal=causal))
    assert not got[3].any() and got[1, :, :135].any() != causal


@pytest.mark.parametrize("kind", ["a mean of 1000", "a large channel", "large values", "tiny values", "silent values"])
def test_inputs_that_defeat_plain_scales(way, kind):
    q, k, v = way.qkv(1, 2, 64, 512, 64, dtype=F16 if kind == "a mean of 1000" else BF16)
    if kind == "a mean of 1000":
        k[..., 5] += 1000
    elif kind == "a large channel":
        v[..., 7] *= 12
    elif kind == "silent values":
        v[:, :, 128:256] = v[:, :, 384:] = 0
    else:
        v *= 1e20 if kind == "large values" else 1e-20
    got, true = way.check(q, k, v, room=1.1), exact(q, k, v)
    assert error(got[..., 8:], true[..., 8:]) <= 1.1 * BOUND[way.values]


def test_one_key_100_times_the_others(way):
    """It takes all the weight of half the queries. The others must not suffer from its scale."""
    q, k, v = way.qkv(1, 2, 128, 2048, 64)
    k[:, :, 77] *= 100
    got, true = way.attend(q, k, v), exact(q, k, v)
    score = (q.double() @ k[:, :, 77, :, None].double())[..., 0] / 8
    for rows in score > 20, score < -20:
        assert error(got[rows], true[rows]) <= 1.25 * BOUND[way.values]


def test_many_tiny_weights_still_add_up(way):
    S = 4096 if way.interpreted else 32768
    q, k, v = (torch.zeros(1, 2, count, 64, dtype=BF16, device=way.device) for count in (3, S, S))
    q[..., 0], k[:, :, 0, 0], v[:, :, 1:] = 8, 13, 1
    true = exact(q, k, v)
    assert S < 32768 or abs(true.mean() - 0.069) < 0.001
    assert error(way.attend(q, k, v), true) < 0.06


def test_large_scores_and_none_at_all(way):
    q, k, v = way.qkv(1, 2, 128, 300, 64)
    assert error(way.attend(k * 1000, k, v), v.double()) <= BOUND[way.values]
    assert error(way.attend(q * 0, k, v, is_causal=True), exact(q * 0, k, v, is_causal=True)) <= BOUND[way.values]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_and_stays_in_its_head(way, bad):
    q, k, v = way.qkv(2, 2, 8, 300, 64)
    clean = way.attend(q, k, v)
    q[0, 0, 3, 1] = k[0, 1, 200, 2] = v[1, 0, 10, 3] = bad
    got = way.attend(q, k, v)
    assert got[0, 0, 3].isnan().all() and got[0, 1].isnan().all() and got[1, 0, :, 3].isnan().all()
    assert torch.equal(got[0, 0, :3], clean[0, 0, :3]) and torch.equal(got[1, 1], clean[1, 1])


def test_random_calls(way, round):
    draw = random.Random(round)
    most, D, group = 1500 if GPU else 200, draw.choice([8, 33, 64, 80, 128]), draw.choice([1, 3])
    q, k, v = way.qkv(2, group, draw.randint(30, most), S := draw.randint(30, most), D, 1, draw.choice([BF16, F16]))
    mask = way(torch.arange(S) < torch.tensor([[S], [draw.randint(1, S)]]))[:, None, None]
    way.check(q, k, v, draw.choice([None, mask]), is_causal=draw.random() < 0.5, enable_gqa=True, room=1.2)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "gfx1201"])
def test_the_tiles_of_other_chips(on_triton, arch):
    tile = plan.portable_tile(128, Device(arch, 32))
    q, k, v = (on_triton.randn(1, 2, 200, 128, dtype=BF16) for _ in "qkv")
    with control.under(replace(control.current.get(), plan=tile)):
        assert error(onepass.attention(q, k, v, is_causal=True), exact(q, k, v, is_causal=True)) <= 0.02


def _left_to_pytorch():
    q, k, v = (torch.randn(2, 4, 9, 16, dtype=BF16, device="cuda" if GPU else "cpu") for _ in "qkv")
    wide, bias = q.repeat(1, 1, 1, 9), torch.randn_like(q[..., :9])
    yield "too short|gain nothing", (q, k, v), {"is_causal": True}
    yield "bfloat16 and float16", (q.float(), k.float(), v.float()), {}
    yield "gradient", (q.clone().requires_grad_(), k, v), {}
    yield "dropout", (q, k, v), {"dropout_p": 0.5}
    yield "channels", (wide, wide, wide), {}
    yield "channels", (q, k, v[..., :8]), {}
    yield "broadcast", (q, k[:1], v[:1]), {}
    yield "mask", (q, k, v, bias), {}
    yield "mask", (q, k, v, bias > -1), {}


@pytest.mark.parametrize("number", range(9))
def test_other_calls_get_pytorchs_bits_and_explain_says_why(number):
    words, args, options = list(_left_to_pytorch())[number]
    results = []
    for function in onepass.attention, F.scaled_dot_product_attention:
        torch.manual_seed(1)
        results.append(function(*args, **options))
    assert torch.equal(*results) and results[0].requires_grad == args[0].requires_grad
    (call,) = onepass.explain(onepass.attention, *args, **options).calls
    assert call.backend == "pytorch" and any(each in call.reason for each in words.split("|"))
    if number:
        with onepass.backend("triton"), pytest.raises(RuntimeError, match="cannot run attention"):
            onepass.attention(*args, **options)


def test_a_mask_and_causal_together_on_pytorchs_path():
    q, k, v = torch.randn(3, 2, 2, 9, 8, dtype=torch.float64)
    mask = torch.arange(9) % 3 != 1
    for given in mask, torch.zeros(9, dtype=torch.float64).masked_fill(~mask, -torch.inf):
        assert error(onepass.attention(q, k, v, given, is_causal=True), exact(q, k, v, mask, True)) < 1e-12


X = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("args", "options", "kind", "message"),
    [
        ((X, [1], X), {}, TypeError, "key must be a tensor"),
        ((X.long(), X, X), {}, TypeError, "query must have dtype"),
        ((X, X, X.half()), {}, TypeError, "value's dtype must be float32"),
        ((X[0, 0, 0], X, X), {}, ValueError, "query must have shape"),
        ((X, X[:, :2], X[:, :2]), {}, ValueError, "enable_gqa=True"),
        ((X, X[:, :3], X[:, :3]), {"enable_gqa": True}, ValueError, "heads that divide the query's 4, got 3"),
        ((X, X[..., :4], X), {}, ValueError, "key must have the query's 8 channels, got 4"),
        ((X, X, X[:, :, :4]), {}, ValueError, "as many tokens as key, 5, got 4"),
        ((X, X.to("meta"), X), {}, ValueError, "key must be on the device"),
        ((X, X, X, X > 0), {}, ValueError, r"attn_mask must broadcast to \(2, 4, 5, 5\)"),
        ((X, X, X, X.long()), {}, TypeError, "attn_mask must have dtype"),
        ((X, X, X), {"scale": torch.nan}, ValueError, "scale must be finite"),
        ((X, X, X), {"is_causal": 1}, TypeError, "is_causal must be True or False"),
        ((X, X, X), {"dropout_p": 2}, ValueError, "dropout_p must be from 0 to 1"),
        ((X, X, X), {"values": "int4"}, ValueError, "values must be"),
    ],
)
def test_errors(args, options, kind, message):
    with pytest.raises(kind, match=message):
        onepass.attention(*args, **options)


def test_a_repeated_short_call_is_checked_once_and_a_changed_one_again(monkeypatch):
    x, checked = torch.randn(2, 3, 11, 8), []
    monkeypatch.setattr(ops, "_checked", lambda *args, check=ops._checked: checked.append(1) or check(*args))
    for _ in range(3):
        assert torch.equal(onepass.attention(x, x, x), F.scaled_dot_product_attention(x, x, x))
    assert len(checked) == 1
    with pytest.raises(ValueError, match="as many tokens"):
        onepass.attention(x, x, x[:, :, :4])


def test_the_planner_leaves_decoding_short_sequences_and_fast_chips_alone():
    least = plan.crossover(Device("sm_90", 132), 128)
    assert plan.pays(plan.Work(24, 24, 4608, 4608, False), least) and plan.pays(
        plan.Work(32, 8, 8192, 8192, True), least
    )
    for work in (
        (4096, 1024, 1, 100_000),
        (4096, 4096, 197, 197),
        (40, 40, 32760, 512),
        (96, 96, 2048, 2048),
        (1, 1, 4096, 4096),
    ):
        assert not plan.pays(plan.Work(*work, False), least)
    assert plan.crossover(Device("sm_100", 148), 128) is plan.crossover(Device("sm_90", 132), 32) is None


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_every_way_to_share_the_last_tiles(on_triton, causal):
    for B in 1, 2, 3, 4, 5, 7:
        q, k, v = (on_triton.randn(B, 2, 5000, 64, dtype=BF16) for _ in "qkv")
        got = onepass.attention(q, k, v, is_causal=causal)
        assert torch.equal(got[-1:], onepass.attention(q[-1:], k[-1:], v[-1:], is_causal=causal))
        true = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
        assert ((got - true).norm(dim=-1) / true.norm(dim=-1)).max() < 0.2


def test_the_operator_suits_the_compiler():
    q, k, v = torch.randn(3, 1, 40, 2, 16, dtype=BF16).transpose(2, 3)
    torch.library.opcheck(torch.ops.onepass.attention.default, (q, k, v, None, True, 0.3, None))
    compiled = torch.compile(onepass.attention, backend="eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(q, k, v, is_causal=True), F.scaled_dot_product_attention(q, k, v, is_causal=True))


@pytest.mark.gpu
def test_a_long_call_takes_8_bits_by_itself_in_graphs_too_and_little_memory():
    q, k, v = (torch.randn(2, 4, 12000, 128, dtype=BF16, device="cuda") for _ in "qkv")
    if plan.crossover(facts(0), 128) is None:
        pytest.skip("8 bits do not pay on this GPU")
    assert "attention_keys" in str(onepass.explain(onepass.attention, q, k, v))
    torch.cuda.reset_peak_memory_stats()
    before, got = torch.cuda.memory_allocated(), onepass.attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - before < 2.7 * q.nbytes
    assert error(got[:, :, -64:], exact(q[:, :, -64:], k, v)) <= 0.04
    assert torch.equal(
        torch.compile(onepass.attention, backend="aot_eager", fullgraph=True, dynamic=True)(q, k, v), got
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = onepass.attention(q, k, v)
    graph.replay()
    assert torch.equal(captured, got)
    with torch.autocast("cuda", BF16):
        assert torch.equal(onepass.attention(q.float(), k.float(), v), got)
