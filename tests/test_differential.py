"""A sample of the generator's programs. `differential.py` runs as many as you like."""

import pytest
from differential import check

from inductor_ext.kernels import runtime


@pytest.mark.parametrize("first", [0, 20, 40])
def test_random_programs_agree_with_eager(first, monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETED", runtime.INTERPRETED and first == 0)
    seen = {outcome for seed in range(first, first + 20) for outcome in check(seed)}
    assert seen >= {"gate", "logsumexp", "sinkhorn"}
