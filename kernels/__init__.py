"""Triton kernels and their launchers, each with its plain PyTorch counterpart. Nothing here knows about FX."""
