"""A head's GEMMs with the loss in their epilogues, a chunk of rows at a time."""
