"""The norm, the projection and the mixing of a hyper-connection's residual streams."""
