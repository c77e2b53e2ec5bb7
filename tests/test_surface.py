"""What users and maintainers rely on: the public names, the direction of imports, and a light `import onepass`."""

import ast
import enum
import importlib.util
import inspect
import os
import pkgutil
import runpy
import sys
import typing
from pathlib import Path
from unittest.mock import MagicMock

import typer.main

import onepass
import onepass.integrations
from onepass.cli import app

SOURCE, PINNED = Path(onepass.__file__).parent, Path(__file__).with_name("surface.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")])


def described(name, value):
    if inspect.ismodule(value) or (inspect.isclass(value) and issubclass(value, Warning)):
        yield name
        return
    yield f"{name}{signature(value)}"
    for owner in value.__mro__ if inspect.isclass(value) else ():
        for member in sorted(vars(owner)) if owner.__module__.startswith("onepass") else ():
            if not member.startswith("_") and member != "extra_repr":
                if callable(method := getattr(value, member)):
                    yield f"{name}.{member}{signature(method)}"
                elif isinstance(method, property):
                    yield f"{name}.{member}"


def surface():
    modules = pkgutil.iter_modules(onepass.integrations.__path__)
    integrations = [f"integrations.{found.name}" for found in modules if not found.name.startswith("_")]
    for path in "onepass", *(f"onepass.{name}" for name in ("nn", "norm", "lora", "distributed", *integrations)):
        # The backend for comfy-kitchen imports that library, so it is run unregistered, beside a mock.
        names = runpy.run_module(path) if "comfy" in path else vars(importlib.import_module(path))
        yield f"[{path}]"
        for name in ["solve"] if path == "onepass.norm" else sorted(names["__all__"]):
            yield from described(name, names[name])
        yield ""
    yield "[command]"
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"onepass {name}"
        hints = typing.get_type_hints(inspect.unwrap(command.callback))
        for parameter in command.params:
            kinds = (hints[parameter.name], *typing.get_args(hints[parameter.name]))
            choices = "|".join(choice for kind in kinds if isinstance(kind, enum.EnumType) for choice in kind)
            default = f"= {parameter.default}" if parameter.default not in (None, "") else ""
            yield "    " + " ".join(filter(None, [*parameter.opts, choices, default]))


def test_the_public_names_and_signatures_are_the_pinned_ones(monkeypatch):
    for name in "comfy_kitchen", "comfy_kitchen.constraints":
        monkeypatch.setitem(sys.modules, name, MagicMock())
    monkeypatch.delitem(sys.modules, "onepass.integrations.comfy_kitchen", raising=False)
    lines = list(surface())
    if os.environ.get("ONEPASS_PIN"):
        PINNED.write_text("\n".join(lines) + "\n")
    assert lines == PINNED.read_text().splitlines(), "if the change is meant, run this test with ONEPASS_PIN=1"


FAMILIES = "norm", "activation", "rotary", "quant", "gemm", "experts", "attention", "points"
# A part may import those of later layers. "" is the package's own __init__, which gathers the public names.
LAYERS = [["__main__"], ["cli"], ["bench", "integrations"], [""], ["lora", "distributed"], ["checkpoints"]]
LAYERS += [["models"], ["fusion"], ["nn"], FAMILIES, ["runtime"]]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imported(text, package):
    """The line and the part of onepass for each import, those inside functions too."""
    for node in ast.walk(ast.parse(text)):
        names = [alias.name for alias in node.names] if isinstance(node, (ast.Import, ast.ImportFrom)) else []
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{name}" for name in names]
        for top, part, *_ in (f"{name}.".split(".") for name in names):
            if top == "onepass":
                yield node.lineno, part if part in DEPTH else ""


def test_every_way_to_write_an_import_is_seen():
    text = "import onepass.nn, torch\nfrom onepass import gelu, cli\ndef f():\n from ..models.swap import accelerate"
    assert list(imported(text, "onepass.norm")) == [(1, "nn"), (2, ""), (2, "cli"), (4, "models")]


def test_imports_point_one_way():
    wrong = []
    for path in sorted(SOURCE.rglob("*.py")):
        place = path.relative_to(SOURCE)
        own = place.parts[0].removesuffix(".py").replace("__init__", "")
        assert own in DEPTH, f"{own} needs a place in LAYERS, and in docs/architecture.md"
        for line, part in imported(path.read_text(), ".".join(["onepass", *place.parts[:-1]])):
            sideways = DEPTH[part] == DEPTH[own] and part != own and own not in FAMILIES
            if DEPTH[part] < DEPTH[own] or sideways:
                wrong.append(f"{place}:{line} imports {part or 'onepass itself'}")
    assert not wrong
