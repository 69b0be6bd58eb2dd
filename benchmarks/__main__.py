"""Time eager, stock Inductor, inductor_ext, the hardware floor and whichever peers are installed."""

import argparse
import json
import os
import signal
import sys
import tempfile
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .cases import BOTH, SLOW_TO_COMPILE, Case, select
from .measure import CONTENDERS, Result
from .pool import Pool

PACKAGES: tuple[str, ...] = (
    "torch",
    "triton",
    "transformers",
    "liger-kernel",
    "cut-cross-entropy",
    "hyper-connections",
    "trl",
    "peft",
)
PACKAGES += ("quack-kernels", "sonic-moe", "flash-sinkhorn")
COLUMNS = {
    "wall_ms": ".3f",
    "device_ms": ".4f",
    "launches": "d",
    "peak_mib": ".1f",
    "held_mib": ".1f",
    "compile_s": ".1f",
    "error": ".1e",
}


def show(results: list[Result], progress: str) -> None:
    print(f"\n{progress} {results[0].case} ({results[0].mode})")
    print(f"{'':18}" + "".join(f"{column:>11}" for column in COLUMNS))
    for result in results:
        cells = ("-" if (v := getattr(result, column)) is None else format(v, spec) for column, spec in COLUMNS.items())
        print(f"{result.contender:18}" + "".join(f"{cell:>11}" for cell in cells), f" {result.note}", flush=True)


def environment() -> dict[str, str]:
    versions = {dist.name.replace("_", "-"): dist.version for dist in metadata.distributions() if dist.name}
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    return {"device": device} | {name: versions.get(name, "not installed") for name in PACKAGES}


def parse() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help="groups (loss), cases (loss/gpt2) or shapes (loss:4096,1024,32000)")
    parser.add_argument("--modes", nargs="+", choices=BOTH, default=BOTH)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=21, help="the most turns for each; the median is reported")
    parser.add_argument("--profiles", type=int, default=3, help="further turns, under the profiler, for device time")
    parser.add_argument("--jobs", type=int, default=1, help="cases compiled at once; they are timed one at a time")
    parser.add_argument("--quick", action="store_true", help="share compiled kernels, and do not check the results")
    parser.add_argument("--slow", action="store_true", help=f"compile {', '.join(SLOW_TO_COMPILE)} too")
    parser.add_argument("--cpu", action="store_true", help="run without a GPU, to try the harness on a small shape")
    parser.add_argument("--out", type=Path, default=Path("benchmark.json"))
    args = parser.parse_args()
    if min(args.rounds, args.profiles + 1, args.jobs) < 1:
        parser.error("--rounds and --jobs must be at least 1, and --profiles at least 0")
    if not torch.cuda.is_available() and not args.cpu:
        parser.error("no CUDA GPU found; --cpu runs the harness anyway")
    try:
        return args, select(args.cases, args.modes)
    except ValueError as error:
        parser.error(str(error))


def main() -> int:
    args, cases = parse()
    saved: dict[str, Any] = {"environment": environment(), "jobs": args.jobs, "results": []}
    print(", ".join(f"{name} {value}" for name, value in saved["environment"].items()), flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the pool ends its workers
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(max(2 * cores // args.jobs, 3), cores)))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        if not args.quick:
            os.environ["TMPDIR"] = caches  # where the workers' cold caches go
        for done, results in enumerate(Pool(cases, args).results(), 1):
            show(results, f"[{done}/{len(cases)}]")
            saved["results"] += map(asdict, results)
            args.out.write_text(json.dumps(saved, indent=1))
    print(f"\nSaved {len(cases)} cases to {args.out}")
    return int(any(result["note"].startswith("failed") for result in saved["results"]))


if __name__ == "__main__":
    sys.exit(main())
