"""Random cases: those that the cost model is fitted to, and others to check it on."""

import functools
import math
import random

SWEEPS = {"fitted": (1, 260), "unseen": (4, 200)}  # a seed, and how many cases. Renew a seed that was tuned to.

HIDDEN = (256, 384, 512, 576, 640, 768, 896, 1024, 1280, 1536, 2048, 2304, 2560, 3072, 3584, 4096, 5120, 6144, 8192)
VOCABULARY = (
    1000,
    8192,
    16384,
    30522,
    32000,
    32768,
    49152,
    50257,
    50304,
    65536,
    100352,
    128256,
    151936,
    201088,
    262144,
)
LOSSES = ("mean",) * 5 + ("rows", "rows", "frozen", "rows+frozen", "gather", "rows+gather", "logits", "logits")
LOSSES += ("logits+frozen", "smoothed", "metric", "fp16", "fp16", "fp32")
ACTIVATIONS = ("silu", "silu", "silu", "gelu", "gelu_tanh", "squared_relu", "mish")
LAYOUTS = ("separate",) * 4 + ("packed", "interleaved", "transposed", "ungated", "ungated")


def _between(rng: random.Random, least: int, most: int) -> int:
    """Uniform in the logarithm, and mostly a round number."""
    count = int(math.exp(rng.uniform(math.log(least), math.log(most))))
    return count if rng.random() < 0.3 else -(-count // 128) * 128


def _loss(rng: random.Random) -> str | None:
    tokens, hidden, vocabulary, form = _between(rng, 256, 32768), *map(rng.choice, (HIDDEN, VOCABULARY, LOSSES))
    softcap, ignored, logits = rng.choice((0, 0, 0, 0, 30.0)), rng.choice((0, 0, 0.3, 0.6)), tokens * vocabulary
    weight = 12 if form == "fp32" else 1  # so that many fit on the card together, and each is quickly timed
    fits = logits * (3 if {"gather", "logits", "metric", "fp32"} & {*form.split("+")} else 1) <= 2e9
    fits = fits and logits * hidden * weight <= 3e12 and vocabulary * hidden <= 8e8
    return f"loss:{tokens},{hidden},{vocabulary},{softcap},{ignored},{form}" if fits else None


def _mlp(rng: random.Random) -> str | None:
    tokens, hidden, unit = _between(rng, 512, 65536), rng.choice(HIDDEN), rng.choice((8, 32, 128, 256, 256))
    inner = round(hidden * rng.uniform(1.5, 5) / unit) * unit
    spec = f"mlp:{tokens},{hidden},{inner},{rng.choice(ACTIVATIONS)},{rng.choice(LAYOUTS)}"
    return spec if tokens * hidden * inner <= 6e11 and tokens * inner <= 2e8 else None


def _sinkhorn(rng: random.Random) -> str | None:
    rows = rng.choice((4, 8, 20, 64, 100, 256, 700, 2048))
    batch, columns = _between(rng, 1, max(2**25 // rows**2, 2)), rng.choice((rows, rows, 2 * rows))
    spec = f"{rng.choice(('log', 'mhc', 'potentials'))}:{batch},{rows},{columns},{rng.choice((2, 3, 5, 8))}"
    return spec if batch * rows * columns <= 2**25 else None


@functools.cache
def drawn(sweep: str) -> dict[str, str]:
    """Each case's mode."""
    (seed, count), cases = SWEEPS[sweep], {}
    rng = random.Random(seed)
    while len(cases) < count:
        draw, spec = rng.choices((_loss, _mlp, _sinkhorn), (55, 35, 10))[0], None
        while spec is None:
            spec = draw(rng)
        cases[spec] = "train" if rng.random() < 0.75 else "forward"
    return cases
