import json

import pytest
from support import ROOT, python

KERNELS = {
    *("gate_elements", "gate_tiles", "gate_gradient_tiles", "sinkhorn_forward", "sinkhorn_backward"),
    *("sinkhorn_begin", "sinkhorn_sweeps", "sinkhorn_gradient", "sinkhorn_read_out"),
    *("statistics_tiles", "gradient_tiles", "input_gradient_parts", "weight_gradient_tiles"),
    *("order_rows", "gather_rows", "merge_rows", "fold_rows", "input_gradient_rows", "bias_gradient"),
}
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    output = python(ROOT / "tests" / "ahead_of_time.py", capability, env={"TRITON_INTERPRET": None}).stdout
    compiled = [json.loads(line) for line in output.splitlines()]
    assert {kernel["kernel"] for kernel in compiled} == KERNELS
    for kernel in compiled:
        assert kernel["shared"] <= SHARED_MEMORY[capability], kernel
        assert kernel["two_fit"], kernel
        assert not kernel["fp64"], kernel
        assert not (kernel["scattered"] and kernel["kernel"].startswith("sinkhorn")), kernel
    assert any(kernel["asserts"] for kernel in compiled), "labels are no longer checked"
    tiny = next(kernel for kernel in compiled if kernel["kernel"] == "sinkhorn_forward")
    assert not tiny["shuffles"], "a 4 x 4 matrix no longer lies within one thread"
    for name in (name for name in KERNELS if name.endswith(("_tiles", "_parts"))):
        paths = {(kernel["mma"], kernel["tma"]) for kernel in compiled if kernel["kernel"] == name}
        # fp32 must stay off the tensor cores unless TF32 is allowed.
        assert paths == (
            {("wgmma", True), ("wgmma", False), (None, False)} if capability == 90 else {("mma", False), (None, False)}
        )
