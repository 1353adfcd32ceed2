"""CPU and GPU kernels. Each computes the values and gradients of a reference implementation in `networks`."""
