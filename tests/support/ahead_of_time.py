"""Compile every kernel for a GPU that is not here, exactly as a plan would launch it.

usage: python -m support.ahead_of_time sm_90     (prints a JSON line for each kernel; TRITON_INTERPRET must be off)
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile

import torch
import triton
import triton.language as tl
from support import clouds
from triton.backends.compiler import GPUTarget

from inductor_ext.kernels import numerics
from inductor_ext.kernels.formula import activations
from inductor_ext.kernels.formula.expr import SIGNATURES
from inductor_ext.kernels.gemm.config import Product
from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.launch.plan import plan_for
from inductor_ext.kernels.loss import spec as loss
from inductor_ext.kernels.loss.sums import spec as table
from inductor_ext.kernels.mlp import spec as mlp
from inductor_ext.kernels.mlp.experts import spec as experts
from inductor_ext.kernels.sinkhorn.large import gradient
from inductor_ext.kernels.sinkhorn.spec import Operands, Results, Side, Spec
from inductor_ext.kernels.sinkhorn.streams import spec as streams
from inductor_ext.ops import _attention
from inductor_ext.ops._loss import scaled, statistics, sums
from inductor_ext.ops._mlp import gate, up
from inductor_ext.ops._mlp.experts import grouped
from inductor_ext.ops._sinkhorn import stored, tiled
from inductor_ext.ops._sinkhorn.streams import passes

# Large arguments of the sine and cosine are reduced in float64.
CALLS = [f"{name}({', '.join(['a', '(a - b)', 'True', 'b'][:arity])})" for name, (arity, *_) in SIGNATURES.items()]
CALLS = [call for call in CALLS if not call.startswith(("sin", "cos"))] + ["a / 3", "int8(int64(a) * int64(-3))"]


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def dumped(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        tools = os.path.dirname(triton.knobs.nvidia.cuobjdump.path)  # It calls the disassembler beside it.
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.check_output(command, text=True, env=os.environ | {"NVDISASM_PATH": tools})


def resources(compiled):
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dumped(compiled, "-res-usage")).groups()
    return {"registers": int(registers), "spilled": int(stack)}


def products_overlap(compiled):
    """If the assembler cannot follow an accumulator, it waits for each instruction, and leaves no step running."""
    return "WARPGROUP.DEPBAR.LE gsb0, 0x1" in dumped(compiled, "-sass")


def has_scattered_threads(compiled):
    """Whether in some layout an axis's lanes, or its warps, are interleaved with another's."""
    for bases in re.findall(r"(?:lane|warp) = (\[\[.*?\]\])", compiled.asm["ttgir"]):
        axes = [next((axis for axis, step in enumerate(base) if step), None) for base in json.loads(bases)]
        runs = [axis for axis, _ in itertools.groupby(axes) if axis is not None]
        if len(runs) != len(set(runs)):
            return True
    return False


def nvidia_facts(compiled):
    ptx = compiled.asm["ptx"]
    return resources(compiled) | {
        "tma": "cp.async.bulk.tensor" in ptx,
        "multicast": "multicast::cluster" in ptx,
        "overlaps": "setmaxnreg" not in ptx or products_overlap(compiled),
        "mma": next((name for name in ("wgmma", "tcgen05.mma", "mma.sync") if name in ptx), None),
        "fp64": ".f64" in ptx,
        "shuffles": "shfl.sync" in ptx,
        "asserts": "__assertfail" in ptx,
    }


def amd_facts(compiled):
    code = compiled.asm["amdgcn"]
    return {
        "tma": False,
        "mma": "mfma" if "v_mfma" in code else None,
        "fp64": bool(re.search(r"v_(fma|mul)_f64", code)),
    }


def pose_as(name):
    amd = name.startswith("gfx")
    target = GPUTarget("hip", name, 64) if amd else GPUTarget("cuda", int(name.removeprefix("sm_")), 32)
    triton.runtime.driver.set_active(driver := AbsentDriver(target))
    numerics.INLINE_PTX, gradient.AMD = tl.constexpr(not amd), tl.constexpr(amd)
    shared = {"sm_80": 163, "sm_90": 227, "sm_100": 227}.get(name, 64 if amd else 99) << 10
    device = devices.Device(100, name == "sm_90", shared, cooperative=not amd, amd=amd, lanes=target.warp_size)
    devices.describe = lambda _: device
    return driver


seen = set()


def compiled(kernel, tensors, *constants):
    """Print what an op's plan compiles to, and return tensors like its results."""
    plan = plan_for(kernel.plan, tensors, *constants)
    for launch, binary in zip(plan.launches, plan.precompile(), strict=True):
        if binary.hash not in seen:
            seen.add(binary.hash)
            product = Product.of(launch)
            facts = {
                "kernel": binary.name,
                "shared": binary.metadata.shared,
                "threads": binary.metadata.num_warps * plan.device.lanes,
                "vector": getattr(product and product.given, "VECTOR", None),
                "scattered": has_scattered_threads(binary),
            }
            facts |= (amd_facts if plan.device.amd else nvidia_facts)(binary)
            print(json.dumps(facts), flush=True)
    return [
        None if at is None else torch.zeros(plan.buffers[at].shape, dtype=plan.buffers[at].dtype) for at in plan.results
    ]


