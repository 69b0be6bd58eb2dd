"""`inductor-ext run` puts this folder on `PYTHONPATH`, so that Python imports `sitecustomize` from it."""
