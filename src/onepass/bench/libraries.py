"""Benchmarks through transformers and PEFT, by the wall clock: `python -m onepass.bench.libraries --help`.

On a GPU the layers have Llama-8B's sizes and random weights. On a CPU they are tiny.
"""

import copy
import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import typer
from torch import Tensor

import onepass
from onepass.bench import timing
from onepass.bench.architectures import llama
from onepass.bench.case import relative_error

app = typer.Typer(add_completion=False, help=__doc__)
_GPU = torch.cuda.is_available()
_DEVICE = "cuda" if _GPU else "cpu"
_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _llama(layers: int, vocabulary: int) -> Any:
    import_module("transformers").logging.disable_progress_bar()
    with torch.device(_DEVICE):
        return llama("LlamaForCausalLM", _GPU, layers, vocabulary)


def _tokens() -> Tensor:
    return torch.randint(256, (1, 4096 if _GPU else 16), device=_DEVICE)


def _now() -> float:
    if _GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def _milliseconds(candidates: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Medians until the device has finished, after a round that compiles."""

    def finished(run: Callable[[], object]) -> float:
        run()
        return _now()

    waiting = {name: partial(finished, run) for name, run in candidates.items()}
    timing.host_microseconds(waiting, 1)
    return {name: taken / 1e3 for name, taken in timing.host_microseconds(waiting, rounds).items()}


class _Load(NamedTuple):
    seconds: float
    peak: int  # bytes of GPU memory
    result: int


def _measured(load: Callable[[], Any]) -> _Load:
    gc.collect()
    if _GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), _now()
    model = load()
    return _Load(_now() - start, torch.cuda.max_memory_allocated() - before, model.get_memory_footprint())


@app.command()
def loading(layers: int = 32, dtype: str = "int8", rounds: int = 2) -> None:
    """Time and peak memory of from_pretrained with OnepassConfig, and its result against quantize_model's."""
    config = import_module("onepass.integrations.transformers").OnepassConfig(dtype)
    with tempfile.TemporaryDirectory() as folder:
        model = _llama(layers, 128256)
        model.save_pretrained(folder, max_shard_size="5GB")
        plain = partial(type(model).from_pretrained, folder, dtype=torch.bfloat16, device_map=_DEVICE)
        loads = {"bf16": plain, "OnepassConfig": partial(plain, quantization_config=config)}
        del model
        runs = [{name: _measured(load) for name, load in loads.items()} for _ in range(rounds)]
        for name in loads:
            seconds, (_, peak, result) = ", ".join(f"{run[name].seconds:.2f}" for run in runs), runs[-1][name]
            memory = f"; peak {peak / 1e9:.2f} GB, {peak / result:.3f}x the result" * _GPU
            print(f"{name}: {seconds} s; result {result / 1e9:.2f} GB{memory}", flush=True)
        models = {"from_pretrained": loads["OnepassConfig"](), "quantize_model": plain()}
    onepass.quantize_model(models["quantize_model"], dtype)
    with torch.no_grad():
        ids = _tokens()
        calls = {name: partial(model, ids) for name, model in models.items()}
        print("the same bits:", torch.equal(*(call(logits_to_keep=8).logits for call in calls.values())), flush=True)
        times = _milliseconds({name: partial(call, logits_to_keep=1) for name, call in calls.items()}, 3)
    print("a prompt:", ", ".join(f"{name} {value:.1f} ms" for name, value in times.items()))


def _adapted(model: Any, rank: int, wide: bool = True, **options: Any) -> Any:
    peft = import_module("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", **options)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=wide).train()


class _Step:
    def __init__(self, model: Any, ids: Tensor, autocast: bool) -> None:
        self._model, self._ids, self._autocast = model, ids, autocast
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, lr=1e-6, fused=_GPU)

    def _backward(self) -> None:
        self._optimizer.zero_grad()
        with torch.autocast(_DEVICE, torch.bfloat16, self._autocast):
            loss = self._model(self._ids, labels=self._ids, use_cache=False).loss
        loss.backward()

    def gradient(self) -> Tensor:
        self._backward()
        return torch.cat([parameter.grad.flatten() for parameter in self._trained]).double()

    def __call__(self) -> None:
        self._backward()
        self._optimizer.step()


