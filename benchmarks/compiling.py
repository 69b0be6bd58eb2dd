"""Time compilation of a whole model, each case in a new process.

`first-step` needs a GPU. It times stock's and the backend's first training step, with empty caches and then with full
ones. `matching` needs none. It times Dynamo's trace and the backend's rewrite, also with ten times the layers.
"""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NoReturn

import torch

from .models import CONFIGURATIONS

TOKENS = (4, 2048)


def _model(name: str, device: str, times: int = 1) -> torch.nn.Module:
    import transformers

    sizes: dict[str, Any] = CONFIGURATIONS[name]
    sizes = sizes | {"num_hidden_layers": sizes["num_hidden_layers"] * times}
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**sizes, use_cache=False)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def first_step(name: str, ours: bool, dynamic: bool) -> float:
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
    from inductor_ext._rewrite import rewrite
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


def _cold_and_warm(name: str, ours: bool, dynamic: bool) -> list[float]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=os.path.join(folder, "triton"))
        return [_afresh(first_step, name, ours, dynamic) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("what", choices=["first-step", "matching"])
    parser.add_argument("--model", choices=CONFIGURATIONS, default="llama3.2-1b")
    args = parser.parse_args()
    if args.what == "first-step" and not torch.cuda.is_available():
        parser.error("first-step needs a GPU")
    for shapes, dynamic in (("static", False), ("dynamic", True)):
        if args.what == "matching":
            for times in (1, 10):
                traced, rewritten, count = _afresh(matching, args.model, times, dynamic)
                print(f"{shapes}, layers x {times}: Dynamo {traced:.1f} s, {count} rewrites {rewritten:.2f} s")
        else:
            stock, ours = (_cold_and_warm(args.model, ours, dynamic) for ours in (False, True))
            for caches, theirs, own in zip(("cold", "warm"), stock, ours, strict=True):
                print(f"{shapes}, {caches}: stock {theirs:.1f} s, default {own:.1f} s, {own / theirs:.2f}x")


if __name__ == "__main__":
    main()
