"""The ops for losses over a linear head."""
