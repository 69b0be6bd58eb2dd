"""Run a training step of each architecture on the CPU, with every legal rewrite. Count them, and check it."""

import argparse
import fnmatch
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from . import table
from .specimens import specimens
from .trial import COMPILERS, Finding, Outcome
from .workers import side_by_side


def _load(path: Path) -> dict[str, Outcome]:
    saved = json.loads(path.read_text()) if path.exists() else []
    return {it["name"]: Outcome(**it | {"findings": [Finding(**found) for found in it["findings"]]}) for it in saved}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="such as causal/llama or 'masked/*'; by default all")
    parser.add_argument("--compiler", choices=COMPILERS, default=COMPILERS[0], help="what gets the rewritten graphs")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=Path("zoo.json"))
    parser.add_argument("--resume", action="store_true", help="keep what --out has, and run the rest")
    parser.add_argument("--page", type=Path, help="a Markdown file to write the tables to")
    args = parser.parse_args()
    known = list(specimens())
    if stray := next((name for name in args.names if not fnmatch.filter(known, name)), None):
        parser.error(f"unknown architecture {stray!r}; use one of {', '.join(known)}")
    outcomes = _load(args.out) if args.resume else {}
    names = [name for name in known if name not in outcomes and any(fnmatch.fnmatch(name, it) for it in args.names)]
    for done, outcome in enumerate(side_by_side(names, args.compiler, args.jobs), 1):
        outcomes[outcome.name] = outcome
        print(f"[{done}/{len(names)}] {table.row(outcome)}", flush=True)
        args.out.write_text(json.dumps(list(map(asdict, outcomes.values())), indent=1))
    ordered = [outcomes[name] for name in known if name in outcomes]
    print(f"\n{table.totals(ordered)}")
    if args.page:
        table.write(args.page, ordered)
    return int(any(outcome.verdict in ("wrong", "crashes") for outcome in ordered))


if __name__ == "__main__":
    sys.exit(main())
