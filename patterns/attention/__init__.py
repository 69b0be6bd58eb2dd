"""Attention under a mask, routed to those of PyTorch's kernels that skip what the mask throws away."""
