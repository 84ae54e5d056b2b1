"""Muon for the reference model. It maps singular values one by one, where megalite multiplies matrices."""

import math

import torch

SIMPLE = [(3.4445, -4.7750, 2.0315)]
POLYNOMIALS = {
    "simple": SIMPLE * 20,
    "quintic": 4
    * [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "deepseekv4": SIMPLE * 8 + [(2, -1.5, 0.5)] * 12,
}


def takes(name, weight):
    return (
        weight.dim() > 1 and not name.endswith(".bias") and "word_embeddings" not in name and "output_layer" not in name
    )


def orthogonalized(matrix, flags):
    if not matrix.any():
        return matrix
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for a, b, c in POLYNOMIALS[flags.muon_coefficient_type][: flags.muon_num_ns_steps]:
        values = a * values + b * values**3 + c * values**5
    rows, columns = matrix.shape
    squares = {"spectral": max(rows, columns), "unit_rms_norm": rows / columns, "shape_scaling": max(1, rows / columns)}
    return left * values @ right * math.sqrt(squares[flags.muon_scale_mode]) * flags.muon_extra_scale_factor


def row_sets(name, weight, flags):
    """The rows of each matrix in a weight whose leading dimensions are flattened."""
    rows = torch.arange(weight.numel() // weight.shape[-1])
    if ".experts." in name:
        return rows.chunk(len(weight))
    if "linear_qkv" not in name or flags.muon_no_split_qkv:
        return [rows]
    sharing = flags.num_attention_heads // flags.num_query_groups
    roles = (["q"] * sharing + ["gate"] * sharing * flags.attention_output_gate + ["k", "v"]) * flags.num_query_groups
    return [rows[[roles[row // flags.kv_channels] == role for row in rows]] for role in set(roles)]


class ReferenceMuon:
    def __init__(self, weights, flags, lr_scale):
        self.weights, self.flags, self.lr_scale = weights, flags, lr_scale
        self.momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    @torch.no_grad()
    def step(self):
        f = self.flags
        for name, weight in self.weights.items():
            self.momenta[name] = update = f.muon_momentum * self.momenta[name] + (1 - f.muon_momentum) * weight.grad
            if f.muon_nesterov:
                update = f.muon_momentum * update + (1 - f.muon_momentum) * weight.grad
            update = update.flatten(0, -2).clone()
            for rows in row_sets(name, weight, f):
                update[rows] = orthogonalized(update[rows], f)
            weight -= f.lr * self.lr_scale(name) * (f.weight_decay * weight + update.view(weight.shape))
