"""The command line, the examples and the code in the docs, as a user runs them."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import hub_models
import laspy
import numpy as np
import pytest
import torch
from conftest import GPU
from safetensors.torch import save_file
from typer.testing import CliRunner

import onepass
from onepass.bench import conversions, demo, models, plots, run
from onepass.cli import app

ROOT = Path(__file__).parents[1]


def command(*args):
    result = CliRunner().invoke(app, list(map(str, args)), env={"COLUMNS": "200"})
    return result.exit_code, result.output


def example(name, *args):
    done = subprocess.run([sys.executable, ROOT / "examples" / name, *map(str, args)], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_info_lists_every_op_with_its_backend():
    code, output = command("info")
    assert code == 0
    for name in {name for name in onepass.__all__ if name.islower()} - {
        "accelerate",
        "backend",
        "compile",
        "explain",
        "nn",
        "norm",
        "lora",
        "quantize_model",
        "save_quantized",
        "load_quantized",
    }:
        assert re.search(rf"^ *{name} .*numba", output, re.MULTILINE)


@pytest.mark.slow
def test_bench_checks_then_times_every_op(tmp_path, monkeypatch):
    def no_compiler(function, **options):
        raise RuntimeError("no compiler here")

    monkeypatch.setattr(torch, "compile", no_compiler)  # which also saves a minute
    code, output = command("bench", "--quick", "--json", tmp_path / "times.json")
    assert code == 0 and "compiled could not run some cases: RuntimeError: no compiler here" in output
    results = json.loads((tmp_path / "times.json").read_text())["results"]
    peers = dict.fromkeys(["QuantLinear", "QuantMLP", "quantize_model"], "bf16")
    peers |= {"ball_query": "cdist + topk", "radius_graph": "cKDTree", "knn": "cKDTree", "SetAbstraction": "grouped"}
    peers |= {} if GPU else {"QuantLinear": "float32"}
    if GPU:  # SciPy runs only beside the CPU's kernels, which leaves radius_graph without a peer
        peers |= {"knn": "cdist + topk", "radius_graph": "onepass"}
    peers |= {"grouped_linear": "dense", "QuantExperts": "onepass" if GPU else "bf16", "W4A16": "bf16"}
    for name in set(run.OPS) - {"models", "MoE", "INT4"}:  # which have nothing quick
        result = next(result for result in results if result["op"] == name)
        assert result["error"] <= result["tolerance"] and {"onepass", peers.get(name, "eager")} <= set(
            result["microseconds"]
        )
        assert result["work"] in output


DOWNLOADS = [pytest.mark.slow, pytest.mark.skipif(GPU, reason="it downloads a model")]


@pytest.mark.parametrize("online", [pytest.param(True, marks=DOWNLOADS), False])
def test_the_demo_fits_on_one_screen_with_or_without_a_network(online, tmp_path, monkeypatch):
    if online:
        monkeypatch.setattr(demo, "kernels", lambda device: [])
    else:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    result = CliRunner().invoke(app, ["demo"], env={"COLUMNS": "80"})
    output = " ".join(result.stdout.split())
    assert result.exit_code == 0 and len(result.stdout.splitlines()) <= 24
    assert ("weights are random" in output) != online and float(re.search(r"embeddings is (\S+)", output)[1]) > 0.99
    assert online or len(re.findall(r"\d\.\dx", output)) == 5


def test_the_report(tmp_path):
    assert command("bench", "radius_graph", "--quick", "--cpu", "--report", tmp_path / "made")[0] == 0
    times = json.loads((tmp_path / "made/results.json").read_text())["results"][0]["microseconds"]
    page = (tmp_path / "made/report.md").read_text("utf-8")
    assert "## Other point ops\n\n| Work | Shape | µs | cKDTree |" in page and f"| {times['onepass']:.1f} |" in page
    pictures = re.findall(r"!\[.*\]\((.*)\)", page)
    assert len(pictures) == 3 and all((tmp_path / "made" / name).read_bytes()[1:4] == b"PNG" for name in pictures)


def test_the_headline_plot_shows_the_fastest_peer_and_no_yardstick():
    times = {"onepass": 2.0, "floor": 1.0, "no epilogue": 1.5, "eager": 9.0, "compiled": 6.0}
    results = [run.Result("w", "s", 0, 0, times, op="gemm"), run.Result("w", "wrong", 1, 0, op="gemm")]
    drawn = {name: figure.axes[0].collections[0].get_offsets() for name, figure in plots.figures(results).items()}
    assert drawn["fastest.png"].tolist() == [[3, 0]] and drawn["floor.png"].tolist() == [[0.5, 0]]


@pytest.mark.parametrize("factor", [1.02, float("nan")])
def test_bench_refuses_to_time_a_wrong_result(factor, tmp_path, monkeypatch):
    dequantize = onepass.dequantize
    monkeypatch.setattr(onepass, "dequantize", lambda q: dequantize(q) * factor)
    code, output = command("bench", "dequantize", "--quick", "--json", tmp_path / "times.json")
    assert code == 1 and "WRONG" in output
    assert json.loads((tmp_path / "times.json").read_text())["results"][0]["microseconds"] == {}


@pytest.mark.slow
def test_a_peer_is_timed_through_torch_compile():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    result = run.measure(next(conversions.dequantize(device, True)), device, rounds=1)
    assert result.skipped == {} and {"floor", "compiled"} <= set(result.microseconds)


@pytest.mark.gpu
def test_the_sweep_shows_every_candidate():
    code, output = command("bench", "gemm", "--sweep", "--quick")
    assert code == 0 and "64x64" in output and "128x128" in output


@pytest.mark.parametrize(
    ("args", "message"),
    [(["softmax"], "got 'softmax'; choose from"), (["--sweep"], "needs a GPU"), (["--json", "/no/such/x"], "folder")],
)
def test_bench_refuses_bad_arguments(args, message):
    code, output = command("bench", *args)
    assert code == 2 and message in output


def test_bench_says_what_whole_models_need(monkeypatch):
    monkeypatch.setattr(models, "find_spec", lambda name: None)
    code, output = command("bench", "quantize_model")
    assert code == 2 and "need onepass[models]" in output


def test_the_version():
    assert command("--version") == (0, f"onepass {onepass.__version__}\n")


@pytest.mark.slow
def test_lidar_example(tmp_path):
    survey = laspy.create()
    survey.header.offsets = [637000, 849000, 0]
    survey.x, survey.y, survey.z = (np.random.default_rng(0).random((3000, 3)) * [99, 99, 9] + survey.header.offsets).T
    survey.write(tmp_path / "a.las")
    code, output = example("lidar_height.py", tmp_path / "a.las", "--out", tmp_path / "a.png")
    assert code == 0 and "largest error in height: 0; balls that differ: 0" in output
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "cut.las").write_bytes((tmp_path / "a.las").read_bytes()[: -10 * survey.point_format.size])
    code, output = example("lidar_height.py", tmp_path / "cut.las")
    assert code == 1 and "its header promises 3000" in output


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--pyg",)])
def test_ground_example_from_a_compressed_survey(tmp_path, options):
    """Bushes on a steep slope, where height above the lowest point nearby misleads."""
    if options:
        pytest.importorskip("torch_geometric")
    rng, survey = np.random.default_rng(0), laspy.create()
    x, y, bush = *rng.random((2, 4000)) * 64, rng.random(4000) < 0.3
    survey.x, survey.y, survey.z, survey.classification = x, y, 2 * y + bush * 1.5, 2 - bush
    survey.write(tmp_path / "a.laz")
    code, output = example("lidar_ground.py", tmp_path / "a.laz", "--steps", 100, "--out", tmp_path / "a.png", *options)
    network, threshold = map(float, re.findall(r"(?:network|threshold): ([\d.]+)", output))
    assert code == 0 and network > threshold and (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "cut.laz").write_bytes((tmp_path / "a.laz").read_bytes()[:-5000])
    code, output = example("lidar_ground.py", tmp_path / "cut.laz")
    assert code == 1 and "cannot be read as a LAS or LAZ file" in output


@pytest.mark.slow
def test_gpt2_example_from_a_saved_block(tmp_path):
    shapes = {"x": (40, 64), "gamma": (64,), "beta": (64,), "up": (256, 64), "up_bias": (256,), "down": (64, 256)}
    block = {name: torch.randn(shape).bfloat16() / 8 for name, shape in (shapes | {"down_bias": (64,)}).items()}
    save_file(block | {"eps": torch.tensor(1e-5)}, tmp_path / "block.safetensors")
    code, output = example("gpt2_mlp.py", tmp_path / "block.safetensors")
    errors = [float(line.split()[-3]) for line in output.splitlines() if line.startswith("onepass")]
    assert code == 0 and len(errors) == 4 and all(1e-3 < error < 0.06 for error in errors)


@pytest.mark.slow
def test_gradient_error_example(tmp_path):
    code, output = example("gradient_error.py", "--steps", 2, "--out", tmp_path / "a.png")
    composed, pytorch, ours = (float(line.split()[-1]) for line in output.splitlines()[-3:])
    assert code == 0 and 0 < ours < composed and ours < 1.1 * pytorch
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def given(page, tmp_path, monkeypatch):
    """What a page takes for granted: the reader's own model, files and processes."""
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "onepass": onepass}
    if page.name in ("checkpoints.md", "lora.md"):
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 1}
        names["model"] = model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
        model.save_pretrained("plain")
        assert page.name == "lora.md" or command("quantize", "plain", "gpt2-int8")[0] == 0
        onepass.lora.add(other := copy.deepcopy(model), "q_proj")
        onepass.lora.save(other, "my-adapter")
    if page.name in ("README.md", "quantize.md", "compile.md"):  # a folder with a model's name stands in for it
        for each in hub_models.language_model(hidden_size=256, intermediate_size=256), hub_models.word_tokenizer():
            each.save_pretrained("HuggingFaceTB/SmolLM2-135M")
        hub_models.image_pipeline().save_pretrained("my-pipeline")
    if page.name != "distributed.md":
        yield names if "model" in names else {}
        return
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(256, 256) for name in ("up", "down")})
    yield names | {"model": model, "mesh": torch.distributed.device_mesh.init_device_mesh("cpu", (1,))}
    torch.distributed.destroy_process_group()


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if b"```python" in page.read_bytes()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, given):
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(block, given)
