"""The `onepass` command."""

import os
import warnings
from dataclasses import replace
from enum import StrEnum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from torch.nn.modules.module import register_module_buffer_registration_hook

import onepass
from onepass.bench import demo as demonstration
from onepass.bench import gemm, report, run
from onepass.checkpoints import pretrained, staging
from onepass.nn.linear import QuantLinear
from onepass.runtime import backends
from onepass.runtime.device import facts

app = typer.Typer(help=onepass.__doc__.splitlines()[0], no_args_is_help=True, add_completion=False)

_OPS = [
    "scaled_linear" if name == "gemm" else name
    for name in run.OPS
    if name.islower() and name not in ("host", "models", "quantize_model")
] + ["voxelize"]  # which has no benchmark of its own


def _devices() -> list[torch.device]:
    found = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] + [torch.device("cpu")]
    other = torch.accelerator.current_accelerator(check_available=True)
    return found if other is None or other.type == "cuda" else [*found, other]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"onepass {onepass.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def info() -> None:
    """Print the devices, and which backend each op gets on them."""
    console, devices = Console(highlight=False), _devices()
    console.print(", ".join(f"{name} {value}" for name, value in report.versions().items()))
    with warnings.catch_warnings(action="ignore", category=onepass.FallbackWarning):  # the reason is printed anyway
        choices = [backends.choose(device) for device in devices]
    for device, (name, reason) in zip(devices, choices, strict=True):
        about = report.device_name(device)
        if device.type == "cuda":
            about += f", {facts(device.index).arch}, {facts(device.index).units} units"
        console.print(f"{device}: {about}" + (f" ({reason})" if name == "reference" else ""), markup=False)
    table = Table("op", *map(str, devices), box=box.SIMPLE_HEAD, pad_edge=False)
    for op in _OPS:
        table.add_row(op, *(name for name, _ in choices))
    console.print(table)


@app.command()
def demo(cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")] = False) -> None:
    """Time four kernels beside PyTorch, then convert a small model to 8 bits. It downloads 90 MB."""
    console, device = Console(highlight=False, markup=False), torch.device("cpu") if cpu else _devices()[0]
    console.print(f"onepass {onepass.__version__} on {report.device_name(device)}, PyTorch {torch.__version__}")
    with Console(stderr=True).status("Compiling kernels, which later runs will find cached", refresh_per_second=1):
        results = list(demonstration.kernels(device))
    console.print(report.demo_table(results))
    if find_spec("transformers") is None:
        console.print("To see a model converted too, install onepass[models].")
    else:
        with Console(stderr=True).status(f"Converting {demonstration.MODEL}", refresh_per_second=1):
            conversion = demonstration.conversion(device)
        console.print(*demonstration.described(conversion), sep="\n")
    console.print("\nNext: README.md for your own model, and `onepass bench` for the full tables.")
    if not all(result.right for result in results):
        raise typer.Exit(1)


@app.command()
def bench(
    ops: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(run.OPS)}; all by default.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="One or two shapes for each op.")] = False,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also write the times here.")
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="With gemm: time every tile beside the planner's.")] = False,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")] = False,
    folder: Annotated[
        Path | None, typer.Option("--report", metavar="DIR", file_okay=False, help="Also write tables and plots here.")
    ] = None,
) -> None:
    """Check each op against float64, then time it beside PyTorch, installed peers and the floor."""
    names = list(dict.fromkeys(run.ALIASES.get(name, name) for name in ops or run.OPS))
    device = torch.device("cpu") if cpu else _devices()[0]
    if unknown := [name for name in names if name not in run.OPS]:
        raise typer.BadParameter(f"got {unknown[0]!r}; choose from {', '.join(run.OPS)}", param_hint="OPS")
    if sweep and (names != ["gemm"] or device.type != "cuda"):
        raise typer.BadParameter("it needs a GPU, and the op: onepass bench gemm --sweep", param_hint="--sweep")
    for flag, path in ("--json", json), ("--report", folder):
        place = path if path is None or path.is_dir() else path.parent
        if place is not None and not (place.is_dir() and os.access(place, os.W_OK)):
            raise typer.BadParameter(f"{place} must be a folder that can be written to", param_hint=flag)
    if folder is not None and find_spec("matplotlib") is None:
        raise typer.BadParameter("it needs matplotlib, which onepass[examples] has", param_hint="--report")

    cases = [(name, case) for name in names for case in (gemm.sweep if sweep else run.OPS[name])(device, quick)]
    if not cases:
        raise typer.BadParameter(
            "whole models need onepass[models] or diffusers, and models has no --quick", param_hint="OPS"
        )
    console, results = Console(highlight=False), []
    console.print(", ".join(f"{name} {value}" for name, value in report.machine(device).items()), markup=False)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    # Redrawing on a timer would take the GIL in the middle of measurements.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for done, (name, case) in enumerate(cases):
            progress.update(task, description=f"{case.work}, {case.shape}", completed=done, refresh=True)
            results.append(replace(run.measure(case, device, rounds=5 if quick else 15), op=name))
            if json is not None:
                report.save(json, device, results)

    if folder is not None:
        import_module("onepass.bench.pages").write(folder, device, results)
    for table in [report.sweep_table(results)] if sweep else report.tables(results):
        console.print(table)
    if not sweep:
        console.print("Each ratio is the other's time over onepass's: above 1, onepass is faster.")
        console.print("The floor is the hardware's limit, such as a copy of as many bytes. Errors are relative.")
    if "quantize_model" in set(names) - {name for name, _ in cases}:
        console.print("Whole models were not timed: they need onepass[models] or diffusers.", markup=False)
    for name, reason in {name: reason for result in results for name, reason in result.skipped.items()}.items():
        console.print(f"{name} could not run some cases: {reason}", markup=False)
    if not all(result.right for result in results):
        console.print("[red]Some results were further from float64 than the contract allows, and were not timed.[/]")
        raise typer.Exit(1)


