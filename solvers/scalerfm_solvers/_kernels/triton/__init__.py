"""The back end of Triton kernels."""
