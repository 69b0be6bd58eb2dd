import json

import pytest
from support import python

KERNELS = {
    *("gate_elements", "gate_tiles", "gate_gradient_tiles", "sinkhorn_forward", "sinkhorn_backward"),
    *("sinkhorn_begin", "sinkhorn_sweeps", "sinkhorn_gradient", "sinkhorn_read_out"),
    *("sinkhorn_prepare", "sinkhorn_factors", "sinkhorn_source_gradient", "sinkhorn_half_step"),
    *("statistics_tiles", "gradient_tiles", "gradient_products"),
    *("order_rows", "gather_rows", "finish_rows", "reduce_rows", "fit_fp16", "bias_gradient", "scale_elements"),
    *("classify_blocks", "list_blocks", "list_tiles", "clear_rest"),
    *(f"streams_{name}" for name in ("split", "project", "combine", "dots", "pack", "gradient", "add_up")),
}
# The KiB of shared memory that a program may have, and the matrix products' (instruction, TMA). On NVIDIA's cards, fp32
# must stay off the tensor cores unless TF32 is allowed. AMD's take it unrounded.
TARGETS = {
    "sm_80": (163, {("mma.sync", False), (None, False)}),
    "sm_86": (99, {("mma.sync", False), (None, False)}),
    "sm_90": (227, {("wgmma", True), ("wgmma", False), (None, False)}),
    "sm_100": (227, {("tcgen05.mma", False), (None, False)}),
    "gfx942": (64, {("mfma", False)}),
}
MARKS = {"sm_86": [], "sm_90": [pytest.mark.slow, pytest.mark.every_release]}  # CI has time for these


@pytest.mark.parametrize("target", [pytest.param(it, marks=MARKS.get(it, pytest.mark.slow)) for it in TARGETS])
def test_every_kernel_compiles(target):
    output = python("-m", "support.ahead_of_time", target, env={"TRITON_INTERPRET": None}).stdout
    compiled, (shared, products) = [json.loads(line) for line in output.splitlines()], TARGETS[target]
    assert {kernel["kernel"] for kernel in compiled} == KERNELS | (
        {"sinkhorn_half_step_specialised"} if target == "sm_90" else set()
    )
    for kernel in compiled:
        assert kernel["shared"] <= shared << 10 and kernel["threads"] <= 1024, kernel
        assert not kernel["fp64"], kernel
        assert not (kernel["scattered"] and kernel["kernel"].startswith("sinkhorn")), kernel
    for name in (name for name in KERNELS - {"list_tiles"} if name.endswith(("_tiles", "_products"))):
        paths = {(kernel["mma"], kernel["tma"]) for kernel in compiled if kernel["kernel"] == name}
        assert paths == products | ({(None, False)} if name == "gradient_tiles" else set())  # a pass with no product
    if target.startswith("sm_"):
        assert any(kernel["asserts"] for kernel in compiled), "labels are no longer checked"
        tiny = next(kernel for kernel in compiled if kernel["kernel"] == "sinkhorn_forward")
        assert not tiny["shuffles"], "a 4 x 4 matrix no longer lies within one thread"
    if target == "sm_90":
        specialised = [kernel for kernel in compiled if kernel["tma"]]
        assert all(kernel["multicast"] and kernel["overlaps"] for kernel in specialised), specialised
        assert all(kernel["shared"] + 1024 <= shared << 10 for kernel in specialised), "no room for the barriers"
        assert all(kernel["spilled"] <= 1024 for kernel in specialised), "an accumulator has gone to memory"
