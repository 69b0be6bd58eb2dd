"""Which patterns real architectures have, which of them are rewritten, and whether the results stay right."""
