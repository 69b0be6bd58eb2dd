"""Mixtures of experts: an MLP between grouped or batched products, and the routing around it."""
