"""The passes over a hyper-connection's residual streams, around its Sinkhorn loop."""
