"""The cost model's verdicts on attention at real sizes, for an H100."""

import pytest
import torch
from support.attention import attend, causal, details, places, reasons, repeated

from benchmarks.models import build
from inductor_ext import Backend

H100 = Backend(gpu="h100")


def operands(queries=2048, keys=2048, width=128, dtype=torch.bfloat16, device="meta"):
    shapes = (4, 16, queries, width), *[(4, 8, keys, width)] * 2
    return [torch.empty(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def masked_by(make, *others, **sizes):
    def fn(q, k, v, *others):
        return attend(q, repeated(k), repeated(v), make(q, k, *others))

    return H100.explain(fn, *operands(**sizes), *others)


def window(q, k):
    i, j = places(q, k)
    return (j <= i) & ((i - j).abs() < 512)


REAL = torch.empty(4, 1, 1, 2048, dtype=torch.bool, device="meta")
POSITIONS = torch.empty(2048, dtype=torch.int64, device="meta")
VERDICTS = {
    "causal": (lambda: masked_by(causal), "is_causal"),
    "padded": (lambda: masked_by(lambda q, k, real: causal(q, k) & real, REAL), "flex"),
    "a window, with wide heads": (lambda: masked_by(window, width=256), "flex"),
    "a step that waits for the host in any case": (lambda: masked_by(window, queries=1024, keys=1024), "flex"),
    "by positions": (lambda: masked_by(lambda q, k, at: at <= at[:, None], POSITIONS), "flex"),
    "by documents": (lambda: masked_by(lambda q, k, at: at == at[:, None], POSITIONS), "too few blocks to skip"),
    "may be dense": (lambda: masked_by(lambda q, k, real: real, REAL, width=256), "too few blocks to skip"),
    "fp32": (lambda: masked_by(lambda q, k, real: causal(q, k) & real, REAL, dtype=torch.float32), "pay in bfloat16"),
}


@pytest.mark.parametrize(("explain", "words"), VERDICTS.values(), ids=VERDICTS)
def test_attention_on_its_own(explain, words):
    (verdict,) = details(report := explain()) + reasons(report)
    assert words in verdict and bool(report.rewrites) == (words in ("is_causal", "flex"))


@pytest.mark.parametrize(("queries", "keys"), [(1, 2048), (128, 128)])
def test_decoding_and_short_sequences_stay_without_a_row(queries, keys):
    for make in (causal, lambda q, k: places(q, k)[1][None] % 2 == 0):
        report = masked_by(make, queries=queries, keys=keys)
        assert not report.rewrites and not report.declined


def test_a_mask_that_is_an_input_is_judged_by_its_band(monkeypatch):
    from inductor_ext.patterns.attention import cost
    from inductor_ext.patterns.attention.scores import Band

    bands, q = [], torch.zeros(1, 1, 600, 16)
    monkeypatch.setattr(cost, "_band", lambda scores, real=cost._band: bands.append(real(scores)) or bands[-1])
    for mask in (causal(q, q), causal(q, q).triu(-200)[None], causal(q, q) | True):
        H100.explain(lambda q, mask: attend(q, q, q, mask), q, mask)
        torch.compiler.reset()
    assert bands == [Band(after=0), Band(2, 0), Band()]


MODELS = {  # the model, what else it is given, and how each layer attends
    "llama": ("llama3.2-1b", None, ["is_causal"]),
    "padded": ("llama3.2-1b", "attention_mask", ["flex_attention"]),
    "packed": ("qwen3-0.6b", "position_ids", ["flex_attention"]),
    "sliding windows": ("gemma3-270m", None, ["flex_attention", "is_causal"]),
    "bidirectional": ("modernbert-base", "attention_mask", ["flex_attention"] * 2),
}


@pytest.mark.parametrize(("name", "given", "expected"), MODELS.values(), ids=MODELS)
def test_hugging_face_models(name, given, expected):
    layers = {"layer_types": ["sliding_attention", "full_attention"]} if len(expected) > 1 else {}
    with torch.device("meta"):
        model, ids = (
            build(name, num_hidden_layers=len(expected), use_cache=False, **layers),
            torch.ones(16, 1024).long(),
        )
    report = H100.explain(model, input_ids=ids, labels=ids, **{given: ids + 1} if given else {})
    assert [detail.split()[0] for detail in details(report)] == expected and not reasons(report)
