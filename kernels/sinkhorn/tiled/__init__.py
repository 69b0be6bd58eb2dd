"""Sinkhorn with a launch for each half-step, on a matrix that is computed a tile at a time and never stored."""
