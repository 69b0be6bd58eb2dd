import os

import torch

# Triton reads this when the kernels are defined. With a GPU they run there, and the CPU takes the plain PyTorch path.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
for name in ("INDUCTOR_EXT_FORCE", "INDUCTOR_EXT_DUMP"):
    os.environ.pop(name, None)

import hypothesis
import pytest

from inductor_ext.kernels import runtime

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    """Each test starts seeded and with nothing compiled."""
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["triton", "plain"])
def device(request, monkeypatch):
    """A device on which the ops take each of their two paths."""
    if request.param == "triton":
        return "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    return "cpu"
