"""What a save does to the files that are there, and what a load makes of a file that was damaged since."""

import json
import multiprocessing
import os
import signal
import stat
import struct
import warnings
import zlib

import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from test_checkpoints import converted, llama, logits, network, quantize, refused, same_state
from torch import nn

import onepass
from onepass.checkpoints import staging


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_file_keeps_its_mode(path, mode):
    path.touch()
    path.chmod(mode)
    onepass.save_quantized(converted(), path)
    assert stat.S_IMODE(path.stat().st_mode) == mode and path.stat().st_size


@pytest.mark.parametrize("dangling", [False, True])
def test_saving_to_a_link_writes_its_target(path, tmp_path, dangling):
    (tmp_path / "disk").mkdir()
    path.symlink_to(target := tmp_path / "disk" / "big.safetensors")
    if not dangling:
        target.write_text("old")
    onepass.save_quantized(model := converted(), path)
    onepass.load_quantized(other := network(), target)
    assert path.is_symlink() and same_state(model, other) and os.listdir(target.parent) == [target.name]


def test_the_next_save_clears_up_after_one_that_was_killed(path):
    def killed():
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
        onepass.save_quantized(model, path)

    model, child = nn.Linear(4, 4), multiprocessing.get_context("fork").Process(target=killed)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and list(path.parent.glob(f".*/{path.name}")) and not path.exists()
    for folder, file in (".onepass-k3j9x_2a", path.name), (".onepass-settings", "mine"):  # release 0.1.0's; a user's
        (path.parent / folder).mkdir()
        (path.parent / folder / file).touch()
    onepass.save_quantized(model, path)
    assert sorted(os.listdir(path.parent)) == [".onepass-settings", path.name]


def test_a_save_leaves_a_running_one_alone(path):
    with staging.staged(path) as running:
        running.write_text("the later of the two")
        onepass.save_quantized(converted(), path)
    assert path.read_text() == "the later of the two" and os.listdir(path.parent) == [path.name]


def test_the_command_fills_an_empty_folder_without_renaming_onto_it(tmp_path, monkeypatch):
    def as_on_windows(rename):
        def checked(source, target):
            if os.path.isdir(target):
                raise PermissionError(13, "Access is denied")
            return rename(source, target)

        return checked

    llama("cpu").save_pretrained(tmp_path / "in")
    (out := tmp_path / "out").mkdir()
    before = out.stat().st_ino
    for name in "replace", "rename":
        monkeypatch.setattr(os, name, as_on_windows(getattr(os, name)))
    assert quantize(tmp_path / "in", out, "--min-features", 64)[0] == 0
    assert out.stat().st_ino == before and not list(tmp_path.rglob(".onepass-*"))
    assert onepass.load_quantized(llama("meta"), out).swapped


@pytest.mark.parametrize("damage", ["zeros from the middle on", "one bit"])
def test_a_damaged_download_is_refused(path, damage):
    onepass.save_quantized(converted(), path)
    data = bytearray(path.read_bytes())
    if damage == "one bit":
        data[-1000] ^= 4
    else:
        data[len(data) // 2 :] = bytes(len(data) - len(data) // 2)
    path.write_bytes(data)
    refused(path, path.name, "0.codes is damaged", "checksum")


def test_checksums_are_as_the_docs_say(path):
    model = nn.Module()
    for name, shape in {"large": (2**20 + 3,), "one": (), "none": (0, 3)}.items():
        model.register_buffer(name, torch.randn(shape))
    onepass.save_quantized(model, path)
    with safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["onepass"])
    data = model.large.numpy().tobytes()
    assert about["version"] == 2 and about["checksums"] == {
        "large": f"{zlib.crc32(data[: 4 << 20]):08x}{zlib.crc32(data[4 << 20 :]):08x}",
        "one": f"{zlib.crc32(struct.pack('<f', model.one)):08x}",
        "none": "",
    }
    onepass.load_quantized(model, path)


def test_compiled_blocks_are_saved_and_loaded_under_their_plain_names(path):
    def wrapped(model):
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
        return model

    model = llama()
    onepass.quantize_model(model, torch.int8, min_features=64)
    expected = logits(model)
    onepass.save_quantized(wrapped(model), path)
    assert b"_orig_mod" not in path.read_bytes() and "model.layers.0.mlp.up_proj.codes" in safetensors.torch.load_file(
        path
    )
    for other in llama(), wrapped(llama()):
        onepass.load_quantized(other, path)
        with torch.compiler.set_stance("force_eager"):
            assert torch.equal(logits(other), expected)
