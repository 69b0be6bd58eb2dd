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

print("Each op agrees with PyTorch.")
