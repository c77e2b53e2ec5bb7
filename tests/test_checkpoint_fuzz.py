"""A damaged checkpoint must load, or be refused by name with the model unchanged, under caps on memory and time.

`python tests/test_checkpoint_fuzz.py FIRST COUNT` runs those seeds, and prints the first of each kind of fault.
"""

import copy
import json
import math
import random
import re
import signal
import struct
import subprocess
import sys
import tempfile
import traceback
import warnings
import zlib
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import onepass

MEMORY, SECONDS = 128 << 20, 2  # beyond what the process starts with; of processor time for one load
N, K = 8, 16
BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6} | dict.fromkeys("BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0".split(), 8)
BITS |= dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8) | dict.fromkeys("I16 U16 F16 BF16".split(), 16)
BITS |= dict.fromkeys("I32 U32 F32".split(), 32) | dict.fromkeys("I64 U64 F64 C64".split(), 64)
SHAPES = [[], [0], [1], [2], [1, 1], [N], [N, 1], [K, N], [N, K], [1, N, K], [0, 2**40], [2**63, 0], [1] * 70]
LEAVES = "weight bias codes scale input_scale weight_scale weight_scale_inv weight_zero_point input_zero_point"
LEAVES += " scale_weight scale_input comfy_quant activation_scale weight_packed weight_shape k_scale"
LEAVES += " qweight qzeros scales g_idx weight_g_idx weight_global_scale weight_scale_2 zero_point global_scale order"
NAMES = ["", "a", "b", "c", "norm", "scaled_fp8", "steps", "table"]
NAMES += [f"{owner}{leaf}" for owner in ("", "a.", "b.", "c.", "norm.") for leaf in LEAVES.split()]
WORDS = "row tensor stored 1x128 128x128 float16 int float channel group block token fp8 compressed-tensors Linear"
WORDS += " Embedding mixed-precision float8_e5m2 int8_tensorwise . .. / 0.safetensors 1.safetensors config.json"
WORDS += " gptq gptq_v2 awq mxfp4 nvfp4 mxfp8 int4 NVFP4 MXFP8 modelopt pack-quantized nvfp4-pack-quantized"
VALUES = [None, True, False, 0, 1, -1, 4, 4.0, 8.0, 16, 128.0, 256, 2**31, 2**40, 2**63, 2**64, 10**400, math.nan]
VALUES += [[], {}, [[]], [None], {"": {}}, [128, 128], [128.0, 128.0], [True, 128], "\0", "\ud800", "é", "x" * 5000]
VALUES += ["re:(", "re:.*", "re:a{99999999999}", "re:(?a)(?u)", "re:" + "(" * 2000, *WORDS.split()]


def network():
    model = nn.ModuleDict({"a": nn.Linear(K, N), "norm": nn.LayerNorm(N), "b": nn.Embedding(N, K)})
    model.c = nn.Linear(K, N, bias=False)
    model.c.weight = model.b.weight
    model.register_buffer("steps", torch.zeros((), dtype=torch.int64))
    model.register_buffer("table", torch.zeros(N), persistent=False)
    return model


