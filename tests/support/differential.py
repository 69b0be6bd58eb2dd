"""Compile the generator's programs and compare outputs, strides, gradients and mutated inputs with eager's.

usage: PYTHONPATH=.:tests python -m support.differential FIRST_SEED COUNT [--stage STAGE]
With TRITON_INTERPRET=1, CPU tensors run the kernels for an eighth of the seeds.
"""

import argparse
import contextlib
import itertools
import linecache
import sys
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
from support import DEVICE, FLOOR, FORCED, Probe, error, results, without_codegen
from support.attention import flex_anywhere
from support.conditioning import Jitter, nudged
from support.generated_attention import AttentionWriter
from support.generated_streams import StreamsWriter
from support.generated_transport import TransportWriter
from support.generator import NAMES, Writer, argument_for
from torch.nn.attention import SDPBackend, sdpa_kernel

from inductor_ext.kernels.launch import devices

# How far a rewritten graph is compiled, and the backend that goes as far without rewriting.
STAGES = {"dynamo": "eager", "autograd": without_codegen, "inductor": "inductor"}
NUDGES = 24
WRITERS = {3: AttentionWriter, 10: AttentionWriter, 5: TransportWriter, 12: StreamsWriter}  # by the seed modulo 14


class Unstable(Exception):
    """No other rounding leaves any entry of a result finite, so eager's digits cannot judge ours."""


def stage_of(seed, program):
    """Each stage takes several times as long as the one before. AOTAutograd decides what is saved."""
    return "inductor" if seed % 97 == 49 else "autograd" if seed % 9 == 0 or program.edited is not None else "dynamo"


def editing(fn, at):
    """`fn`, after which one of its arguments is overwritten."""

    def call(*inputs):
        outputs = fn(*inputs)
        inputs[at].detach().mul_(-2)
        return [output.clone() for output in outputs]

    return call


class Program(NamedTuple):
    source: str
    inputs: list
    precision: torch.dtype
    autocast: bool
    dynamic: bool
    edited: int | None  # an input that is overwritten between the forward and the backward
    regrouped: bool = False  # A fused Sinkhorn loop adds up its potentials apart from the matrix.

    def function(self):
        file, names = f"<program {hash(self.source)}>", dict(NAMES, __name__=__name__)
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        exec(compile(self.source, file, "exec"), names)
        return names["program"]

    def run(self, backend=None, widen=False):
        fn = self.function()
        if backend is not None:
            torch.compiler.reset()
            fn = torch.compile(fn, backend=backend, dynamic=self.dynamic)
        fn = torch.autocast(DEVICE, self.precision)(fn) if self.autocast and not widen else fn
        # The fused kernels' gradient is too large in a row whose keys all have a huge penalty, in float64 too.
        with sdpa_kernel(SDPBackend.MATH) if backend is None else contextlib.nullcontext():
            return results(fn if self.edited is None else editing(fn, self.edited), self.inputs, widen)

    def __str__(self):
        inputs = (
            t if isinstance(t, float) else f"{list(t.shape)} {t.stride()}{' grad' * t.requires_grad}"
            for t in self.inputs
        )
        settings = f"{self.precision}, autocast={self.autocast}, dynamic={self.dynamic}, edited={self.edited}"
        return f"{self.source}# {'; '.join(map(str, inputs))}\n# {settings}"


def _holds_floats(given):
    return isinstance(given, torch.Tensor) and given.is_floating_point()


def _is_roughly(result, exact):
    """Where eager is not finite, or has not one digit right, there is no result to keep."""
    size = exact.double().norm()
    return size.isfinite() and (result.double() - exact.double()).norm() <= 0.25 * size + 0.01


def _inputs(writer, seed, dtype, device):
    torch.manual_seed(seed)
    return [argument_for(given, dtype, device) for given in writer.inputs.values()]


def _is_misaligned(given):
    return _holds_floats(given) and given.data_ptr() % 16 != 0


