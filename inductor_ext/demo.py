"""Train a small, unmodified model with all three patterns, under stock `torch.compile` and under this backend.

Run it with `python -m inductor_ext.demo`.
"""

import copy
import statistics
import time
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import inductor_ext
from inductor_ext._commands.measure import peak_bytes

STREAMS = 4
STEPS = 10


class Block(nn.Module):
    """A GEGLU layer between residual streams, which a doubly stochastic matrix mixes."""

    def __init__(self, width: int, iterations: int) -> None:
        super().__init__()
        self.iterations = iterations
        self.mix = nn.Linear(width, STREAMS * STREAMS)
        self.gate, self.up = nn.Linear(width, 4 * width, bias=False), nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, streams: Tensor) -> Tensor:
        x = F.rms_norm(streams.mean(-2), streams.shape[-1:])
        z = self.mix(x).float().unflatten(-1, (STREAMS, STREAMS))
        for _ in range(self.iterations):
            z = z.log_softmax(-1).log_softmax(-2)
        mixed: Tensor = (z.exp().unsqueeze(-1) * streams.unsqueeze(-3)).sum(-2)
        update = self.down(F.gelu(self.gate(x)) * self.up(x))
        return torch.add(mixed, update.unsqueeze(-2)).to(streams.dtype)


class Model(nn.Module):
    def __init__(self, vocabulary: int, width: int, iterations: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, STREAMS * width)
        self.block = Block(width, iterations)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        streams = self.block(self.embedding(tokens).unflatten(-1, (STREAMS, -1)))
        return F.cross_entropy(self.head(streams.mean(-2)).float(), targets)


@dataclass
class Run:
    losses: list[float]
    gradient: Tensor  # of the first step
    first_step_s: float
    step_ms: float
    peak_mib: float


def mixed_precision(tokens: Tensor) -> torch.autocast:
    return torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda)


def flat_gradient(model: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None]).double()


def train(model: Model, backend: str | inductor_ext.Backend, tokens: Tensor, targets: Tensor) -> Run:
    model = copy.deepcopy(model)
    compiled = torch.compile(model, backend=backend)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def forward_and_backward() -> float:
        with mixed_precision(tokens):
            loss = compiled(tokens, targets)
        loss.backward()
        return float(loss.item())

    losses, seconds = [], []
    for step in range(STEPS):
        start = time.perf_counter()
        losses.append(forward_and_backward())
        seconds.append(time.perf_counter() - start)
        if step == 0:
            gradient = flat_gradient(model)
        optimizer.step()
        optimizer.zero_grad()
        if tokens.is_cuda:
            torch.cuda.synchronize()
    peak_mib = peak_bytes(forward_and_backward, tokens.device) / 2**20
    return Run(losses, gradient, seconds[0], 1e3 * statistics.median(seconds[1:]), peak_mib)


def on_an_h100() -> str:
    with torch.device("meta"):
        model, tokens = (
            Model(vocabulary=128256, width=2048, iterations=20).bfloat16(),
            torch.zeros(8192, dtype=torch.long),
        )
    return str(inductor_ext.Backend(gpu="h100").explain(model, tokens, tokens))


def main() -> None:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", r"\s*Online softmax")  # Stock Inductor's, on every Sinkhorn step.
    if torch.cuda.is_available():
        print(f"Running on {torch.cuda.get_device_name()}, under bf16 autocast.")
        device, rows, model = "cuda", 8192, Model(vocabulary=32768, width=512, iterations=20)
    else:
        print("No GPU found. The ops run on the CPU, which shows that they are right and says nothing of their speed.")
        device, rows, model = "cpu", 512, Model(vocabulary=8192, width=32, iterations=4)
    model.to(device)
    tokens = torch.randint(model.head.out_features, (rows,), device=device)
    targets = tokens.roll(-1)

    forced = inductor_ext.Backend(force=True)
    with mixed_precision(tokens):
        reports = [backend.explain(model, tokens, targets) for backend in (inductor_ext.backend, forced)]
    print(f"\nBy default, only what is known to pay is rewritten:\n{reports[0]}")
    print(f"\nWith Backend(force=True), everything is:\n{reports[1]}")
    if device == "cpu":
        print(f'\nBackend(gpu="h100") says what an H100 would do at full size, from meta tensors:\n{on_an_h100()}')

    exact = copy.deepcopy(model).double()
    exact(tokens, targets).backward()
    reference = flat_gradient(exact)
    del exact

    contenders: dict[str, str | inductor_ext.Backend] = {"stock": "inductor", "default": inductor_ext.backend}
    if device == "cpu":
        del contenders["default"]  # It would be stock again.
    print(f"\n{STEPS} training steps each. Compiling takes a while; the gradient's error is against a float64 model.")
    torch.compile(lambda t: t.exp())(reference[:2].to(device))  # The compiler's start-up is nobody's compile time.
    runs = {name: train(model, backend, tokens, targets) for name, backend in (contenders | {"forced": forced}).items()}
    # Only now, since PyTorch's profiler logs lines of its own as it measures the memory.
    print(f"\n{'':8}{'first loss':>12}{'last loss':>12}{'error':>10}{'step ms':>10}{'peak MiB':>10}{'compile s':>11}")
    for name, run in runs.items():
        error = (run.gradient - reference).norm() / reference.norm()
        losses = f"{run.losses[0]:12.4f}{run.losses[-1]:12.4f}"
        print(f"{name:8}{losses}{error:10.1e}{run.step_ms:10.2f}{run.peak_mib:10.1f}{run.first_step_s:11.1f}")


if __name__ == "__main__":
    main()
