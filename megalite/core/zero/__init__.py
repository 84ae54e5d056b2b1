"""ZeRO stages 0 to 3 and CPU offload (Rajbhandari et al., arXiv 1910.02054), on flat parameter buckets."""
