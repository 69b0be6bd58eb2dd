"""What was rewritten, what was declined, and why."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field

Shape = tuple[int | None, ...]  # None is a size that depends on data


@dataclass(frozen=True)
class Rewrite:
    family: str  # "adapter", "attention", "gate", "logsumexp", "sinkhorn" or "streams"
    source: str  # "file:line" of the user's code
    code: str  # the text of that line
    detail: str  # the variant, dtype and shape, for people to read
    shape: Shape = ()  # of the attention's result, a layer's, the activation, the logits or the matrices
    saved_bytes: int = 0  # an estimate, against stock
    dtype: str = ""  # that the op computes with, after autocast


@dataclass(frozen=True)
class Declined:
    family: str  # as in Rewrite, or "all" where a whole graph was left alone
    source: str
    code: str
    reason: str
    shape: Shape = ()  # empty where no whole pattern was found
    dtype: str = ""  # likewise


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def in_units(count: float) -> str:
    """Bytes."""
    power = next((power for power in (3, 2, 1) if count >= 1024**power), 0)
    return f"{count / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


@dataclass(frozen=True, repr=False)
class Report:
    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)

    def __repr__(self) -> str:
        """A table. Identical entries, such as those of repeated layers, share a row."""
        entries: Counter[Rewrite | Declined] = Counter([*self.rewrites, *self.declined])
        if not entries:
            return "inductor_ext: no pattern found"
        rows = [["result", "family", "times", "shape", "dtype", "each saves", "source", "detail"]]
        for entry, times in entries.items():
            shape = " x ".join("?" if size is None else str(size) for size in entry.shape)
            if isinstance(entry, Rewrite):
                result, saves, text = "rewritten", in_units(entry.saved_bytes) * bool(entry.saved_bytes), entry.detail
            else:
                result, saves, text = "declined", "", entry.reason
            rows += [
                [result, entry.family, str(times), shape, entry.dtype, saves, os.path.basename(entry.source), text]
            ]
            rows += [[*[""] * 7, f"> {entry.code}"]] if entry.code else []
        return "\n".join([f"inductor_ext: {len(self.rewrites)} rewritten, {len(self.declined)} declined", *table(rows)])

    def to_json(self) -> str:
        """An object with the lists `rewrites` and `declined`, whose entries have the attributes as keys."""
        return json.dumps(asdict(self), indent=1)


def joined(reports: Sequence[Report]) -> Report:
    return Report([r for report in reports for r in report.rewrites], [d for r in reports for d in r.declined])


listeners: list[Callable[[Report], None]] = []  # Each hears of every graph that has been compiled.


@contextlib.contextmanager
def collected() -> Iterator[list[Report]]:
    """The reports of the graphs that are compiled meanwhile."""
    reports: list[Report] = []
    listeners.append(listener := reports.append)
    try:
        yield reports
    finally:
        listeners.remove(listener)
