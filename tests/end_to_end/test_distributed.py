"""DDP, FSDP2 and DTensor, in two real processes. `two_ranks.py` has the checks."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import python
from support.two_ranks import CHECKS

pytestmark = [pytest.mark.every_release, pytest.mark.slow]


def test_two_ranks_agree_with_one_process(tmp_path):
    def run(rank):
        env = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "-1"}
        output = python("-m", "support.two_ranks", rank, tmp_path / "store", env=env).stdout
        return dict(json.loads(line) for line in output.splitlines() if line.startswith('["'))

    with ThreadPoolExecutor() as pool:
        for failures in pool.map(run, (0, 1)):
            assert failures.keys() == CHECKS.keys()
            assert not any(failures.values()), "\n".join(f"{name}: {text}" for name, text in failures.items() if text)
