"""Arithmetic on sizes. Triton's own versions are JIT-aware wrappers that cost the host microseconds a call."""


def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
