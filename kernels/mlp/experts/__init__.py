"""MLPs whose rows come in groups, with weights for each. They run the same two kernels."""
