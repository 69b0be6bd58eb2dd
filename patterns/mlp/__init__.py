"""Gated activations, with the linear layers around them or on their own."""
