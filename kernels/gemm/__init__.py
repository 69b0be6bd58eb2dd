"""The one body of `a @ b.T`, for persistent kernels that add an epilogue of their own. `jobs.py` is what they fill in.

It has two forms: `specialised.py` for 16-bit operands on Hopper, and `portable.py` for all else.
"""
