"""Compute kernels. Only this package knows of torch.compile, flash-attn and apex."""
