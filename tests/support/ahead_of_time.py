"""Compile every kernel for a GPU that is not here, exactly as its launcher would call it.

usage: python -m support.ahead_of_time sm_90     (prints a JSON line for each kernel; TRITON_INTERPRET must be off)
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from inductor_ext.kernels import numerics
from inductor_ext.kernels.formula import activations
from inductor_ext.kernels.formula.expr import SIGNATURES
from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.loss import plan as logsumexp
from inductor_ext.kernels.loss.spec import Head, Recipe
from inductor_ext.kernels.mlp import gate
from inductor_ext.kernels.mlp import plan as mlp
from inductor_ext.kernels.mlp import spec as problem
from inductor_ext.kernels.sinkhorn import plan as sinkhorn
from inductor_ext.kernels.sinkhorn.spec import Operands, Side
from inductor_ext.kernels.sinkhorn.spec import Recipe as Steps

# Large arguments of the sine and cosine are reduced in float64.
CALLS = [f"{name}({', '.join(['a', '(a - b)', 'True'][:arity])})" for name, (arity, *_) in SIGNATURES.items()]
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


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled": int(stack)}


def has_scattered_threads(compiled):
    """Whether in some layout an axis's lanes, or its warps, are interleaved with another's."""
    for bases in re.findall(r"(?:lane|warp) = (\[\[.*?\]\])", compiled.asm["ttgir"]):
        axes = [next((axis for axis, step in enumerate(base) if step), None) for base in json.loads(bases)]
        runs = [axis for axis, _ in itertools.groupby(axes) if axis is not None]
        if len(runs) != len(set(runs)):
            return True
    return False


def nvidia_facts(compiled, options):
    ptx = compiled.asm["ptx"]
    return resources(compiled) | {
        "tma": "cp.async.bulk.tensor" in ptx,
        "mma": next((name for name in ("wgmma", "tcgen05.mma", "mma.sync") if name in ptx), None),
        "two_fit": options.get("maxnreg") is None or 2 * (compiled.metadata.shared + 1024) <= 228 << 10,
        "fp64": ".f64" in ptx,
        "shuffles": "shfl.sync" in ptx,
        "asserts": "__assertfail" in ptx,
    }


def amd_facts(compiled, options):
    code = compiled.asm["amdgcn"]
    return {
        "tma": False,
        "mma": "mfma" if "v_mfma" in code else None,
        "fp64": bool(re.search(r"v_(fma|mul)_f64", code)),
    }


def compile_instead_of_launching(name):
    seen, amd = set(), name.startswith("gfx")

    def launch(kernel, programs, device, *args, **options):
        compiled = kernel.warmup(*args, grid=(programs,), **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            facts = {
                "kernel": compiled.name,
                "shared": compiled.metadata.shared,
                "threads": compiled.metadata.num_warps * target.warp_size,
                "access": options.get("ACCESS"),
                "scattered": has_scattered_threads(compiled),
            }
            print(json.dumps(facts | (amd_facts if amd else nvidia_facts)(compiled, options)), flush=True)

    target = GPUTarget("hip", name, 64) if amd else GPUTarget("cuda", int(name.removeprefix("sm_")), 32)
    triton.runtime.driver.set_active(AbsentDriver(target))
    numerics.INLINE_PTX, sinkhorn.gradient.AMD = tl.constexpr(not amd), tl.constexpr(amd)
    devices.launch = launch
    devices.runs_triton = lambda device: True
    hardware = devices.Hardware(100, hopper=name == "sm_90", cooperative=not amd, amd=amd, lanes=target.warp_size)
    devices.hardware = lambda device: hardware


def call_every_launcher(thorough):
    """Unless `thorough`, it leaves out formulas and options that bring no tile shape of their own."""
    for activation, dtype in list(zip(activations.NAMED, devices.DTYPES * 2, strict=True))[:: 1 if thorough else 5]:
        a, b = torch.zeros(2, 8, 128, dtype=dtype).chunk(2, -1)
        if dtype == torch.float16:
            a = torch.zeros(64, 2, 8, dtype=dtype).permute(1, 2, 0)
        gate.forward(a, b, activations.formula_of(activation, 0.1))
        gate.backward(b, a, b, activations.formula_of(activation, 0.1) + " / n0", torch.ones(1))
    if thorough:
        gate.backward(b, a, b, " + ".join(CALLS))

    for packing, dtype, depth, extras in [
        ("separate", torch.bfloat16, 2048, False),
        ("interleaved", torch.float16, 128, True),
        ("halves", torch.bfloat16, 37, False),
        ("single", torch.float32, 128, False),
    ]:
        recipe = problem.Recipe(packing, "a*ndtr(a)" + "*b" * (packing != "single") + "*v0" * extras)
        x, w = torch.zeros(130, depth, dtype=dtype), torch.zeros(256 + 256 * recipe.packed, depth, dtype=dtype)
        bias, vectors = (w[:, 0], torch.ones(1, 256)) if extras else (None, None)
        up = problem.Up(x, w, bias, w.clone() if packing == "separate" else None, None, vectors)
        saved = mlp.forward(up, recipe, True)[1]
        mlp.backward(problem.Down(x, w[:256].T.contiguous(), saved, vectors), recipe, True, extras)

    log, guarded = Side(0.0), (Side(1.0, "add", 1e-6), Side(0.5, "clamp", 1e-6))
    for shape, dtype, steps, vectors in [
        ((64, 4, 4), torch.float32, Steps(39, -2, False, *guarded, softmax=-1, offset=1e-6), False),
        ((3, 13, 5), torch.bfloat16, Steps(7, -1, True, log, log, matrix=False, factored=True), True),
        ((2, 8, 48), torch.float32, Steps(40, -2, True, log, log, exp=True), False),
        ((4, 1025, 1025), torch.float32, Steps(200, -1, True, log, log, matrix=False, factored=True), True),
        ((1, 40, 9000), torch.float16, Steps(7, -2, False, *guarded, factored=True, absolute=True), True),
        ((1, 520, 9000), torch.float32, Steps(6, -2, False, *guarded, matrix=False, factored=True), False),
    ]:
        x = torch.zeros(shape, dtype=dtype)
        x = x.mT.contiguous().mT if steps.exp else x
        first, second = (x.sum(steps.dim(side)) if vectors else None for side in (0, 1))
        affine = (x[0, 0, 0], x[0]) if steps.softmax else ()
        operands = Operands(x, first, second, None if steps.matrix else second, *affine)
        operands = operands._replace(numbers=torch.zeros(5) if steps.softmax or steps.absolute else None)
        sinkhorn.backward(sinkhorn.forward(operands, steps, False)[:2], operands, steps, None, vectors)

    capped, loss = "s0*tanh(u/s0)", "t0*log_p"
    everything, masked = "weighted entropy argmax column_sums", "where(lt(u, s0), u / 3, int8(int64(u)))"
    for dtype, depth, recipe in [
        (torch.bfloat16, 2048, Recipe(capped, objective=loss, gradients="x weight bias")),
        (torch.float16, 2048, Recipe(capped, everything, capped, "float16", f"{loss} + entropy", "weight scalars")),
        (torch.float32, 128, Recipe(masked if thorough else "u", objective=loss, gradients="x weight")),
        (torch.bfloat16, 128, Recipe()),
        (torch.bfloat16, 128, Recipe("u", "argmax", "u", "float32", loss, "x")),
        (torch.bfloat16, 37, Recipe(capped, objective=loss, gradients="x weight")),
    ][: None if thorough else 3]:
        x, w, ones = torch.zeros(130, depth, dtype=dtype), torch.zeros(528, depth, dtype=dtype), torch.ones(1, 130)
        head = Head(x, w, w[:, 0], ones[:, 0], ones[0] > 0, ones[0].long(), None, ones)
        statistics = logsumexp.forward(head, recipe, 1)[0].statistics
        if not recipe.logits:
            logsumexp.backward(head, recipe, (statistics, statistics), [False, False, False, True], 1)
    if thorough:  # returned logits whose rows are not aligned
        x, w = (torch.zeros(rows, 768, dtype=torch.bfloat16) for rows in (130, 529))
        head = Head(x, w, None, None, ones[0] > 0, ones[0].long(), None, ones)
        logsumexp.forward(head, Recipe("u", "", "u", "bfloat16", loss, "weight"), 1 << 27)


if __name__ == "__main__":
    compile_instead_of_launching(sys.argv[1])
    call_every_launcher(thorough=sys.argv[1] in ("sm_90", "gfx942"))  # one for each of the compiler's backends
