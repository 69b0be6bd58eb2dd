"""What all families are written with."""
