"""Call the fused ops without `torch.compile`, and compare each with the PyTorch that it stands for."""

import torch
import torch.nn.functional as F

from inductor_ext import ops

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")

a, b = torch.randn(2, 64, 256)
torch.testing.assert_close(ops.gate(a, b, "silu"), F.silu(a) * b)

x, weight, target = torch.randn(64, 32), torch.randn(1000, 32) / 4, torch.randint(1000, (64,))
torch.testing.assert_close(ops.linear_logsumexp(x, weight), (x @ weight.T).logsumexp(-1))
torch.testing.assert_close(ops.linear_cross_entropy(x, weight, target), F.cross_entropy(x @ weight.T, target))

logits = unrolled = torch.randn(8, 4, 4)
for _ in range(20):
    unrolled = unrolled.log_softmax(-1).log_softmax(-2)
torch.testing.assert_close(ops.sinkhorn(logits, 40, log=True), unrolled)

# Optimal transport between two histograms, until the columns' sums are within 1e-6 of theirs.
cost, rows, columns = torch.rand(30, 40), torch.full((30,), 1 / 30), torch.full((40,), 1 / 40)
options = {"first_dim": -2, "row_sums": rows, "column_sums": columns, "tolerance": 1e-6, "return_half_steps": True}
plan, taken = ops.sinkhorn((-cost / 0.05).exp(), 2000, **options)
assert taken < 2000
torch.testing.assert_close((plan.sum(-1), plan.sum(-2)), (rows, columns))

print("Each op agrees with PyTorch.")
