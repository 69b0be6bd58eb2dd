"""The manual's code runs, its links lead somewhere, and its chart shows its figures."""

import html
import json
import math
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ROOT, normal, probe

from benchmarks import chart
from inductor_ext import __main__ as command
from inductor_ext._commands import compare as _compare
from inductor_ext.kernels.launch import devices
from inductor_ext.patterns import PASSES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def test_the_readmes_python(without_inductor, monkeypatch, capsys):
    monkeypatch.setenv("INDUCTOR_EXT_FORCE", "1")
    monkeypatch.setattr(_compare, "PATIENCE", 0)
    monkeypatch.setattr(devices, "INTERPRETED", False)
    model, inputs = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GLU()).to(DEVICE), [normal(4, 8)]
    names = {"model": model, "inputs": inputs}
    for block in blocks("README.md", "python"):
        exec(block, names)
    torch.testing.assert_close(names["model"](*inputs), model(*inputs))
    printed = capsys.readouterr().out
    assert "inductor_ext.mlp" in without_inductor[-1]
    assert printed.count("1 rewritten") == 2 and "times stock's speed" in printed


@pytest.mark.parametrize("page", ["README.md", "docs/training.md", "docs/costs.md"])
def test_the_commands_exist(page, monkeypatch):
    """What they do has tests of its own."""
    parsed = []
    for name in ("_run_script", "_compare_model", "_explain_model", "_calibrate"):
        monkeypatch.setattr(command, name, lambda parser, given: parsed.append(given.command))
    lines = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    ours = [words[words.index("inductor-ext") :] for words in lines if "inductor-ext" in words]
    for words in ours:
        monkeypatch.setattr(sys, "argv", words)
        command.main()
    assert parsed == [words[1] for words in ours] != []
    for words in (words for words in lines if words[0] == "make"):
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


def test_the_sinkhorn_examples(monkeypatch):
    monkeypatch.setattr(devices, "INTERPRETED", False)
    names = {"math": math, "torch": torch}
    for page, word in (("docs/api.md", "import ot"), ("docs/patterns.md", "def transport")):
        (block,) = (block for block in blocks(page, "python") if word in block)
        exec(block, names)
    (rewrite,) = probe(names["transport"], normal(27, 5), normal(30, 5)).rewrites
    assert "from points" in rewrite.detail


def test_the_worked_example(tmp_path, request):
    (tmp_path / "norm.py").write_text("\n\n".join(blocks("docs/extending.md", "python")), encoding="utf-8")
    added = runpy.run_path(str(tmp_path / "norm.py"))["NORM"]
    request.addfinalizer(lambda: PASSES.remove(added))

    def norm(x):
        return F.silu(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3))

    for dynamic in (False, True):
        done = probe(norm, normal(7, 3, 37, std=3).transpose(0, 1), dynamic=dynamic)
        assert done.families == ["norm"] and "inductor_ext.rms.default" in done.ops

    assert probe(lambda x: x * (x * x).mean(-1, True).add(1e-3).pow(-0.5), normal(5, 5)).families == ["norm"]
    (declined,) = probe(lambda x: x * (x.square().mean(-1, True).T + 1e-3).rsqrt(), normal(5, 5)).declined
    assert "not scaled by its own mean" in declined.reason

    def edited(x):
        scale = torch.rsqrt((x := x + 0).pow(2).mean(-1, keepdim=True) + 1e-3)
        x[0] = 1
        return x * scale

    done = probe(edited, normal(3, 5, grad=False))
    assert not done.rewrites and ["in place" in declined.reason for declined in done.declined] == [True]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\(([^):]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings], target


def test_the_chart_is_current():
    drawn = re.search("<dc:description>(.*)</dc:description>", chart.CHART.read_text(encoding="utf-8"))[1]
    assert json.loads(html.unescape(drawn)) == chart.figures(), "run python -m benchmarks.chart"
