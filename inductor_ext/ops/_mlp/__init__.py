"""The ops for gates and MLPs."""