class Codes(StrEnum):
    fp8 = "fp8"
    int8 = "int8"
    int4 = "int4"
    nvfp4 = "nvfp4"
    mxfp4 = "mxfp4"
    mxfp8 = "mxfp8"


class Formats(StrEnum):
    onepass = "onepass"
    pretrained = "pretrained"
    compressed_tensors = "compressed-tensors"


class Floats(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def _new_path(out: Path, model: str) -> Path:
    place = Path(os.path.realpath(out))
    if Path(model).exists() and place.is_relative_to(os.path.realpath(model)):
        raise typer.BadParameter(f"it must lie outside MODEL, got {out}", param_hint="OUT")
    if os.path.lexists(place) and not (place.is_dir() and place.suffix != ".safetensors" and staging.is_empty(place)):
        raise typer.BadParameter(f"it must be new or an empty folder, but {out} exists", param_hint="OUT")
    if not (place.parent.is_dir() and os.access(place.parent, os.W_OK)):
        raise typer.BadParameter(f"{place.parent} must be a folder that can be written to", param_hint="OUT")
    return place


def _converted(source: str, subfolder: str, folder: Path, conversion: pretrained.Conversion) -> Any:
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task, seen = progress.add_task(f"Converting on {conversion.device}", total=None), set()

        def count(module: torch.nn.Module, *_: object) -> None:
            if isinstance(module, QuantLinear):
                seen.add(id(module))
                progress.update(task, completed=len(seen))

        with register_module_buffer_registration_hook(count):
            model = pretrained.load(source, subfolder, folder, conversion)
        layers = sum(isinstance(module, QuantLinear) for module in model.modules())
        progress.update(task, total=layers, completed=layers)
    return model


def _write(model: Any, format: Formats, companions: Path, folder: Path) -> None:
    pretrained.copy_companions(companions, folder)
    if format == Formats.pretrained:
        model.save_pretrained(folder)
        return
    if format == Formats.onepass:
        pretrained.write_plain_config(model, folder)
    onepass.save_quantized(model, folder, format=format.value)


@app.command()
def quantize(
    model: Annotated[str, typer.Argument(help="The name or folder of a transformers or diffusers model.")],
    out: Annotated[Path, typer.Argument(help="A new folder, or for the weights alone a new .safetensors file.")],
    dtype: Annotated[Codes, typer.Option(help="The format of the quantised layers.")] = Codes.fp8,
    rest: Annotated[
        Floats | None, typer.Option(help="The type of all else; as stored by default, or bfloat16 for diffusers.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave this layer. May be repeated.")] = None,
    min_features: Annotated[int, typer.Option(min=0, help="Leave layers with fewer inputs or outputs.")] = 256,
    subfolder: Annotated[str, typer.Option(metavar="NAME", help="Which model of a pipeline.")] = "",
    format: Annotated[
        Formats, typer.Option(help="For load_quantized; for from_pretrained; or for vLLM and plain transformers.")
    ] = Formats.onepass,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")] = False,
) -> None:
    """Convert a model's linear layers to 8 bits as they are read, and save it."""
    place, console = _new_path(out, model), Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    alone = place.suffix == ".safetensors"
    if alone and format != Formats.onepass:
        raise typer.BadParameter(f"it must be a folder for --format {format}, got {out}", param_hint="OUT")
    settings = {"dtype": dtype.value, "skip": skip or [], "min_features": min_features}
    settings["rotate"] = format != Formats.compressed_tensors  # which cannot say that
    gpu = torch.cuda.is_available() and not cpu and find_spec("accelerate") is not None  # for a device map
    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
    try:
        folder = pretrained.companions(model, subfolder)
        conversion = pretrained.Conversion(settings, getattr(torch, rest) if rest else None, device)
        try:
            loaded = _converted(model, subfolder, folder, conversion)
        except torch.OutOfMemoryError:
            console.print("The converted model does not fit on the GPU, so it is converted on the CPU.")
            loaded = _converted(model, subfolder, folder, conversion._replace(device=torch.device("cpu")))
        console.print(str(loaded.hf_quantizer.report))
        if not any(isinstance(module, QuantLinear) for module in loaded.modules()):
            raise ValueError("no layer was converted; see --min-features and --skip")
        with (staging.staged if alone else staging.staged_folder)(place) as staged:
            if alone:
                onepass.save_quantized(loaded, staged)
            else:
                _write(loaded, format, folder, staged)
            _new_path(out, model)  # converting takes long enough for something to appear there
    except typer.BadParameter:
        raise
    except Exception as error:  # the libraries raise many kinds, for a wrong name or a damaged file alike
        hint = " (converting needs onepass[models], and diffusers for its own models)" * isinstance(error, ImportError)
        typer.echo(f"Could not convert {model}: {error}{hint}", err=True)
        raise typer.Exit(1) from None
    console.print(f"Wrote {out}")
