"""The back end of KeOps lazy tensors."""
