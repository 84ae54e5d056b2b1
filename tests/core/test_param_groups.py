"""Parameter groups may have different update rules, whose states are sharded, offloaded and saved like Adam's."""

import dataclasses

import pytest
import torch

from megalite.core.optimizer import update_rules
from megalite.errors import UserError
from megalite.training import trainer
from tests.support.jobs import PP2, TP2, assert_same_run
from tests.support.reference_gpt import ReferenceGPT


def use_sgd_for_matrices(mpu):
    def param_group(config, spec):
        group = update_rules.param_group(config, spec)
        return dataclasses.replace(group, rule=update_rules.SGD(0.5)) if spec.kind == "matrix" else group

    trainer.param_group = param_group


class MixedOptimizer:
    def __init__(self, weights, flags):
        tables = [w for name, w in weights.items() if "word_embeddings" in name]
        matrices = [w for name, w in weights.items() if w.dim() > 1 and "word_embeddings" not in name]
        vectors = [w for w in weights.values() if w.dim() == 1]
        groups = [{"params": tables, "weight_decay": flags.weight_decay}, {"params": vectors, "weight_decay": 0}]
        self.adam = torch.optim.AdamW(groups, flags.lr, (flags.adam_beta1, flags.adam_beta2))
        self.sgd = torch.optim.SGD(matrices, flags.lr, 0.5, weight_decay=flags.weight_decay)

    def zero_grad(self):
        self.adam.zero_grad()
        self.sgd.zero_grad()

    def step(self):
        self.adam.step()
        self.sgd.step()


class MixedReference(ReferenceGPT):
    def loss(self, samples, first_sample=None):
        loss = super().loss(samples, first_sample)
        self.optimizer = self.optimizer or MixedOptimizer(self.weights, self.flags)
        return loss


def test_two_update_rules_are_the_reference_run_across_a_resharded_checkpoint(gpt2, tmp_path):
    job = gpt2.plus(f"--fp64 --eval-iters 1 --save {tmp_path} --load {tmp_path}")
    first = job.plus(f"{PP2} --zero-stage 3 --optimizer-cpu-offload --exit-interval 2", dp=2)
    before = first.record(before=use_sgd_for_matrices)
    after = job.plus(TP2).record(untidy=False, before=use_sgd_for_matrices)
    assert_same_run(after | {"steps": before["steps"] + after["steps"]}, job.reference(model=MixedReference))

    with pytest.raises(UserError, match=r"has no exp_avg of .*position_embeddings.weight; add --no-load-optim"):
        job.train()
