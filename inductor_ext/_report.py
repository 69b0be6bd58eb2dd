"""What was rewritten, what was declined, and why."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rewrite:
    family: str  # "gate", "logsumexp" or "sinkhorn"
    source: str  # "file:line" of the user's code
    code: str  # the text of that line
    detail: str  # the variant, dtype and shape, for people to read


@dataclass(frozen=True)
class Declined:
    family: str  # as in Rewrite, or "all" where a whole graph was left alone
    source: str
    code: str
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)

    def __repr__(self) -> str:
        """A table. Identical entries, such as those of repeated layers, share a row."""
        entries = [("rewritten", r.family, r.source, r.detail, r.code) for r in self.rewrites]
        entries += [("declined", d.family, d.source, d.reason, d.code) for d in self.declined]
        if not entries:
            return "inductor_ext: no pattern found"
        rows = [("result", "family", "times", "source", "detail")]
        for (result, family, source, text, code), times in Counter(entries).items():
            rows += [(result, family, str(times), os.path.basename(source), text)]
            rows += [("", "", "", "", f"> {code}")] if code else []
        widths = [max(len(row[column]) for row in rows) for column in range(5)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"inductor_ext: {len(self.rewrites)} rewritten, {len(self.declined)} declined", *table])


def joined(reports: Sequence[Report]) -> Report:
    return Report([r for report in reports for r in report.rewrites], [d for r in reports for d in r.declined])


listeners: list[Callable[[Report], None]] = []  # Each hears of every graph that has been compiled.
