"""The rules of docs/architecture.md that no linter knows."""

import ast
import graphlib
import re

import pytest
from support import ROOT

PACKAGE = ROOT / "inductor_ext"
LAYERS = ("kernels", "ops", "patterns", "backend")  # Each may import those before it.
SHARED = ("_private", "_settings", "_report")  # by all layers but the kernels
FAMILIES = {"attention", "loss", "mlp", "sinkhorn"}
LISTS = {("inductor_ext", "patterns"), ("inductor_ext", "ops")}  # of what the families offer


def name_of(path):
    return tuple(part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__")


# `rglob` does not follow the two links.
MODULES = {name_of(path): path for at in ("", "kernels", "patterns") for path in (PACKAGE / at).rglob("*.py")}


def names_imported_by(module):
    """Within functions too."""
    path = MODULES[module]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            yield from ((*base, *filter(None, (node.module or "").split(".")), alias.name) for alias in node.names)


IMPORTS = {
    module: {name if name in MODULES else name[:-1] for name in names_imported_by(module) if name[0] == "inductor_ext"}
    for module in MODULES
}


def layer_of(module):
    return LAYERS.index(module[1] if module[1:] and module[1] in LAYERS else "backend")


def family_of(module):
    return next((part.lstrip("_") for part in module[2:3] if part.lstrip("_") in FAMILIES), None)


def test_every_family_is_in_every_layer():
    assert {(module[1], family_of(module)) for module in MODULES if family_of(module)} == {
        (layer, family) for layer in LAYERS[:3] for family in FAMILIES
    }


def test_imports_run_one_way():
    for module, imported in IMPORTS.items():
        for other in imported:
            assert layer_of(other) <= layer_of(module) or (layer_of(module) and other[1] in SHARED), (module, other)
        assert layer_of(module) == 0 or all(name[0] != "triton" for name in names_imported_by(module)), module


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_no_family_imports_another_and_shared_code_imports_none():
    for module in IMPORTS.keys() - LISTS:
        assert {family_of(other) for other in IMPORTS[module]} <= {None, family_of(module)}, module


def test_kernels_know_no_graphs():
    for module in (module for module in MODULES if layer_of(module) == 0):
        assert all(name[:2] != ("torch", "fx") for name in names_imported_by(module)), module


def test_private_pytorch_names_have_one_home():
    """But for the SM carveout, which the ops read without loading the compiler."""
    for module in MODULES.keys() - {("inductor_ext", "_private")}:
        text = MODULES[module].read_text(encoding="utf-8").replace("torch._C._get_sm_carveout_experimental", "")
        names = [*map(".".join, names_imported_by(module)), *re.findall(r"\b(?:torch|aten|Tensor|fx)\.[\w.]+", text)]
        assert not [name for name in names if re.match(r"(torch|aten|Tensor|fx)\b.*\._(?!_)", name)], module


def test_there_is_one_gemm_body():
    """The others are Sinkhorn's, whose operands are computed or split in place, or whose result is summed at once."""
    users = {
        ".".join(module[2:])
        for module, path in MODULES.items()
        if re.search(r"tl\.dot\(|warpgroup_mma\(", path.read_text(encoding="utf-8"))
    }
    others = {"sinkhorn.large.gradient", "sinkhorn.tiled.specialised"}
    assert users == {"gemm.portable", "gemm.consumers", *others}


def test_every_folder_is_installed():
    tomllib = pytest.importorskip("tomllib")
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(path.parent.relative_to(ROOT).parts) for path in MODULES.values()}
