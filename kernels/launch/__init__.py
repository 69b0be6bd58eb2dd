"""How kernels reach a device: as plans, which are run, precompiled and costed."""
