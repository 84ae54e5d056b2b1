"""Reads Megatron-LM's checkpoints without Megatron. Start at reader.py; docs/megatron-checkpoints.md is the manual."""
