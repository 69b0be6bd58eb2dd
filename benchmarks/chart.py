"""Draw `docs/loss.svg` from the table of the loss in training, in `docs/benchmarks.md`. Needs matplotlib."""

import itertools
import json
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
CHART = DOCS / "loss.svg"
CASES = {  # the rows to draw: three sizes of head, and ignored labels
    "gpt2": "GPT-2",
    "qwen-0.5b": "Qwen 0.5B",
    "llama3-8b": "Llama 3 8B",
    "llama3-8b-sft": "Llama 3 8B, 60% ignored",
}
STYLES = {  # by column: label, colour, marker
    "default": ("inductor_ext", "#d55e00", "*"),
    "stock": ("torch.compile", "#0072b2", "o"),
    "eager": ("eager", "#777777", "X"),
    "liger": ("Liger", "#009e73", "^"),
    "liger-16": ("Liger, larger chunks", "#009e73", "v"),
    "cce": ("Cut Cross-Entropy", "#cc79a7", "s"),
}


def figures() -> dict[str, dict[str, list[float]]]:
    """Milliseconds and MiB, by case and contender."""
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").partition("### Training\n\n")[2].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in itertools.takewhile(bool, lines))
    cases = {row[0].partition(":")[0]: dict(zip(head, row, strict=True)) for row in rows}
    return {case: {name: list(map(float, cases[case][name].split("/"))) for name in STYLES} for case in CASES}


def draw(path: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams.update({"font.size": 9, "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False})
    figure, panels = pyplot.subplots(1, len(CASES), figsize=(10, 3.1), layout="constrained", sharex=True)
    for panel, (case, points) in zip(panels, figures().items(), strict=True):
        for name, (label, colour, marker) in STYLES.items():
            (ms, mib), ours = points[name], name == "default"
            panel.scatter(
                mib / 1024, ms, 130 if ours else 36, colour, marker=marker, label=label, zorder=4 - ours, lw=0
            )
        panel.set(title=CASES[case], xscale="log", xlim=(0.06, 40), xlabel="peak memory, GiB")
        panel.set_ylim(0, 1.1 * max(ms for ms, _ in points.values()))
        panel.title.set_fontsize(9)
        panel.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        panel.grid(color="#e8e8e8")
    panels[0].set_ylabel("forward and backward, ms")
    figure.suptitle("A model's head and cross-entropy, in bf16 on an H100. Lower and further left is better.")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(STYLES), frameon=False)
    figure.savefig(path, dpi=150, metadata={"Description": json.dumps(figures()), "Date": None, "Creator": None})


if __name__ == "__main__":
    draw(CHART)
