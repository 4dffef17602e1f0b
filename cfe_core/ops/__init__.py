"""The autograd ops. Each algorithm is written here once, on the primitives of `cfe_kernels`."""
