"""A transformers or diffusers model, by name or folder, and the small files that must travel with its weights."""

import importlib
import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch

from onepass.checkpoints.files import WEIGHTS, read_json

_COMPANIONS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken")


def companions(source: str, subfolder: str) -> Path:
    """The folder that has the model's configuration and tokenizer, downloaded if `source` is a name."""
    if Path(source).exists():
        return Path(source, subfolder)
    if source.startswith((".", "~")) or Path(source).is_absolute():
        raise FileNotFoundError("there is no such folder")
    from huggingface_hub import snapshot_download

    patterns = [Path(subfolder, pattern).as_posix() for pattern in _COMPANIONS]
    deeper = Path(subfolder, "*", "*").as_posix()
    return Path(snapshot_download(source, allow_patterns=patterns, ignore_patterns=deeper), subfolder)


class Conversion(NamedTuple):
    settings: dict[str, Any]  # of `OnepassConfig`
    rest: torch.dtype | None  # the type of what stays in floats
    device: torch.device


def load(source: str, subfolder: str, folder: Path, conversion: Conversion) -> Any:
    """The model, with each layer converted as its weight is read."""
    if (folder / "model_index.json").exists():
        raise ValueError("it is a pipeline: choose one of its models, as with --subfolder transformer")
    if not (path := folder / "config.json").is_file():
        raise ValueError(f"it must be a model's name or a folder with a config.json, and {path} does not exist")
    config = read_json(path)
    if config.get("quantization_config") or (folder / WEIGHTS).exists():
        raise ValueError("it is quantised already, and onepass.load_quantized reads 8-bit checkpoints as they are")
    library = importlib.import_module("diffusers" if "_class_name" in config else "transformers")
    name = config.get("_class_name") or (config.get("architectures") or ["AutoModel"])[0]
    if not hasattr(library, name):
        raise ValueError(f"it must be a model that {library.__name__} {library.__version__} has, got {name}")
    integration = importlib.import_module(f"onepass.models.libraries.{library.__name__}")
    options = {"quantization_config": integration.OnepassConfig(**conversion.settings)}
    if library.__name__ == "transformers":
        options["dtype"] = conversion.rest or "auto"
    else:  # which would widen everything to float32
        options["torch_dtype"] = conversion.rest or torch.bfloat16
    if conversion.device.type != "cpu":
        options["device_map"] = {"": conversion.device}
    model, about = getattr(library, name).from_pretrained(
        source, subfolder=subfolder, output_loading_info=True, **options
    )
    if missing := sorted(about["missing_keys"]):
        raise ValueError(f"it must have all of a {name}'s weights, but lacks {len(missing)}, such as {missing[0]}")
    return model


def copy_companions(folder: Path, out: Path) -> None:
    for path in (path for pattern in _COMPANIONS for path in folder.glob(pattern)):
        if path.is_file() and not path.name.endswith(".index.json"):
            shutil.copyfile(path, out / path.name)


def write_plain_config(model: Any, out: Path) -> None:
    """With the dtype, in which transformers builds models, and with nothing that `from_pretrained` would act on."""
    if hasattr(model.config, "save_pretrained"):
        model.config.save_pretrained(out)
        config = read_json(path := out / "config.json")
        config.pop("quantization_config", None)
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
