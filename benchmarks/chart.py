"""Draw `docs/steps.svg` from the table of whole steps in `docs/benchmarks.md`. Needs matplotlib."""

import itertools
import json
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
CHART = DOCS / "steps.svg"
STYLES = {  # by column: label, colour
    "default": ("inductor_ext", "#d55e00"),
    "stock": ("torch.compile", "#0072b2"),
    "liger": ("Liger", "#009e73"),
}


def figures() -> dict[str, dict[str, list[float]]]:
    """Wall milliseconds, device milliseconds and MiB, by step and contender."""
    section = (DOCS / "benchmarks.md").read_text(encoding="utf-8").partition("## Whole steps\n")[2]
    lines = itertools.takewhile(bool, section[section.index("\n|") + 1 :].splitlines())
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    steps = {row[0].partition(":")[0]: dict(zip(head, row, strict=True)) for row in rows}
    return {step: {name: list(map(float, row[name].split("/"))) for name in STYLES} for step, row in steps.items()}


def draw(path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"font.size": 9, "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.9), layout="constrained", sharey=True)
    steps = figures()
    measures = {
        "speed ÷ stock's (more is better)": lambda own, stock: stock[0] / own[0],
        "peak memory ÷ stock's (less is better)": lambda own, stock: own[2] / stock[2],
    }
    for panel, (title, ratio) in zip(panels, measures.items(), strict=True):
        for place, (name, (label, colour)) in enumerate(STYLES.items(), -1):
            ratios = [ratio(step[name], step["stock"]) for step in steps.values()]
            bars = panel.barh([at + 0.27 * place for at in range(len(steps))], ratios, 0.25, color=colour, label=label)
            if name != "stock":
                panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        panel.set_xlabel(title)
        panel.margins(x=0.08, y=0.02)
    panels[0].set_yticks(range(len(steps)), list(steps))
    panels[0].invert_yaxis()
    figure.suptitle("A training step, forward and backward, on an H100")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(STYLES), frameon=False)
    figure.savefig(path, dpi=150, metadata={"Description": json.dumps(steps), "Date": None, "Creator": None})


if __name__ == "__main__":
    draw(CHART)