def programs_for(seed):
    """Those of a seed's programs that eager gets roughly right. Each comes with eager's and float64's."""
    for attempt in itertools.count():
        writer = WRITERS.get(seed % 14, Writer)(f"{seed} {attempt}")
        source, precision = writer.source(), writer.pick(*[torch.float32] * 6, torch.bfloat16, torch.float16)
        autocast = precision != torch.float32 and writer.chance(0.4)
        inputs = _inputs(writer, seed, dtype := torch.float32 if autocast else precision, DEVICE)
        if DEVICE != "cpu" and "scaled_dot_product_attention" in source and any(map(_is_misaligned, inputs)):
            continue  # Stock may hand them to a fused kernel, whose fault ends the process.
        edited = writer.pick(*(at for at, given in enumerate(inputs) if _holds_floats(given)))
        edited = edited if writer.chance(0.2) else None
        program = Program(source, inputs, precision, autocast, writer.chance(0.1), edited)
        try:
            if DEVICE != "cpu":  # An index out of bounds raises on the CPU, and ends the process on a GPU.
                program.function()(*_inputs(writer, seed, dtype, "cpu"))
            # Within a checkpoint, eager does not notice that a saved tensor was overwritten.
            if "checkpoint" in source:
                program._replace(source=source.partition("\ndef program")[0].replace("inner", "program")).run()
            eager, exact = program.run(), program.run(widen=True)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        if eager.keys() == exact.keys() and all(_is_roughly(eager[name], exact[name]) for name in eager):
            yield program, eager, exact


def _long_strides(t):
    return [stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1]


def _noise(program, exact):
    """For each entry, how far from `exact` other roundings of the inputs and of each op can take eager."""
    noise = {name: torch.full_like(t, torch.nan, dtype=torch.float64) for name, t in exact.items()}
    step = torch.finfo(program.precision).eps
    for _ in range(NUDGES):
        inputs = [
            nudged(t.detach(), step).requires_grad_(t.requires_grad) if _holds_floats(t) else t for t in program.inputs
        ]
        with Jitter(sums=program.regrouped):
            found = program._replace(inputs=inputs).run()
        for name in found.keys() & noise.keys():
            off = (found[name].double() - exact[name].double()).abs()
            noise[name] = noise[name].fmax(off.where(off.isfinite(), torch.nan))
    return noise


def _inaccuracy(program, got, exact, noise):
    """By norm, and then entry by entry, since one huge entry hides the others from a norm."""
    off, size, floor = (got.double() - exact).abs(), exact.abs(), FLOOR[program.precision]
    if not got.isfinite().all():
        return "is not finite"
    if off.numel() == 0 or off.max() <= floor / 8:
        return None
    if size.max() <= floor / 8:  # What cancels to nothing has only an absolute error, at the size of the inputs.
        floor *= max(1, *(float(t.detach().abs().max()) for t in program.inputs if _holds_floats(t)))
        if off.max() <= floor / 8:
            return None
    if off.norm() > max(floor * size.norm(), 2 * noise.norm()):
        return f"is off by {error(got, exact):.1e}"
    excess = off / (4 * floor * (size + size.median()) + floor / 8 + 4 * noise)
    if excess.max() > 1:
        return f"has {got.flatten()[excess.argmax()]:.7g} for {exact.flatten()[excess.argmax()]:.7g}"
    return None


