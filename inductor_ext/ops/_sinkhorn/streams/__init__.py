"""The ops on a hyper-connection's residual streams."""
