"""How close the default came to the better of stock and forced, in a run of the benchmarks.

usage: python -m benchmarks.verdicts benchmark.json
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

CLOSE, BEHIND = 1.03, 1.05

Results = dict[str, dict[str, Any]]  # by contender


def by_case(path: Path) -> dict[tuple[str, str], Results]:
    """The cases, with their modes, that have a time for all three."""
    cases: dict[tuple[str, str], Results] = defaultdict(dict)
    for result in json.loads(path.read_text(encoding="utf-8"))["results"]:
        if result["wall_ms"] is not None:
            cases[result["case"], result["mode"]][result["contender"]] = result
    return {case: results for case, results in cases.items() if results.keys() >= {"stock", "default", "forced"}}


def main() -> None:
    cases, close, behind = by_case(Path(sys.argv[1])), 0, 0
    print(f"{'':70}{'stock':>9}{'default':>9}{'forced':>9}")
    for (name, mode), results in cases.items():
        stock, default, forced = (results[it]["wall_ms"] for it in ("stock", "default", "forced"))
        close, behind = close + (is_close := default <= CLOSE * min(stock, forced)), behind + (default > BEHIND * stock)
        if not is_close:
            print(f"{name:60} {mode:9}{stock:9.3f}{default:9.3f}{forced:9.3f}")
    print(f"Of {len(cases)} cases, the default is within 3% of the better in {close}, and 5% behind stock in {behind}.")


if __name__ == "__main__":
    main()
