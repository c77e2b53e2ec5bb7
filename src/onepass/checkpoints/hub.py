"""Finding a checkpoint by its path, or by its name on the Hugging Face Hub."""

import errno
import glob
import re
from pathlib import Path, PurePosixPath

from onepass.checkpoints.files import WEIGHTS, PathLike, json_object, read_json

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_SUFFIXES = (".safetensors", ".json")
_USUAL = ("model.safetensors", "diffusion_pytorch_model.safetensors")


def _is_hub_name(path: PathLike) -> bool:
    """Written as "owner/name", or with a folder or file of that repository after it."""
    if not isinstance(path, str) or not _NAME.fullmatch(path) or Path(path).exists():
        return False
    return path.count("/") >= (2 if path.endswith(_SUFFIXES) else 1)


def _download(name: str, revision: str | None) -> Path:
    """The configuration and one set of weights: a repository may hold many."""
    from huggingface_hub import snapshot_download

    owner, repository, *parts = name.split("/")
    file = parts.pop() if name.endswith(_SUFFIXES) else None

    def fetched(*names: str) -> Path:
        patterns = [glob.escape(str(PurePosixPath(*parts, each))) for each in names]
        return Path(snapshot_download(f"{owner}/{repository}", revision=revision, allow_patterns=patterns), *parts)

    for choice in [file] if file else [WEIGHTS, *(usual + end for usual in _USUAL for end in (".index.json", ""))]:
        if (found := fetched("config.json", choice) / choice).exists():
            if found.suffix == ".json":
                shards = json_object(f"{found}: weight_map", read_json(found).get("weight_map")).values()
                fetched(*{str(shard) for shard in shards})
            return found
    wanted = file or f"{WEIGHTS}, {' or '.join(_USUAL)}; name the file, as in {name}/FILE.safetensors"
    raise FileNotFoundError(errno.ENOENT, f"the repository must hold {wanted}", name)


def located(path: PathLike, revision: str | None) -> Path:
    if not _is_hub_name(path):
        if revision is not None:
            raise ValueError(f"revision must be None unless path is a name on the Hub, got {revision!r} for {path}")
        return Path(path)
    try:
        from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError
    except ImportError:
        raise FileNotFoundError(
            errno.ENOENT, "no such file, and a name on the Hub needs huggingface_hub", path
        ) from None
    try:
        return _download(str(path), revision)
    except (LocalEntryNotFoundError, RepositoryNotFoundError) as error:
        raise FileNotFoundError(errno.ENOENT, f"no such file, and the Hub did not give it ({error})", path) from None
