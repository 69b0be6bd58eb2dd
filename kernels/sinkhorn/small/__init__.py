"""Matrices that stay in one program's registers."""
