"""Sinkhorn's half-steps, all in one launch."""