def compile_gates(thorough):
    for activation, dtype in list(zip(activations.NAMED, devices.DTYPES * 2, strict=True))[:: 1 if thorough else 5]:
        a, b = torch.zeros(2, 8, 128, dtype=dtype).chunk(2, -1)
        if dtype == torch.float16:
            a = torch.zeros(64, 2, 8, dtype=dtype).permute(1, 2, 0)
        compiled(gate.GATE, (a, b, None, None), activations.formula_of(activation, 0.1))
        compiled(gate.GATE, (a, b, torch.ones(1), b), activations.formula_of(activation, 0.1) + " / n0")
    if thorough:
        compiled(gate.GATE, (a, b, None, b), " + ".join(CALLS))


def compile_mlps():
    for packing, dtype, depth, extras in [
        ("separate", torch.bfloat16, 2048, False),
        ("interleaved", torch.float16, 128, True),
        ("halves", torch.bfloat16, 37, False),
        ("single", torch.float32, 128, False),
    ]:
        spec = mlp.Spec(packing, "a*ndtr(a)" + "*b" * (packing != "single") + "*v0" * extras)
        x, (w, other) = (
            torch.zeros(130, depth, dtype=dtype),
            torch.zeros(2, 256 + 256 * spec.packed, depth, dtype=dtype),
        )
        bias, vectors = (w[:, 0], torch.ones(1, 256)) if extras else (None, None)
        other = other if packing == "separate" else None
        low, expand, reduce = (x.new_zeros(it) if extras else None for it in ((130, 12), (512, 12), (12, 256)))
        kept = torch.zeros(130, 8, dtype=torch.int32) if extras else None
        _, saved = compiled(up.UP, mlp.Up(x, w, bias, other, None, vectors, kept, low, expand), spec, True)
        compiled(up.DOWN, mlp.Down(x, w[:256].T.contiguous(), saved, vectors, kept, low, reduce), spec, True, extras)


def compile_experts(thorough):
    ends, index = torch.zeros(3, dtype=torch.int32), torch.zeros(520, dtype=torch.int32)
    x, scale = torch.zeros(130, 512, dtype=torch.bfloat16), torch.ones(520)
    weight, down, bias = (x.new_zeros(3, *shape) for shape in ((512, 512), (512, 256), (512,)))
    for packing, biases in [("interleaved", (None, bias, None, index)), ("halves", ())][: 1 + thorough]:
        spec, up = mlp.Spec(packing, "silu(a)*b"), experts.Up(ends, weight.mT if biases else weight, *biases)
        hidden, saved = compiled(grouped.UP, (x, index, *up), spec, True)
        compiled(grouped.DOWN, (x, index, ends, down, saved, None, scale), spec, experts.Wanted(True, True, True))
    compiled(grouped.SUM, (hidden, ends, down, hidden, down))
    for factors in [(saved, None, x, index), (x, index, saved, None), (saved, None, hidden, None)][: 1 + 2 * thorough]:
        compiled(grouped.WEIGHT, (*factors, ends))


