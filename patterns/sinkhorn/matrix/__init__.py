"""Loops that normalise the matrix itself."""