def tensor(dtype, *shape, byte=0x3C):
    return {"dtype": dtype, "shape": list(shape), "data": bytes([byte]) * (math.prod(shape) * BITS[dtype] // 8)}


def formats():
    """Each has tensors, and JSON documents under the names of the places where they go."""
    rest = {key: tensor("F32", N) for key in ("a.bias", "norm.weight", "norm.bias", "table")}
    rest |= {"b.weight": tensor("F32", N, K), "steps": tensor("I64")}
    fp8, int8, one, rows = tensor("F8_E4M3", N, K), tensor("I8", N, K), tensor("F32"), tensor("F32", N, 1)

    def native(**settings):
        layers = {"a": settings | {"dtype": "float32"}}
        return {"onepass": {"version": 1, "fused": False, "tied": {"c.weight": "b.weight"}, "layers": layers}}

    def compressed(weights, inputs):
        common = {"num_bits": 8, "type": "int", "symmetric": True}
        group = {"targets": ["re:a$", "Linear"], "weights": common | weights, "input_activations": common | inputs}
        config = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"g": group}}
        return {"config": {"quantization_config": config | {"sparsity_config": {"format": "dense"}}}}

    scaled = {"a.weight": fp8, "a.weight_scale": one, "a.input_scale": one}
    by_rows = {"a.weight": int8, "a.weight_scale": rows}
    by_block = {"a.weight": int8, "a.weight_scale": tensor("BF16", 1, 1), "a.input_scale": one}
    found = [
        ({"a.codes": int8, "a.scale": rows}, native(per="row", inputs="row", rotation=16)),
        ({"a.codes": fp8, "a.scale": one, "a.input_scale": one}, native(per="tensor", inputs="stored", rotation=None)),
        (by_rows, {"descriptor": {"format": "int8_tensorwise", "convrot": True, "params": {"convrot_groupsize": 4}}}),
        (scaled, {"_quantization_metadata": {"layers": {"a": {"format": "float8_e4m3fn"}}}}),
        ({"a.weight": fp8, "a.scale_weight": one, "a.scale_input": one, "scaled_fp8": tensor("F8_E4M3", 0)}, {}),
        (
            {"a.weight": fp8, "a.weight_scale_inv": tensor("F32", 1, 1)},
            {"config": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}},
        ),
        (
            by_rows | {"a.weight_zero_point": tensor("I8", N, 1, byte=0)},
            compressed({"strategy": "group", "group_size": 128}, {"strategy": "token", "dynamic": True}),
        ),
        (by_block, compressed({"strategy": "block", "block_structure": [128, 128]}, {"strategy": "tensor"})),
        (scaled | {"b.weight": fp8, "b.weight_scale": rows}, {}),
    ]
    summed, checked = {"a.codes": int8, "a.scale": rows}, native(per="row", inputs="row", rotation=None)
    sums = {key: f"{zlib.crc32(spec['data']):08x}" for key, spec in (rest | summed).items()}
    checked["onepass"] |= {"version": 2, "checksums": sums}
    packed = compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True})
    packed["config"]["quantization_config"]["format"] = "pack-quantized"
    shape = tensor("I64", 2) | {"data": struct.pack("<2q", N, K)}
    modelopt = {"config": {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}}}
    settings = {"version": 1, "codes": "int8", "per": "row", "inputs": "row", "rotation": 4}
    found += [
        (summed, checked),
        ({"a.weight_packed": tensor("I32", N, K // 4), "a.weight_shape": shape, "a.weight_scale": rows}, packed),
        ({"a.weight": fp8, "a.weight_scale": tensor("U8", 1, 1, 1, 1), "a.k_scale": one}, modelopt),
        (summed | {"a.rotation": tensor("I64")}, {"settings": settings}),
    ]
    return [(rest | tensors, documents) for tensors, documents in found + packed_formats(shape)]


def packed_formats(shape):
    def config(method, **settings):
        return {"config": {"quantization_config": {"quant_method": method, **settings}}}

    def compressed(form, **weights):
        return config(
            "compressed-tensors", format=form, config_groups={"g": {"targets": ["Linear"], "weights": weights}}
        )

    def native(format, group, **flags):
        settings = {
            "format": format,
            "group": group,
            "zero_point": False,
            "order": False,
            "inputs": None,
            "dtype": "float32",
        }
        return {
            "onepass": {
                "version": 1,
                "fused": False,
                "tied": {"c.weight": "b.weight"},
                "layers": {"a": settings | flags},
            }
        }

    nibbles, fp8, one = tensor("U8", N, K // 2), tensor("F8_E4M3", N, K), tensor("F32")
    e4m3, powers, halves = (tensor(kind, N, 1) for kind in ("F8_E4M3", "U8", "F16"))
    groups, order = tensor("I32", K, byte=0), tensor("I32", K) | {"data": struct.pack(f"<{K}i", *reversed(range(K)))}
    transposed = {"a.scales": tensor("F16", 1, N), "a.qzeros": tensor("I32", 1, N // 8)}
    int4 = {"a.weight_packed": tensor("I32", N, K // 8), "a.weight_shape": shape, "a.weight_scale": halves}
    int4 |= {"a.weight_zero_point": tensor("I32", N // 8, 1), "a.weight_g_idx": groups}
    ours = {"a.codes": nibbles, "a.scale": halves, "a.zero_point": tensor("U8", N, 1, byte=3), "a.order": order}
    return [
        (
            transposed | {"a.qweight": tensor("I32", K // 8, N), "a.g_idx": groups},
            config("gptq", bits=4, group_size=32, desc_act=True),
        ),
        (
            transposed | {"a.qweight": tensor("I32", K // 4, N), "a.qzeros": tensor("I32", 1, N // 4, byte=0x7F)},
            config("gptq", bits=4, dynamic={"-:b": {}, "+:a": {"bits": 8}}, meta={"quantizer": ["gptqmodel:5.0.0"]}),
        ),
        (
            {"a.weight": nibbles, "a.weight_scale": powers},
            config("modelopt", quant_algo="MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP4"}}),
        ),
        (transposed | {"a.qweight": tensor("I32", K, N // 8)}, config("awq", bits=4, group_size=32, version="gemm")),
        (int4, compressed("pack-quantized", num_bits=4, symmetric=False, strategy="group", group_size=32)),
        (
            {"a.weight_packed": nibbles, "a.weight_scale": e4m3, "a.weight_global_scale": one},
            compressed("nvfp4-pack-quantized", group_size=16),
        ),
        ({"a.weight_packed": nibbles, "a.weight_scale": powers}, compressed("mxfp4-pack-quantized", num_bits=4)),
        ({"a.weight": fp8, "a.weight_scale": powers}, compressed("mxfp8-quantized", num_bits=8)),
        (
            {"a.weight": nibbles, "a.weight_scale": e4m3, "a.weight_scale_2": one, "a.input_scale": one},
            config("modelopt", quant_algo="NVFP4"),
        ),
        (
            {"a.weight": nibbles, "a.weight_scale": tensor("F8_E4M3", 128, 4), "a.weight_scale_2": one},
            {"descriptor": {"format": "nvfp4"}},
        ),
        ({"a.weight": fp8, "a.weight_scale": tensor("U8", 128, 4)}, {"descriptor": {"format": "mxfp8"}}),
        (ours, native("int4", 32, zero_point=True, order=True)),
        ({"a.codes": nibbles, "a.scale": e4m3, "a.global_scale": tensor("F32", N, 1)}, native("nvfp4", 16)),
    ]


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def damage_tree(rng, tree):
    if not (found := list(places(tree))):
        return
    (parent, key), (other, other_key), how = rng.choice(found), rng.choice(found), rng.randrange(8)
    if how == 0:
        del parent[key]
    elif how == 1 and isinstance(parent, dict):
        parent[rng.choice(NAMES)] = parent.pop(key) if rng.randrange(2) else copy.deepcopy(parent[key])
    elif how == 2:
        parent[key] = copy.deepcopy(other[other_key])
    elif how == 3 and type(parent[key]) is int and abs(parent[key]) < 2**64:
        parent[key] = rng.choice([float(parent[key]), parent[key] + 1, parent[key] << 28])
    else:
        parent[key] = copy.deepcopy(rng.choice(NAMES if how == 4 else VALUES))


def damage_tensors(rng, tensors):
    """These leave a well-formed file, so that they get past safetensors."""
    key, how = rng.choice(list(tensors)), rng.randrange(6)
    old = tensors.pop(key) if how < 2 else tensors[key]
    dtype = rng.choice(list(BITS)) if how in (2, 3) or rng.random() < 0.3 else old["dtype"]
    shape = rng.choice(SHAPES) if how == 4 or rng.random() < 0.2 else old["shape"]
    if how:
        name = rng.choice(NAMES) if how in (1, 5) else key
        tensors[name] = tensor(dtype, *shape, byte=rng.choice([0, 0x3C, 0x3C, 0x7F, 0xFF]))


def damage_bytes(rng, data):
    at = rng.randrange(len(data) + 1)
    piece = rng.choice([rng.randbytes(1), rng.randbytes(8), b"", b"9", b"9" * 5000, b"[" * 5000, b"\\ud800"])
    size = (1 << rng.randrange(64)).to_bytes(8, "little")
    cut, overwritten, inserted = data[:at], data[:at] + piece + data[at + len(piece) :], data[:at] + piece + data[at:]
    return rng.choice([cut, overwritten, overwritten, inserted, size + data[8:]])


def write(rng, folder, tensors, documents, faults):
    """Spreads `faults` over the tensors, the documents, the headers and the bytes of each."""
    tensors, documents = dict(tensors), copy.deepcopy(documents)
    shards = ["0.safetensors", "1.safetensors"][: rng.choice([1, 1, 2])]
    prefix = "" if documents.keys() & {"onepass", "settings"} or rng.randrange(5) else "model.diffusion_model."
    parts = ["tensors"] * 3 + [*documents] * 3 + [*shards, rng.choice(shards) + " file"] + ["index"] * (len(shards) > 1)
    hit = rng.choices(parts, k=faults)

    def encoded(name, document):
        box, raw = [document], rng.random() < 0.15
        for _ in range(0 if raw else hit.count(name)):
            damage_tree(rng, box)
        text = json.dumps(box[0] if box else None).encode()
        return damage_bytes(rng, text) if raw and name in hit else text

    texts = {name: encoded(name, document) for name, document in documents.items()}
    if (text := texts.pop("config", None)) is not None:
        (folder / "config.json").write_bytes(text)
    if (text := texts.pop("descriptor", None)) is not None:
        tensors["a.comfy_quant"] = tensor("U8", len(text)) | {"data": text}
    if (text := texts.pop("settings", None)) is not None:
        tensors["a.weight"] = tensor("U8", len(text)) | {"data": text}
    for _ in range(hit.count("tensors")):
        damage_tensors(rng, tensors)
    homes = {prefix + key: shards[place % len(shards)] for place, key in enumerate(tensors)}
    if len(shards) > 1:
        index = {"metadata": {"total_size": 1}, "weight_map": dict(homes)}
        (folder / "model.safetensors.index.json").write_bytes(encoded("index", index))
    for shard in shards:
        header, data = {"__metadata__": {name: text.decode("latin-1") for name, text in texts.items()}}, b""
        for key, spec in tensors.items():
            if homes[prefix + key] == shard:
                span = [len(data), len(data := data + spec["data"])]
                header[prefix + key] = {"dtype": spec["dtype"], "shape": list(spec["shape"]), "data_offsets": span}
        text = encoded(shard, header)
        whole = len(text).to_bytes(8, "little") + text + data
        (folder / shard).write_bytes(damage_bytes(rng, whole) if shard + " file" in hit else whole)


def state(model):
    tensors = [*model.parameters(), *model.buffers()]
    values = [tensor.detach().flatten().view(torch.uint8).tolist() for tensor in tensors if not tensor.is_meta]
    return [*model.modules(), *tensors], values


def attempt(rng, form, faults):
    with torch.device("meta" if rng.randrange(3) == 0 else "cpu"):
        model = network()
    if not model.table.is_meta and rng.randrange(3) == 0:
        model.a = onepass.nn.QuantLinear(model.a)
    parts, values = state(model)
    with tempfile.TemporaryDirectory() as folder:
        write(rng, Path(folder), *form, faults)
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
        try:
            onepass.load_quantized(model, folder)
        except (ValueError, OSError) as error:
            assert faults, "a sound file was refused"
            assert folder in str(error), "the error names no file"
            assert len(str(error).encode(errors="replace")) < 2000, "the error is too long to read"
            now, values_now = state(model)
            assert [*map(id, now)] == [*map(id, parts)] and values_now == values, "the model changed"
            return "refused"
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())), "a tensor was left empty"
    assert model.c.weight is model.b.weight or isinstance(model.c, onepass.nn.QuantLinear), "a tie was lost"
    floats = [parameter for name, parameter in model.named_parameters() if not name.endswith(".codes")]
    assert all(p.dtype.itemsize > 1 and p.is_floating_point() for p in floats), "a parameter is unusable"
    assert model.table.shape == (N,) and model.table.is_floating_point(), "a buffer is unusable"
    return "loaded"


def main(first, count):
    import resource

    def too_slow(*_):
        raise AssertionError("the load took too long")

    forms, outcomes = formats(), Counter()
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    with onepass.backend("reference"):  # so that no compiler runs under the caps
        signal.signal(signal.SIGVTALRM, lambda *_: None)  # the first loads import modules
        for seed in range(6 * len(forms)):
            attempt(random.Random(seed), forms[seed % len(forms)], 0)
        signal.signal(signal.SIGVTALRM, too_slow)
        used = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, used + MEMORY))
        for seed in range(first, first + count):
            rng = random.Random(seed)
            try:
                outcomes[attempt(rng, rng.choice(forms), rng.choice([1, 1, 1, 2, 3]))] += 1
            except Exception as error:
                cause = error.__context__ if isinstance(error, AssertionError) and error.__context__ else error
                frames = traceback.extract_tb(cause.__traceback__)
                frame = [frame for frame in frames if frame is frames[0] or "checkpoint" in frame.filename][-1]
                kind = f"{type(error).__name__} from {Path(frame.filename).name}:{frame.lineno}"
                if not outcomes[kind]:
                    print(f"seed {seed}: {kind}: {error!a:.200}" + f" after {cause!a:.200}" * (cause is not error))
                outcomes[kind] += 1
    print(dict(outcomes))
    return outcomes.keys() != {"loaded", "refused"}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.parametrize("first, count", [(0, 700), pytest.param(700, 30_300, marks=pytest.mark.slow)])
def test_a_damaged_checkpoint_loads_or_is_refused_by_name(first, count):
    # In a process of its own, since safetensors aborts if it cannot allocate.
    done = subprocess.run([sys.executable, __file__, str(first), str(count)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
