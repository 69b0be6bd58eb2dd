"""Reductions of any formula over the columns of one or two products, from chunks of those that are stored."""
