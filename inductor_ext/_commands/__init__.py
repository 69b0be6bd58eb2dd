"""`explain`, `compare` and `inductor-ext run`."""
