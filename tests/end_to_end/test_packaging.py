"""What users install and run, from outside the checkout."""

import re
import shutil
import subprocess

import pytest
import torch
from support import ROOT, python

BY_NAME = """
import torch, inductor_ext
from torch._dynamo.backends.registry import lookup_backend

assert lookup_backend("inductor_ext") is inductor_ext.backend
a = torch.ones(3)
torch.testing.assert_close(torch.compile(lambda a: a.relu() * a, backend="inductor_ext")(a), a)
print(inductor_ext.__file__)
"""


@pytest.fixture
def source(tmp_path):
    """A copy of what a build needs, so that it leaves nothing in the checkout."""
    copy = tmp_path / "source"
    for folder in ("inductor_ext", "patterns", "kernels"):
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


def wheel(source):
    """Built by way of an sdist."""
    python("-m", "build", "--no-isolation", "--outdir", source / "dist", source, cwd=source.parent)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("route", [pytest.param(wheel, marks=pytest.mark.every_release), git_url])
def test_installed_elsewhere_it_runs_the_demo(route, source, tmp_path):
    site = tmp_path / "site"
    options = "--no-deps", "--no-build-isolation", "--no-index", "--target", site
    python("-m", "pip", "install", *options, route(source), cwd=tmp_path)
    shutil.rmtree(source)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"inductor_ext", "bin"}
    (site / "script.py").write_text("import sys; print(sys.argv[1:])")
    done = python(site / "bin" / "inductor-ext", "run", "script.py", "-h", cwd=site)
    assert done.stdout == "['-h']\n" and "nothing was compiled" in done.stderr

    env = {"TRITON_INTERPRET": None, "INDUCTOR_EXT_FORCE": "1", "INDUCTOR_EXT_DUMP": str(tmp_path / "dump")}
    assert python("-c", BY_NAME, cwd=site, env=env).stdout.startswith(str(site))
    assert "1 rewritten" in next(tmp_path.glob("dump/*report.txt")).read_text()

    together = "import os, runpy; os.dup2(1, 2); runpy.run_module('inductor_ext.demo', run_name='__main__')"
    output = python("-u", "-c", together, cwd=site, env={"TRITON_INTERPRET": None}).stdout
    assert re.search(r"compile s\n((stock|default) [ \d.e+-]+\n)+forced [ \d.e+-]+\n", output)
    assert "3 rewritten, 0 declined" in output
    assert ("No GPU found" in output) != torch.cuda.is_available()
    stock, forced = (re.search(rf"^{name} (.*)", output, re.M)[1].split() for name in ("stock", "forced"))
    first_loss, last_loss, error = map(float, forced[:3])
    assert last_loss < first_loss == pytest.approx(float(stock[0]), abs=1e-2)
    assert error <= max(2 * float(stock[2]), 1e-5)


def test_the_direct_ops_example():
    assert "agrees" in python(ROOT / "examples" / "direct_ops.py").stdout


@pytest.mark.slow
def test_the_hugging_face_example():
    output = python(ROOT / "examples" / "hugging_face.py", env={"TRITON_INTERPRET": None}).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]
    assert "2 rewritten" in output
    assert len(losses) == 5 and losses == sorted(losses, reverse=True)
