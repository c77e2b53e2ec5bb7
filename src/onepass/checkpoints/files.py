"""Reading safetensors and JSON within limits, and writing them atomically."""

import copy
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.checkpoints.checksums import checksum
from onepass.checkpoints.staging import staged

PathLike = str | os.PathLike[str]
WEIGHTS = "quantized.safetensors"  # as model.safetensors, transformers would load it and leave the 8-bit layers random
MAX_HEADER = MAX_JSON = 64 << 20  # the index of a model with a trillion weights is a quarter of this
MAX_NAME = 1024


def parse_json(where: object, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} must be JSON: {error}") from None
    return json_object(where, value)


def json_object(where: object, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a JSON object, got {value!r:.80}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > MAX_JSON:
        raise ValueError(f"{path} must be at most {MAX_JSON} bytes, got {size}")
    return parse_json(path, path.read_bytes())


def _open(path: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as file:
        size, header = path.stat().st_size, int.from_bytes(file.read(8), "little")
        if header > MAX_HEADER:
            found = header if header < size else "another kind of file, such as torch.save or a failed download leaves"
            if header & 0xFFFFFFFF == int.from_bytes(b"GGUF", "little"):
                raise ValueError(f"{path} must be safetensors, got GGUF, whose formats onepass does not run")
            raise ValueError(f"{path} must be safetensors with a header of at most {MAX_HEADER} bytes, got {found}")
        try:
            # A mapped file would count as a second copy of the model, and would change under it if overwritten.
            return safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            reason = _first_cut(file.read(header), size - 8 - header) or error
            raise ValueError(f"{path} must be a whole safetensors file: {reason}") from None


def _first_cut(header: bytes, size: int) -> str | None:
    try:
        spans = [(*spec["data_offsets"], key) for key, spec in json.loads(header).items() if key != "__metadata__"]
        return f"it is truncated at {min(span for span in spans if span[1] > size)[2]}"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _in_folder(folder: Path) -> Path:
    if (folder / WEIGHTS).exists():
        return folder / WEIGHTS
    found = sorted(folder.glob("[!.]*.safetensors.index.json")) or sorted(folder.glob("[!.]*.safetensors"))
    if not found and (other := next(folder.glob("*.gguf"), None)):
        raise ValueError(f"{folder} must hold safetensors, got {other.name}: onepass does not run GGUF's formats")
    if len(found) != 1:
        names = ", ".join(path.name for path in found) or "none"
        raise ValueError(f"{folder} must hold one safetensors file or index, got {names}; give the path of the file")
    return found[0]


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    path: Path
    name: str  # in that file
    kind: str  # the dtype as safetensors spells it, such as "BF16", "F8_E4M3" or "I8"
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


class Files:
    """The tensors of a file, of an index and its shards, or of a folder. Each is read when it is asked for."""

    def __init__(self, path: PathLike) -> None:
        self.path = _in_folder(Path(path)) if Path(path).is_dir() else Path(path)
        self.metadata: list[dict[str, Any]] = []
        self.keys: dict[str, Stored] = {}
        self.prefix = ""  # what has been taken off the front of each key
        self.notes: dict[str, str] = {}  # for the report, by key: what was not loaded as it is stored
        self.plain_fp8 = False  # whether FP8 tensors are known to be values, with no scale
        self.checksums: dict[str, Any] | None = None  # by the names in the file, if its format has them
        self.damaged: dict[str, None] = {}  # the keys that were read, and failed their checksums
        places = self._places() if self.path.suffix == ".json" else {}
        for shard in sorted(set(places.values())) or [self.path]:
            handle = _open(shard)
            self.metadata.append(handle.metadata() or {})
            for key in handle.keys():
                if key in self.keys:
                    raise self.error(key, f"must be in one shard, and is also in {shard.name}")
                header = handle.get_slice(key)
                read = partial(handle.get_tensor, key)
                self.keys[key] = Stored(shard, key, header.get_dtype(), tuple(header.get_shape()), read)
        for key, shard in places.items():
            if key not in self.keys:
                raise ValueError(f"{shard}: {key} is missing, though {self.path.name} lists it")

    def _places(self) -> dict[str, Path]:
        index = read_json(self.path)
        self.metadata.append(json_object(f"{self.path}: metadata", index.get("metadata") or {}))
        places = json_object(f"{self.path}: weight_map", index.get("weight_map") or None)
        for key, name in places.items():
            # By name alone, since the files in a download cache are links to elsewhere.
            if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
                raise self.error(key, f"must be in a shard inside the index's folder, got {name!r}")
            if not name.isprintable() or len(name) > MAX_NAME:
                raise self.error(key, f"must be in a shard named by at most {MAX_NAME} printable characters: {name!r}")
        return {key: self.path.parent / name for key, name in places.items()}

    def frozen(self) -> "Files":
        """With the keys as they are now."""
        other = copy.copy(self)
        other.keys = dict(self.keys)
        return other

    def owners(self, leaf: str) -> list[str]:
        """The names that have a tensor called `leaf`."""
        return [key.rpartition(".")[0] for key in self.keys if key.rpartition(".")[2] == leaf]

    def drop(self, key: str, reason: str) -> None:
        del self.keys[key]
        self.notes[key] = f"not used, since {reason}"

    def error(self, key: str, problem: str) -> ValueError:
        stored = self.keys.get(key)
        return ValueError(
            f"{self.path}: {key} {problem}" if stored is None else f"{stored.path}: {stored.name} {problem}"
        )

    def _find(self, key: str) -> Stored:
        if key not in self.keys:
            raise self.error(key, "is missing")
        return self.keys[key]

    def shape(self, key: str) -> tuple[int, ...]:
        return self._find(key).shape

    def kind(self, key: str) -> str:
        return self._find(key).kind

    def check_shape(self, key: str, *shapes: tuple[int, ...]) -> None:
        if self.shape(key) not in shapes:
            wanted = " or ".join(str(tuple(shape)) for shape in dict.fromkeys(shapes))
            raise self.error(key, f"must have shape {wanted}, got {self.shape(key)}")

    def check_kind(self, key: str, *kinds: str) -> None:
        if self.kind(key) not in kinds:
            raise self.error(key, f"must have dtype {' or '.join(kinds)}, got {self.kind(key)}")

    def check_values(self, key: str, like: Tensor, cast: bool) -> None:
        """That `key` holds plain values of the sort that `like` does. Unless `cast`, its dtype is going to be kept."""
        kind = self.kind(key)
        unscaled_fp8 = kind.startswith("F8") and not self.plain_fp8 and (like.dim() > 1 or not cast)
        unscaled = unscaled_fp8 or (kind == "I8" and like.dim() > 1)
        other = like.is_floating_point() != ("F" in kind) or like.is_complex() != kind.startswith("C")
        if other or (unscaled and like.element_size() > 1):
            raise self.error(key, f"must hold values for a {like.dtype} tensor, got {kind} with no scale")

    def read(self, key: str, device: torch.device | str = "cpu") -> Tensor:
        stored = self._find(key)
        if self.kind(key).startswith(("F4", "F6")):
            raise self.error(key, f"must have a dtype of 8 bits or more, got {self.kind(key)}")
        shape = self.shape(key)
        if len(shape) > 64 or math.prod(size or 1 for size in shape) >= 1 << 60:  # no file size bounds an empty tensor
            raise self.error(key, f"must have a shape that a tensor can have, got {shape}")
        tensor = stored.read()
        if self.checksums is not None and self.checksums.get(stored.name) != checksum(tensor):
            self.damaged[key] = None
        # PyTorch's own memory is aligned, and can be resized.
        return tensor.to(device, memory_format=torch.contiguous_format, copy=True)


@contextmanager
def brief_errors() -> Iterator[None]:
    """Errors quote what a file holds, which may be megabytes."""
    try:
        yield
    except ValueError as error:
        if len(text := str(error)) > 1200:
            raise ValueError(f"{text[:800]} ... {text[-300:]}") from None
        raise


def write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with staged(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors makes files that only their owner can read
        try:
            save_file(tensors, temporary, {"format": "pt", **metadata})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from None
        temporary.chmod(mode)
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