def differences(program, got, want, exact):
    """`got` must have the form of `want`, and be as close to `exact` as rounding lets `want` be."""
    found, noise = {}, None
    for name in sorted(got.keys() | want.keys()):
        if name not in got or name not in want:
            if got.get(name, want.get(name)).any():  # Stock too returns zeros where eager has no gradient.
                found[name] = "is missing on one side"
        elif (got[name].dtype, got[name].shape) != (want[name].dtype, want[name].shape):
            found[name] = f"is {got[name].dtype}{list(got[name].shape)}"
        elif name.startswith("output") and _long_strides(got[name]) != _long_strides(want[name]):
            found[name] = f"has strides {got[name].stride()}, not {want[name].stride()}"
        elif _inaccuracy(program, got[name], right := exact[name].double(), own := (want[name].double() - right).abs()):
            noise = noise or _noise(program, exact)
            if fault := _inaccuracy(program, got[name], right, own.fmax(noise.get(name, own))):
                if got[name].isfinite().all() and noise.get(name, own).isnan().all():
                    raise Unstable
                found[name] = fault
    return found


def _outcome(program, backend):
    try:
        return program.run(backend)
    except Exception as raised:
        return f"raises {type(raised).__name__}: {str(raised)[:400]}"


def _compare(program, eager, exact, stage):
    """What was done and what is wrong. None if the program cannot be judged, because stock raises on it too."""
    done = Probe(autograd=stage != "dynamo")
    with flex_anywhere():
        got = _outcome(program, done)
    got = _outcome(program, FORCED) if stage == "inductor" else got
    program = program._replace(regrouped="sinkhorn" in done.families)
    faults = {"it": got} if isinstance(got, str) else differences(program, got, eager, exact)
    failures = {d.source: d.reason for d in done.declined if "analysis failed" in d.reason}
    if (faults or failures) and stage == "dynamo":  # Only AOTAutograd settles what is saved or shares memory.
        return _compare(program, eager, exact, "autograd")
    if isinstance(got, str):  # What stock saves for the backward depends on Inductor's decompositions.
        stocks = [STAGES[stage], *["inductor"] * ("modified by an inplace operation" in got)]
        return None if any(isinstance(_outcome(program, stock), str) for stock in stocks) else (done, faults)
    for backend in dict.fromkeys([STAGES[stage], "inductor"]):  # Only Inductor computes 16-bit values in fp32.
        # Where stock itself departs from eager, either result is right.
        if faults and not isinstance(stock := _outcome(program, backend), str):
            departs = differences(program, stock, eager, exact).keys()
            agrees = {name for name in departs & faults.keys() if _is_like(program, name, got, stock)}
            faults = {name: fault for name, fault in faults.items() if name not in agrees}
    return done, faults | failures


def _is_like(program, name, got, stock):
    if name not in got or name not in stock:
        return name not in got and name not in stock
    ours, theirs = ({name: side[name].nan_to_num(7.0, 8.0, 9.0)} for side in (got, stock))
    return not differences(program, ours, theirs, theirs)


def check(seed, stage=None):
    """Compare the first of a seed's programs that can be judged. Returns the families that were rewritten."""
    for program, eager, exact in programs_for(seed):
        with mock.patch.object(devices, "INTERPRETED", devices.INTERPRETED and seed % 8 == 0):
            try:
                judged = _compare(program, eager, exact, stage or stage_of(seed, program))
            except Unstable:
                continue
        if judged is not None:
            done, faults = judged
            assert not faults, f"seed {seed}: {faults}\n{program}\n" + "\n".join(f"# {r.detail}" for r in done.rewrites)
            return done.families or ["nothing rewritten"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--stage", choices=STAGES, help="how far to compile every program; by default the seed decides")
    parser.add_argument("--step", type=int, default=1, help="between seeds; 14 gives one of `WRITERS` alone")
    arguments, tally = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    for done, seed in enumerate(itertools.islice(itertools.count(arguments.first, arguments.step), arguments.count), 1):
        try:
            tally.update(set(check(seed, arguments.stage)))
        except AssertionError as fault:
            tally["faults"] += 1
            print(fault, end="\n\n", flush=True)
        if done % 100 == 0 or done == arguments.count:
            print(f"{done} programs: {dict(tally)}", flush=True)
    return bool(tally["faults"])


if __name__ == "__main__":
    sys.exit(main())
