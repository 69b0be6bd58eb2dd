"""Scalar formulas, from the tree that a matcher builds to the steps that a kernel runs."""
