"""numba kernels for the GRU agent, the MLP and the QMIX mixer, and their autograd wrappers."""
