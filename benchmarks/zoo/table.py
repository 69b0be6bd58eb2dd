"""The outcomes as Markdown."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .census import KINDS
from .defaults import Counts
from .trial import UNTRACED, Finding, Outcome

_HEADING = """# Coverage by architecture

Written by `python -m benchmarks.zoo --page`. [Coverage](coverage.md) has the method.
Every legal rewrite is forced, but in the figures for the default."""


def _line(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def _head(*cells: str) -> list[str]:
    return [_line(*cells), _line(*["---"] * len(cells))]


def _rewritten(findings: Sequence[Finding]) -> int:
    return sum(finding.missed is None for finding in findings)


def row(outcome: Outcome) -> str:
    kinds = ([it for it in outcome.findings if it.kind == kind] for kind in KINDS)
    counts = [f"{_rewritten(found)}/{len(found)}" if found else "" for found in kinds]
    pairs = (outcome.defaults or {}).values()
    counts.append("/".join(str(sum(column)) for column in zip(*pairs, strict=True)))
    if outcome.verdict != "right":
        return _line(outcome.name, *counts, outcome.verdict, outcome.note)
    misses: dict[str, list[str]] = {}
    for finding in outcome.findings:
        if finding.missed or finding.alone:
            misses.setdefault(finding.missed or "rewritten without its GEMMs", []).append(finding.source)
    reasons = "; ".join(f"{', '.join(sources)}: {reason}" for reason, sources in misses.items())
    return _line(outcome.name, *counts, f"{outcome.error:.0e}", reasons)


def _defaults(judged: Sequence[Counts]) -> list[str]:
    lines = _head(f"family, in {len(judged)} models at their real sizes", "forced", "by default on an H100", "share")
    for family in (*sorted({family for counts in judged for family in counts}), "all"):
        if pairs := [pair for counts in judged for its, pair in counts.items() if family in (its, "all")]:
            taken, legal = map(sum, zip(*pairs, strict=True))
            lines.append(_line(family, legal, taken, f"{taken / legal:.1%}"))
    return lines


def totals(outcomes: Sequence[Outcome]) -> str:
    """Patterns count where there is a stock to compare with."""
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    columns = "right", "wrong", "crashes", "stock fails", "not built"
    lines = [*_head("tried", *columns), _line(len(outcomes), *(verdicts[verdict] for verdict in columns)), ""]
    lines += _head("pattern", "present", "rewritten", "share", "not within one graph", "declined or not matched")
    findings = [finding for outcome in outcomes if outcome.verdict in columns[:3] for finding in outcome.findings]
    for kind in (*KINDS, "all"):
        if found := [it for it in findings if kind in (it.kind, "all")]:
            done, untraced = _rewritten(found), sum(it.missed == UNTRACED for it in found)
            lines.append(
                _line(kind, len(found), done, f"{done / len(found):.1%}", untraced, len(found) - done - untraced)
            )
    return "\n".join([*lines, "", *_defaults([it.defaults for it in outcomes if it.defaults is not None])])


def write(page: Path, outcomes: Sequence[Outcome]) -> None:
    rows = "\n".join([*_head("architecture", *KINDS, "default", "error", "why not"), *map(row, outcomes)])
    page.write_text(f"{_HEADING}\n\n## Totals\n\n{totals(outcomes)}\n\n## Architectures\n\n{rows}\n")
