"""ZeRO stages 0 to 3 (Rajbhandari et al., arXiv 1910.02054), HSDP and CPU offload, on flat parameter buckets.

ZeRO-1 is Megatron's distributed optimizer, and ZeRO-3 is FSDP. They differ only in which of a bucket's buffers stay in
memory. store.py sorts parameters into buckets, param_gather.py all-gathers weights and grad_reduce.py reduces
gradients.
"""