@app.command()
def lora_step(layers: int = 4, rank: int = 16, rounds: int = 15) -> None:
    """One step of PEFT's LoRA on every linear layer, and the error of its gradient against the bf16 model's."""
    base, ids = _llama(layers, 256), _tokens()
    steps = {
        "bf16": _Step(_adapted(copy.deepcopy(base), rank), ids, False),
        "bf16, autocast": _Step(_adapted(copy.deepcopy(base), rank), ids, True),
        "bf16, bf16 adapters": _Step(_adapted(copy.deepcopy(base), rank, wide=False), ids, False),
    }
    peers = list(steps)
    for dtype, in_8_bits in ("int8", False), ("int8", True), ("fp8", False), ("fp8", True):
        onepass.quantize_model(model := copy.deepcopy(base), dtype, quantize_grad=in_8_bits)
        steps[dtype + ", quantize_grad" * in_8_bits] = _Step(_adapted(model, rank), ids, False)
    true = steps["bf16"].gradient()
    errors = {name: relative_error([step.gradient()], [true]) for name, step in steps.items()}
    times = _milliseconds(dict(steps), rounds)
    for name, value in times.items():
        speed = min(times[peer] for peer in peers) / value
        print(f"{name}: {value:.2f} ms, {speed:.2f}x the best of bf16; gradient off by {errors[name]:.2%}")


@app.command()
def fine_tuning(name: str = "HuggingFaceTB/SmolLM2-135M", steps: int = 100, tokens: int = 64) -> None:
    """The loss after Trainer's LoRA on Python's language reference, in floats and in INT8. It downloads the model."""
    library, config = import_module("transformers"), import_module("onepass.integrations.transformers").OnepassConfig
    ids = torch.tensor(library.AutoTokenizer.from_pretrained(name)("\n".join(topics.values())).input_ids)
    data = [{"input_ids": row, "labels": row} for row in ids[: steps * tokens].split(tokens)]
    runs = {
        "float32": None,
        "int8": config(min_features=16),
        "quantize_grad": config(min_features=16, quantize_grad=True),
    }
    for title, quantization in runs.items():
        model = library.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, quantization_config=quantization
        )
        with tempfile.TemporaryDirectory() as folder:
            arguments = library.TrainingArguments(
                folder,
                max_steps=steps,
                per_device_train_batch_size=1,
                learning_rate=1e-3,
                logging_steps=max(steps // 5, 1),
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
                use_cpu=not _GPU,
            )
            trainer = library.Trainer(_adapted(model, 16), arguments, train_dataset=data)
            trainer.remove_callback(library.PrinterCallback)
            trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        print(
            f"{title}: mean loss of each fifth of the steps {', '.join(f'{loss:.4f}' for loss in losses)}", flush=True
        )


@app.command()
@torch.no_grad()
def cpu_models(rounds: int = 7) -> None:
    """Three downloaded models on the CPU, in float32 and after `quantize_model(model, torch.int8)`."""
    library, ids = import_module("transformers"), torch.randint(1000, 9000, (4, 128))
    library.logging.set_verbosity_error()
    prompt = {"input_ids": ids[:1, :16], "attention_mask": torch.ones_like(ids[:1, :16])}
    calls: dict[str, Callable[[Any], object]] = {
        "google-bert/bert-base-uncased": lambda model: model(ids),
        "sentence-transformers/all-MiniLM-L6-v2": lambda model: model(ids),
        _LANGUAGE_MODEL: lambda model: model.generate(**prompt, min_new_tokens=32, max_new_tokens=32, do_sample=False),
    }
    for name, call in calls.items():
        kind = library.AutoModelForCausalLM if name == _LANGUAGE_MODEL else library.AutoModel
        model = kind.from_pretrained(name, dtype=torch.float32).eval()
        onepass.quantize_model(converted := copy.deepcopy(model), torch.int8)
        before, after = _milliseconds(
            {"float32": partial(call, model), "INT8": partial(call, converted)}, rounds
        ).values()
        typer.echo(f"{name}: float32 {before:.1f} ms, INT8 {after:.1f} ms, {before / after:.2f}x")


if __name__ == "__main__":
    app()
