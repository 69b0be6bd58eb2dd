"""The Sinkhorn ops."""
