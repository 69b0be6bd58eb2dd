"""Matrices that a group of programs streams from memory."""
