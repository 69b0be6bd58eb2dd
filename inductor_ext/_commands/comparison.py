"""What `compare` returns."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass

from .._report import Report, in_units, table


@dataclass
class Run:
    """One contender. What was not measured is None."""

    step_ms: float | None = None
    peak_bytes: int | None = None  # above the weights and the inputs
    compile_s: float | None = None  # the first step, with empty caches
    output_error: float | None = None  # relative to eager, of the worst output
    gradient_error: float | None = None  # likewise, of all gradients as one vector
    failure: str | None = None


_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_ms": ("step", "{:.2f} ms".format),
    "peak_bytes": ("peak memory", in_units),
    "compile_s": ("compile", "{:.1f} s".format),
    "output_error": ("output error", "{:.1e}".format),
    "gradient_error": ("gradient error", "{:.1e}".format),
}


@dataclass(frozen=True, repr=False)
class Comparison:
    device: str
    backward: bool  # whether a step includes one
    eager: Run
    stock: Run
    inductor_ext: Run
    report: Report

    def _verdict(self) -> list[str]:
        stock, ours = self.stock, self.inductor_ext
        if not (stock.step_ms and ours.step_ms):
            return []
        if not self.report.rewrites:
            return ["Nothing was rewritten, so both run the same code and any difference is noise."]
        memory = f", in {(ours.peak_bytes or 0) / stock.peak_bytes:.2f} times its memory" if stock.peak_bytes else ""
        return [f"inductor_ext runs at {stock.step_ms / ours.step_ms:.2f} times stock's speed{memory}."]

    def __repr__(self) -> str:
        rows = [["", *(title for title, _ in _COLUMNS.values()), ""]]
        for name in ("eager", "stock", "inductor_ext"):
            run = getattr(self, name)
            cells = ("-" if (it := getattr(run, key)) is None else show(it) for key, (_, show) in _COLUMNS.items())
            rows.append([name, *cells, run.failure or ""])
        title = f"A forward{' and backward' * self.backward} on {self.device}. Errors are relative to eager."
        return "\n".join([str(self.report), "", title, *table(rows), *self._verdict()])

    def to_json(self) -> str:
        """An object with the attributes as keys."""
        return json.dumps(asdict(self), indent=1)