def compile_sinkhorn():
    log, guarded = Side(0.0), (Side(1.0, 1e-6, adds_eps=True), Side(0.5, 1e-6, clamps=True))
    damped = log._replace(damping=0.9)
    for shape, dtype, spec, vectors in [
        ((64, 4, 4), torch.float32, Spec(39, -2, False, *guarded, softmax=-1, offset=1e-6), False),
        ((3, 13, 5), torch.bfloat16, Spec(7, -1, True, log, log, matrix=False, factored=True), True),
        ((2, 8, 48), torch.float32, Spec(40, -2, True, log, log, exp=True), False),
        ((4, 1025, 1025), torch.float32, Spec(200, -1, True, log, log, matrix=False, factored=True), True),
        ((1, 40, 9000), torch.float16, Spec(7, -2, False, *guarded, factored=True, absolute=True), True),
        ((1, 520, 9000), torch.float32, Spec(6, -2, False, *guarded, matrix=False, factored=True), False),
        ((3, 20, 12), torch.float32, Spec(40, -2, True, damped, damped, matrix=False, factored=True), False),
        ((64, 8, 8), torch.float32, Spec(2000, -1, True, log, log, stops=True), True),
        ((1, 600, 500), torch.float32, Spec(8, -2, True, log, log, factored=True, stops=True), False),
    ]:
        x = torch.zeros(shape, dtype=dtype)
        x = x.mT.contiguous().mT if spec.exp else x
        first, second = (x.sum(spec.dim(side)) if vectors else None for side in (0, 1))
        affine = (x[0, 0, 0], x[0]) if spec.softmax else ()
        operands = Operands(x, first, second, None if spec.matrix else second, *affine)
        operands = operands._replace(
            numbers=torch.zeros(len(spec.small_numbers)) if spec.softmax or spec.absolute else None
        )
        values, counts, _ = Results.of(compiled(stored.FORWARD, operands, spec, False), x, spec, False)
        compiled(stored.BACKWARD, (*operands, *[*values, None][:2], None, counts), spec, vectors)


def compile_tiled(thorough):
    for spec, sizes in [
        (clouds.Spec(3, True, "product"), (1, 300, 200, 64)),
        (clouds.Spec(2, False, "distance", "exp(-t / n0)"), (2, 300, 300, 3)),
        (clouds.Spec(2, True, "product", "sqrt(t + n1)"), (1, 300, 300, 128)),
        (clouds.Spec(2, True, "product"), (1, 300, 300, 200)),
        (clouds.Spec(2, True, "stored"), (1, 300, 300)),
    ][: None if thorough else 1]:
        operands = clouds.operands_for(spec, *sizes, wanted=(), device="cpu")
        totals = compiled(tiled.FORWARD, operands, spec)
        compiled(tiled.BACKWARD, (*operands, *totals, *totals), spec, clouds.Wanted(x=True, row_terms=True))


def compile_losses(thorough):
    capped, mean, masked = "s0*tanh(u/s0)", "t0*log_p", "where(lt(u, s0), u / 3, int8(int64(u)))"
    factors, everything = loss.Trained(x=True, weight=True), loss.Extras(True, True, True, True)
    learned = loss.Trained(weight=True, scalars=True)
    for dtype, depth, spec in [
        (torch.bfloat16, 2048, loss.Spec(capped, objective=mean, trained=factors._replace(bias=True))),
        (torch.float16, 2048, loss.Spec(capped, everything, capped, "float16", f"{mean} + entropy", learned)),
        (torch.float32, 128, loss.Spec(masked if thorough else "u", objective=mean, trained=factors)),
        (torch.bfloat16, 128, loss.Spec()),
        (torch.bfloat16, 128, loss.Spec("u", loss.Extras(argmax=True), "u", "float32", mean, loss.Trained(x=True))),
        (torch.bfloat16, 37, loss.Spec(capped, objective=mean, trained=factors)),
    ][: None if thorough else 3]:
        x, w, ones = torch.zeros(130, depth, dtype=dtype), torch.zeros(528, depth, dtype=dtype), torch.ones(1, 130)
        head = loss.Head(x, w, w[:, 0], ones[:, 0], None, ones[0] > 0, ones[0].long(), terms=ones)
        table, *_ = compiled(statistics.FORWARD, head, spec, 1)
        if not spec.logits:
            recomputed = spec._replace(objective="", trained=loss.Trained(scalars=True))
            compiled(statistics.BACKWARD, (*head, table, table, None, None), recomputed, 1)
    x, w = (torch.zeros(rows, 2048, dtype=torch.bfloat16) for rows in (130, 528))
    head, kept = loss.Head(x, w, pick=ones[0].long()), loss.Spec(keeps=loss.Keeps(exponentials=True))
    results = loss.Results(*compiled(statistics.FORWARD, head, kept, 1 << 27)[: len(loss.Results._fields)])
    known = results.statistics, results.statistics, results.exponentials, results.factors
    compiled(statistics.BACKWARD, (*head, *known), kept._replace(trained=factors), 1 << 27)
    adapted = head._replace(x=x.new_zeros(130, 2060), expand=x.new_zeros(528, 12))
    compiled(statistics.FORWARD, adapted, loss.Spec(objective="log_p", trained=loss.Trained(x=True, expand=True)), 1)
    if thorough:  # returned logits whose rows are not aligned
        x, w = (torch.zeros(rows, 768, dtype=torch.bfloat16) for rows in (130, 529))
        head = loss.Head(x, w, None, None, None, ones[0] > 0, ones[0].long(), terms=ones)
        spec = loss.Spec(logits="u", logits_dtype="bfloat16", objective=mean, trained=loss.Trained(weight=True))
        compiled(statistics.FORWARD, head, spec, 1 << 27)


