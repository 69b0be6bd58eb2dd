"""Unrolled Sinkhorn loops: in matrix form, as log potentials, or as scaling vectors."""
