"""Time compilation of a whole model, each case in a new process.

`first-step` needs a GPU. It times stock's and the backend's first training step, with empty caches and then with full
ones. The four runs, static and dynamic, go side by side, each on a quarter of the cores.

`matching` needs none. It times Dynamo's trace and the backend's rewrite, also with ten times the layers.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NoReturn

import torch

from .models import CONFIGURATIONS, build

TOKENS = (4, 2048)
SHAPES = {"static": False, "dynamic": True}
STARTS = "cold", "warm"


def _model(name: str, device: str, times: int = 1) -> torch.nn.Module:
    with torch.device(device):
        return build(name, num_hidden_layers=CONFIGURATIONS[name]["num_hidden_layers"] * times)


def first_step(name: str, ours: bool, dynamic: bool, caches: str, cores: list[int]) -> float:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_HOME=caches)
    os.sched_setaffinity(0, cores)
    model, ids = _model(name, "cuda"), torch.zeros(TOKENS, dtype=torch.long, device="cuda")
    torch.cuda.synchronize()
    start, backend = time.perf_counter(), "inductor"
    if ours:
        from inductor_ext import backend
    torch.compile(model, backend=backend, dynamic=dynamic)(input_ids=ids, labels=ids).loss.backward()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def matching(name: str, times: int, dynamic: bool) -> tuple[float, float, int]:
    """Nothing runs, so the weights' memory is never touched."""
    from inductor_ext._compiler.rewrite import rewrite
    from inductor_ext._settings import Settings

    def backend(graph: torch.fx.GraphModule, example_inputs: object) -> NoReturn:
        traced = time.process_time()
        report, _ = rewrite(graph, Settings(force=True))
        found.append((traced - start, time.process_time() - traced, len(report.rewrites)))
        raise SystemExit

    found: list[tuple[float, float, int]] = []
    model, ids = _model(name, "meta", times).to_empty(device="cpu"), torch.zeros(TOKENS, dtype=torch.long)
    start = time.process_time()
    with contextlib.suppress(SystemExit):
        torch.compile(model, backend=backend, dynamic=dynamic)(input_ids=ids, labels=ids)
    return found[0]


def _afresh(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _cold_and_warm(name: str, ours: bool, dynamic: bool, cores: list[int]) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for start in STARTS:
            seconds.append(_afresh(first_step, name, ours, dynamic, caches, cores))
            print(f"{'default' if ours else 'stock'}, {dynamic=}, {start}: {seconds[-1]:.1f} s", file=sys.stderr)
    return seconds


def _show_first_steps(name: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    share = max(len(cores) // 4, 1)
    with ThreadPoolExecutor(len(cores) // share) as pool:
        runs = {
            key: pool.submit(_cold_and_warm, name, *key, cores[at * share % len(cores) :][:share])
            for at, key in enumerate(itertools.product((False, True), SHAPES.values()))
        }
    for shapes, dynamic in SHAPES.items():
        for start, stock, ours in zip(STARTS, runs[False, dynamic].result(), runs[True, dynamic].result(), strict=True):
            print(f"{shapes}, {start}: stock {stock:.1f} s, default {ours:.1f} s, {ours / stock:.2f}x")


def _show_matching(name: str) -> None:
    for (shapes, dynamic), times in itertools.product(SHAPES.items(), (1, 10)):
        traced, rewritten, count = _afresh(matching, name, times, dynamic)
        print(f"{shapes}, layers x {times}: Dynamo {traced:.1f} s, {count} rewrites {rewritten:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("what", choices=["first-step", "matching"])
    parser.add_argument("--model", choices=["gemma3-270m", "llama3.2-1b"], default="llama3.2-1b")
    args = parser.parse_args()
    if args.what == "first-step" and not torch.cuda.is_available():
        parser.error("first-step needs a GPU")
    (_show_matching if args.what == "matching" else _show_first_steps)(args.model)


if __name__ == "__main__":
    main()
