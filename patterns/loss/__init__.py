"""Row statistics of `transform(x @ W.T + bias)`, and the losses built on them."""
