"""A gate, on its own or as an epilogue of the GEMMs around it."""
