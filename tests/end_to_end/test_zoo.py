"""A sample of the coverage run, and that its census and its verdicts can be trusted."""

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, normal

from benchmarks.capacity import largest
from benchmarks.zoo import table
from benchmarks.zoo.census import Census
from benchmarks.zoo.specimens import specimens
from benchmarks.zoo.trial import COMPILERS, UNTRACED, trial
from inductor_ext.kernels.launch import devices

SAMPLE = {  # the patterns, and which of them is missed
    "causal/gpt_oss": (["loss", "masked attention", "other gate"], "masked attention"),
    "causal/bamba": (["gated MLP", "loss", "other gate", "other gate"], None),
    "causal/gpt2": (["loss", "masked attention", "plain MLP"], "loss"),
    "masked/albert": (["loss", "masked attention", "plain MLP"], None),
    "diffusers/swiglu": (["gated MLP"], None),
    "x-transformers/glu+glu_mult_bias": (["gated MLP"], None),
}


def outcome_of(name):
    return trial(name, specimens()[name], COMPILERS[0])


@pytest.fixture(autouse=True)
def plain_ops(monkeypatch):
    monkeypatch.setattr(devices, "INTERPRETED", False)


@pytest.mark.parametrize("name", SAMPLE)
def test_the_sample(name):
    (kinds, missed), outcome = SAMPLE[name], outcome_of(name)
    assert (outcome.verdict, sorted(finding.kind for finding in outcome.findings)) == ("right", kinds), outcome
    why = {"loss": UNTRACED, "masked attention": "not matched"}
    assert {it.kind: it.missed for it in outcome.findings if it.missed} == ({missed: why[missed]} if missed else {})
    counts = " | ".join(table.row(outcome).split(" | ")[:7])
    assert counts in (ROOT / "docs" / "coverage-table.md").read_text(encoding="utf-8")


def test_a_wrong_gradient_is_noticed(monkeypatch):
    from inductor_ext.kernels.mlp import reference

    def wrong(down, *rest, real=reference.backward):
        real(down._replace(grad=1.01 * down.grad), *rest)

    monkeypatch.setattr(reference, "backward", wrong)
    assert outcome_of("diffusers/swiglu").verdict == "wrong"


def test_a_pattern_that_is_left_is_noticed(monkeypatch):
    monkeypatch.setattr("inductor_ext._compiler.rewrite.PASSES", [])
    assert [finding.missed for finding in outcome_of("diffusers/swiglu").findings] == ["not matched"]


def loop(p, dims):
    for dim in dims:
        p = p / (p.sum(dim, keepdim=True) + 1e-6)
    return p


def filled(x):
    buffer = torch.zeros_like(x)
    buffer[1:] = x[:-1]
    return buffer


@pytest.mark.parametrize(
    ("fn", "kinds"),
    [
        (lambda x, w: F.linear((a := F.linear(x, w)) * a.cos() * F.linear(x, w * 2), w), ["gated MLP"]),
        (lambda x, w: F.glu(F.linear(x, w)), ["gated MLP"]),
        (lambda x, w: F.linear(F.linear(x, w).relu().square(), w), ["plain MLP"]),
        (lambda x, w: F.linear(x, w).sigmoid().T * filled(x), ["other gate"]),
        (lambda x, w: F.linear(x, w).tanh().log_softmax(-1), ["loss"]),
        (lambda x, w: loop(x.exp(), [0, 1] * 4), ["Sinkhorn"]),
        (lambda x, w: loop(x.exp(), [1] * 8), []),
        (lambda x, w: ((x[None] @ x[None].mT) + torch.ones(4, 4).triu()).softmax(-1), ["masked attention"]),
        (lambda x, w: (x[None] @ x[None].mT / 2).softmax(-1), []),
        (lambda x, w: x * x.square().mean(-1, keepdim=True).rsqrt() * w.exp(), []),
        (lambda x, w: (F.linear(x, w) @ x.T).logsumexp(-1), []),
        (lambda x, w: F.linear(2 * F.linear(x, w) + 1, w) * x, []),
    ],
)
def test_the_census(fn, kinds):
    x, w = normal(4, 4, device="cpu"), normal(4, 4, device="cpu")
    with Census([x]) as census:
        fn(x, w)
    assert [pattern.kind for pattern in census.found.elements()] == kinds


@pytest.mark.parametrize("limit", [0, 1, 4, 7, 8, 93])
def test_the_search_for_the_largest_batch(limit):
    assert largest(lambda size: size <= limit) == limit