def compile_sums(thorough):
    x, w, other = (torch.zeros(rows, 256, dtype=torch.bfloat16) for rows in (130, 4100, 4100))
    by_row, by_column, picks = torch.ones(1, 130), torch.ones(1, 4100), torch.zeros(130, 3, dtype=torch.int64)
    student, teacher = "(u / r0 - top0 - q0)", "(u1 * c0 - top1 - q1)"
    reductions = ["logsumexp: u / r0", "logsumexp: u1 * c0", f"sum: exp({teacher}) * ({teacher} - {student})"]
    reductions += ["logsumexp: u * m0", "max: u", f"sum 0 3: p0 * {student}", *["each 0 3: u"] * thorough]
    spec = table.Spec(" | ".join(reductions), "q2 + q3 + q5", table.Trained(x=True, by_row=True))
    operands = {
        "tile": x.new_zeros(9, 4100) > 0,
        "tile_rows": picks.T[:1],
        "picks": picks,
        "by_pick": torch.ones(1, 130, 3),
    }
    compiled(sums.SUMS, table.Inputs(x, w, None, None, None, x, other, None, by_row, by_column, **operands), spec, 1)
    if thorough:  # narrow rows, with no logsumexp; and the statistics of a transform with vectors
        spec = table.Spec("sum: log_sigmoid(u * s0)", "q0", table.Trained(scalars=True), "u", "bfloat16")
        compiled(sums.SUMS, table.Inputs(x, w[:72], w[:72, 0], by_row[:, 0]), spec, 1)
        head = loss.Head(x, w, pick=picks[:, 0], by_row=by_row, by_column=by_column)
        spec = loss.Spec("where(eq(r0, c0), -inf, u)", loss.Extras(entropy=True), guarded=True)
        known, *_ = compiled(statistics.FORWARD, head, spec, 1)
        compiled(statistics.BACKWARD, (*head, known, known, None, None), spec._replace(trained=loss.Trained(x=True)), 1)


def compile_streams(thorough):
    for count, dtype in [(4, torch.bfloat16), (8, torch.float32)][: None if thorough else 1]:
        x, weight = torch.zeros(32, count, 1, 256, dtype=dtype), torch.zeros(count, count * (count + 2), 256)
        mix, spec = torch.zeros(32, count, count), streams.Spec("bfloat16", joint=True, exact=True)
        products, squares = compiled(passes.PROJECT, (x, weight), spec)
        compiled(passes.COMBINE, (x, mix, x[:, 0, 0], mix[:, 0]), spec)
        compiled(passes.DOTS, (x, x, x[:, 0, 0], mix[:, 0]), spec)
        sources = x, weight, products[:, :1], squares[:, :1], x[:, :1], mix[:, :1], x, mix
        compiled(passes.GRADIENT, sources, spec, True, True)


if __name__ == "__main__":
    pose_as(sys.argv[1])
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None  # With one, Triton writes the constants as JSON.
    # One target for each of the compiler's backends also gets the formulas that bring no tile shape of their own.
    is_thorough = sys.argv[1] in ("sm_90", "gfx942")
    compile_gates(is_thorough)
    compile_mlps()
    compile_experts(is_thorough)
    compile_sinkhorn()
    compile_tiled(is_thorough)
    compile_streams(is_thorough)
    compiled(scaled.SCALED, [torch.zeros(9, 7, dtype=torch.bfloat16), torch.ones(1)], torch.bfloat16)
    compiled(_attention.BLOCKS, [torch.ones(2, 1, 256, 256, dtype=torch.bool)])
    compile_losses(is_thorough)
    compile_sums(is_thorough)
