"""Tensor parallelism (Shoeybi et al., arXiv 1909.08053), with sequence parallelism (arXiv 2205.05198) and a 2D form.

Activations are [tokens, features]. Between layers they are replicated over the TP group, or sharded by tokens (sequence
parallelism), or sharded by features. The last is 2D: a second axis, "row", then shards the samples and each weight's
other dimension.
"""
