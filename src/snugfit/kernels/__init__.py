"""Triton kernels, each beside its plain reference.

`name.py` holds the reference and says what is computed; `name_triton.py` has the same functions
as kernels. Only the tuned path imports the second, so Triton is not needed without a GPU.
"""
