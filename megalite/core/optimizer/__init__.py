"""The optimizer step on main weights: parameter groups, update rules, clipping and the learning-rate schedule."""
