import pytest

from inductor_ext.kernels.launch import devices


@pytest.fixture(scope="module")
def without_the_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "INTERPRETED", False)
        yield
