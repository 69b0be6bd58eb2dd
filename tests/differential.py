"""Compile the generator's programs and compare outputs, strides, gradients and mutated inputs with eager's.

usage: PYTHONPATH=. python tests/differential.py FIRST_SEED COUNT [--inductor]
With TRITON_INTERPRET=1, CPU tensors run the kernels.
"""

import argparse
import itertools
import linecache
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import torch
from generator import NAMES, Writer, tensor_for
from support import DEVICE, FLOOR, FORCED, Probe, error, results, without_codegen

NUDGES = 4


class Program(NamedTuple):
    source: str
    inputs: list
    precision: torch.dtype
    autocast: bool
    dynamic: bool

    def function(self):
        file, names = f"<program {hash(self.source)}>", dict(NAMES, __name__=__name__)
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        exec(compile(self.source, file, "exec"), names)
        return names["program"]

    def run(self, backend=None, widen=False, inputs=None):
        fn = self.function()
        if backend is not None:
            torch.compiler.reset()
            fn = torch.compile(fn, backend=backend, dynamic=self.dynamic)
        fn = torch.autocast(DEVICE, self.precision)(fn) if self.autocast and not widen else fn
        return results(fn, inputs or self.inputs, widen)

    def __str__(self):
        shapes = "; ".join(f"{list(t.shape)} {t.stride()}{' grad' * t.requires_grad}" for t in self.inputs)
        return f"{self.source}# {shapes}\n# {self.precision}, autocast={self.autocast}, dynamic={self.dynamic}"


def program_for(seed):
    """The first of a seed's programs that eager can run."""
    for attempt in itertools.count():
        writer = Writer(f"{seed} {attempt}")
        source, precision = writer.source(), writer.pick(*[torch.float32] * 6, torch.bfloat16, torch.float16)
        autocast = precision != torch.float32 and writer.chance(0.4)
        torch.manual_seed(seed)
        inputs = [
            tensor_for(given, torch.float32 if autocast else precision, DEVICE) for given in writer.inputs.values()
        ]
        program = Program(source, inputs, precision, autocast, writer.chance(0.1))
        try:
            # Within a checkpoint, eager does not notice that a saved tensor was overwritten.
            program._replace(source=source.partition("\ndef program")[0].replace("inner", "program")).run()
            program.run(widen=True)
            if all(t.isfinite().all() for t in program.run().values()):
                return program
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue


def _long_strides(t):
    return [stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1]


def _noise(program, exact):
    """How far eager's results move from `exact` when the inputs move by a rounding: some programs amplify that."""
    noise, step = Counter(), torch.finfo(program.precision).eps
    for _ in range(NUDGES):
        inputs = [t.detach().clone() for t in program.inputs]
        for t, given in zip(inputs, program.inputs, strict=True):
            if t.is_floating_point():
                t.mul_(1 + step * torch.randn_like(t)).requires_grad_(given.requires_grad)
        for name, result in program.run(inputs=inputs).items():
            noise[name] = max(noise[name], error(result, exact[name]))
    return noise


def differences(program, got, want, exact):
    """`got` must have the form of `want`, and be as close to `exact`."""
    found, noise = {}, None
    for name in sorted(got.keys() | want.keys()):
        if name not in got or name not in want:
            if got.get(name, want.get(name)).any():  # Stock too returns zeros where eager has no gradient.
                found[name] = "is missing on one side"
        elif (got[name].dtype, got[name].shape) != (want[name].dtype, want[name].shape):
            found[name] = f"is {got[name].dtype}{list(got[name].shape)}"
        elif name.startswith("output") and _long_strides(got[name]) != _long_strides(want[name]):
            found[name] = f"has strides {got[name].stride()}, not {want[name].stride()}"
        elif not (off := error(got[name], exact[name])) <= max(
            FLOOR[program.precision], 2 * error(want[name], exact[name])
        ):
            noise = noise or _noise(program, exact)
            # A result that cancels to nothing has only an absolute error.
            if not (off <= 2 * noise[name] or (got[name] - exact[name]).abs().max() <= FLOOR[program.precision] / 8):
                found[name] = f"is off by {off:.1e}"
    return found


def check(seed, inductor=False):
    """Returns the families that were rewritten. Where stock itself departs from eager, either result is right."""
    program, done = program_for(seed), Probe()
    eager, exact = program.run(), program.run(widen=True)
    try:
        got = program.run(done)
        got = program.run(FORCED) if inductor else got
        faults = differences(program, got, eager, exact)
    except Exception as raised:
        if "modified by an inplace operation" in str(raised) and done.compiled > 1:
            return ["a saved input is overwritten after a graph break"]  # `docs/patterns.md` has this limit.
        got, faults = None, {"compiling": f"raises {type(raised).__name__}: {str(raised)[:400]}"}
    if faults:
        try:
            stock = program.run("inductor" if inductor else without_codegen)
        except Exception:
            if got is None:
                return ["stock raises too"]
            stock = eager
        if got is not None and not (faults.keys() & differences(program, got, stock, exact | stock).keys()):
            return [*done.families, "stock differs"]
    faults |= {d.source: d.reason for d in done.declined if "analysis failed" in d.reason}
    assert not faults, f"seed {seed}: {faults}\n{program}\n" + "\n".join(f"# {r.detail}" for r in done.rewrites)
    return done.families or ["nothing rewritten"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--inductor", action="store_true", help="also generate code, which is ten times slower")
    arguments, tally = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    for done, seed in enumerate(range(arguments.first, arguments.first + arguments.count), 1):
        try:
            tally.update(set(check(seed, arguments.inductor)))
        except AssertionError as fault:
            tally["faults"] += 1
            print(fault, end="\n\n", flush=True)
        if done % 100 == 0 or done == arguments.count:
            print(f"{done} programs: {dict(tally)}", flush=True)
    return bool(tally["faults"])


if __name__ == "__main__":
    sys.exit(main())
