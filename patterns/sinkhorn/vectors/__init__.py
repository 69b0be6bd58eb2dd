"""Loops that renew two vectors and leave the matrix as it is: potentials, or scaling vectors."""
