"""Distributed checkpoints that any layout can load, whichever layout saved them (resharding on load).

As in torch.distributed.checkpoint, a checkpoint is a set of full, unpadded tensors, stored as boxes: each rank writes
the boxes that it owns, and reads those that overlap its own shards.
"""
