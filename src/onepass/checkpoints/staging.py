"""Writing files so that they appear whole or not at all, and clearing up after a save that was killed."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = ".onepass-"


def _lock_of(scratch: Path) -> Path:
    return scratch.with_name(scratch.name + ".lock")


def _clear_abandoned(parent: Path, name: str) -> None:
    """A running save holds its lock. Release 0.1.0 took none, so its folders are known by the `name` in them."""
    from filelock import FileLock

    for scratch in parent.glob(PREFIX + "*"):
        lock = _lock_of(scratch)
        # A timeout, which is an OSError, means that the save is running. Another user's folder cannot be cleared.
        with suppress(OSError):
            if scratch.is_dir() and (lock.exists() or (scratch / name).exists()):
                with FileLock(lock, timeout=0):
                    shutil.rmtree(scratch)
                lock.unlink(missing_ok=True)


@contextmanager
def _scratch(parent: Path, name: str) -> Iterator[Path]:
    """A hidden folder in `parent`, to write `name` in."""
    from filelock import FileLock

    _clear_abandoned(parent, name)
    scratch = parent / f"{PREFIX}{uuid.uuid4().hex}"
    try:
        with FileLock(_lock_of(scratch)):
            scratch.mkdir(mode=0o700)
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch)
    finally:
        _lock_of(scratch).unlink(missing_ok=True)


def _replace(new: Path, path: Path) -> None:
    if path.is_file():
        shutil.copymode(path, new)
    os.replace(new, path)


def _resolved(path: Path) -> Path:
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, f"the folder for {path.name} must exist", str(path.parent))
    return path


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write the file that is to appear at `path`. An old file's mode is kept, and a link is followed."""
    path = _resolved(path)
    with _scratch(path.parent, path.name) as scratch:
        yield scratch / path.name
        _replace(scratch / path.name, path)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """An empty folder, whose files are to appear in `path` once all are written.

    A folder that exists gets them one by one: it may be a mount or a working directory, and Windows cannot rename
    onto it.
    """
    path = _resolved(path)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "it must be a folder or a new name", str(path))
    exists, name = path.is_dir(), path.resolve().name or "folder"
    with _scratch(path if exists else path.parent, name) as scratch:
        (folder := scratch / name).mkdir()
        yield folder
        if not exists:
            os.rename(folder, path)
            return
        for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):  # what loaders look for
            _replace(file, path / file.name)


def is_empty(folder: Path) -> bool:
    """Apart from what saves are using, or have left."""
    return all(path.name.startswith(PREFIX) for path in folder.iterdir())
