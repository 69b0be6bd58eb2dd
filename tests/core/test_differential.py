"""A sample of the generator's programs. `differential.py` runs as many as you like."""

import pytest
import torch
from support.differential import Program, check, differences


@pytest.mark.parametrize("first", [0, 20, 40])
def test_random_programs_agree_with_eager(first):
    seen = {outcome for seed in range(first, first + 20) for outcome in check(seed)}
    assert seen >= {"attention", "gate", "logsumexp", "sinkhorn"}


def test_one_wrong_entry_is_seen_beside_a_huge_one():
    given = torch.tensor([1e9, 1.1, 2.2, 3.3])
    program = Program("def program(t):\n    return t * 3,\n", [given], torch.float32, False, False, None)
    eager, exact = program.run(), program.run(widen=True)
    assert not differences(program, eager, eager, exact)
    wrong = eager | {"output 0": eager["output 0"] + torch.tensor([0, 0, 0.01, 0])}
    assert differences(program, wrong, eager, exact) == {"output 0": "has 6.610001 for 6.6"}
