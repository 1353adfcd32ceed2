"""Triton kernels for the GRU agent, and their comparison with the reference implementation."""
