"""The rules of docs/architecture.md that no linter knows."""

import ast
import re

from support import ROOT

PACKAGE = ROOT / "inductor_ext"
LAYERS = ("kernels", "ops", "patterns", "backend")  # Each may import those before it.
SHARED = ("_private", "_settings")
SOURCES = {
    path: layer
    for layer in LAYERS
    for path in (PACKAGE.glob("*.py") if layer == "backend" else (PACKAGE / layer).rglob("*.py"))
}


def imports(path):
    """The dotted names, as lists."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def test_imports_run_one_way():
    assert set(SOURCES.values()) == set(LAYERS)
    for path, layer in SOURCES.items():
        for first, second, *_ in (name for name in imports(path) if len(name) > 1):
            if first == "inductor_ext" and (second not in SHARED or layer == "kernels"):
                assert LAYERS.index(second if second in LAYERS else "backend") <= LAYERS.index(layer), (path, second)
        assert layer == "kernels" or all(name[0] != "triton" for name in imports(path)), path


def test_private_pytorch_names_have_one_home():
    for path in SOURCES.keys() - {PACKAGE / "_private.py"}:
        text = path.read_text(encoding="utf-8")
        names = [".".join(name) for name in imports(path)] + re.findall(r"\b(?:torch|aten|Tensor|fx)\.[\w.]+", text)
        assert not [name for name in names if re.match(r"(torch|aten|Tensor|fx)\b.*\._(?!_)", name)], path


def test_there_is_one_gemm_body():
    """The other is Sinkhorn's sum of outer products, whose operands are computed in place and never in memory."""
    users = {path.relative_to(PACKAGE).as_posix() for path in SOURCES if "tl.dot(" in path.read_text(encoding="utf-8")}
    assert users == {"kernels/gemm.py", "kernels/sinkhorn/gradient.py"}
