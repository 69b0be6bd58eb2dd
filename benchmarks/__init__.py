"""Eager, stock Inductor, this backend, the hardware floor and the peers, side by side. Run `python -m benchmarks`."""
