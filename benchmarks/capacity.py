"""Find the most sequences for which a model's forward and backward fit on the GPU, for each contender.

The weights and their gradients are on the card, and no optimizer. The batch size is dynamic, so that it takes few
compilations.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from .measure import BACKENDS, SETTINGS
from .models import CONFIGURATIONS, model
from .sharing import release_memory
from .workload import Function, Workload

COMPILED = {name: {"backend": BACKENDS[name]} for name in ("stock", "default")} | {"dropped": SETTINGS["dropped"]}
CONTENDERS = ("eager", *COMPILED, "liger")


def largest(fits: Callable[[int], bool], guess: int = 16) -> int:
    """By doubling and then halving. 0 if nothing fits. A large guess avoids compiling for 32-bit offsets first."""
    low, high = 0, guess
    while fits(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def step_fits(workload: Workload, fn: Function, sequences: int) -> bool:
    release_memory()
    inputs = [row.repeat(sequences, 1) for row in workload.inputs]
    for tensor in inputs:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    try:
        Workload(fn, inputs, parameters=workload.parameters).run(fn, train=True)
    except torch.OutOfMemoryError:
        return False
    return True


def contenders(name: str, length: int) -> tuple[Workload, dict[str, Function]]:
    torch._dynamo.config.recompile_limit = 64
    with torch.device("cuda"):
        workload = model(name, 1, length)
    compiled = {name: torch.compile(workload.plain, **options) for name, options in COMPILED.items()}
    return workload, compiled | {"eager": workload.plain} | workload.peers


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.capacity", description=__doc__)
    parser.add_argument("model", choices=CONFIGURATIONS)
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no CUDA GPU found")
    workload, functions = contenders(args.model, args.length)
    print(f"{args.model} on {torch.cuda.get_device_name()}: sequences of {args.length} tokens")
    for name in args.contenders:
        found = largest(partial(step_fits, workload, functions[name])) if name in functions else "not available"
        print(f"{name:10}{found}", flush=True)


if __name__ == "__main__":
    main()
