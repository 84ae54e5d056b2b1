"""A script's own update rules, whose states are sharded, offloaded and saved like Adam's."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch

import megalite
from megalite.errors import UserError
from megalite.planner.dry_run import dry_run
from megalite.training.recipe import Recipe
from tests.support.jobs import PP2, TP2, assert_same_bits, assert_same_run
from tests.support.reference_gpt import ReferenceGPT


@dataclass(frozen=True)
class Adagrad(megalite.UpdateRule):
    states = ("square_sum",)

    def update(self, weight, grad, state, settings):
        state["square_sum"] += grad * grad
        weight -= settings.lr * grad / (state["square_sum"].sqrt() + 1e-3)


@dataclass(frozen=True)
class ColumnNormalized(megalite.MatrixRule):
    states = ("velocity",)
    splits_qkv = False

    def prepare(self, grad, state, settings):
        grad.copy_(state["velocity"].mul_(0.5).add_(grad))

    def transform(self, matrices):
        return matrices / matrices.norm(dim=1, keepdim=True)


def own_rules(setup, spec):
    if spec.kind == "matrix":
        return ColumnNormalized()
    return Adagrad() if spec.kind == "vector" else None


class OwnRulesReference(ReferenceGPT):
    def make_optimizers(self):
        f, weights = self.flags, self.weights
        table = weights["embedding.word_embeddings.weight"]
        self.matrices = {w: torch.zeros_like(w) for w in weights.values() if w.dim() > 1 and w is not table}
        self.adagrad = torch.optim.Adagrad([w for w in weights.values() if w.dim() == 1], f.lr, eps=1e-3)
        self.optimizer = torch.optim.AdamW([table], f.lr, (f.adam_beta1, f.adam_beta2), weight_decay=f.weight_decay)
        self.optimizer.register_step_post_hook(self.step_the_others)

    @torch.no_grad()
    def step_the_others(self, *_):
        self.adagrad.step()
        for weight, velocity in self.matrices.items():
            velocity.mul_(0.5).add_(weight.grad)
            weight -= self.flags.lr * (self.flags.weight_decay * weight + velocity / velocity.norm(dim=0))


def test_a_scripts_rules_are_the_reference_run_across_a_resharded_checkpoint(gpt2, tmp_path):
    stock = gpt2.plus(f"--fp64 --eval-iters 1 --save {tmp_path} --load {tmp_path}")
    job = stock.plus(recipe=Recipe(update_rule=own_rules))
    before = job.plus(f"{PP2} --zero-stage 3 --optimizer-cpu-offload --exit-interval 2", dp=2).record()
    after = job.plus(TP2).record(untidy=False)
    assert_same_run(after | {"steps": before["steps"] + after["steps"]}, job.reference(model=OwnRulesReference))

    with pytest.raises(UserError, match="was updated by Adagrad in the checkpoint, but is by --optimizer here; add"):
        stock.train()


@dataclass(frozen=True)
class Sign(megalite.UpdateRule):
    def update(self, weight, grad, state, settings):
        weight -= settings.lr * grad.sign()


class RenamedSign(Sign):
    pass


def rule_for_all(rule, setup, spec):
    return rule


def test_a_rule_without_state_resumes_and_another_is_refused_in_the_dry_run(gpt2, tmp_path):
    job = gpt2.plus("--lr-decay-style linear --eval-iters 1", recipe=Recipe(update_rule=partial(rule_for_all, Sign())))
    whole = job.record()
    job = job.plus(f"--save {tmp_path} --load {tmp_path}")
    job.plus("--exit-interval 2").record()
    renamed = job.plus(recipe=Recipe(update_rule=partial(rule_for_all, RenamedSign())))
    with pytest.raises(UserError, match="by Sign in the checkpoint, but is by RenamedSign here"):
        dry_run(renamed.config, renamed.recipe)
    after = renamed.plus("--allow-model-mismatch").record(untidy=False)
    assert_same_bits(after, {"steps": whole["steps"][2:]})


def test_the_dry_run_refuses_adam_on_a_checkpoint_of_muon(gpt2, tmp_path):
    gpt2.plus(f"--optimizer muon --save {tmp_path} --exit-interval 1").train()
    with pytest.raises(UserError, match="no state for --optimizer adam"):
        dry_run(gpt2.plus(f"--load {tmp_path}").config, Recipe())


def with_a_matrix_at_both_ends(setup):
    units = megalite.gpt(setup).units
    units[3].mlp.linear_fc1.weight = units[1].mlp.linear_fc1.weight
    return megalite.Model(units)


def test_a_matrix_that_two_stages_share_keeps_its_copies_equal(gpt2):
    job = gpt2.plus("--optimizer muon --fp64 --eval-iters 1", recipe=Recipe(model=with_a_matrix_at_both_ends))
    assert_same_run(job.plus(f"{PP2} --zero-stage 1", dp=2).record(), job.record())


@dataclass
class Unhashable(megalite.UpdateRule):
    pass


class Misnamed(Adagrad):
    states = ("weight",)


class Transposing(megalite.MatrixRule):
    def transform(self, matrices):
        return matrices.mT


def always(rule, setup, spec):
    return rule


def transposing_rule(setup, spec):
    return Transposing() if spec.kind == "matrix" else None


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Adagrad, "must return a megalite.UpdateRule or None"),
        (Unhashable(), "make it a dataclass with frozen=True"),
        (Misnamed(), "must differ from each other and from weight"),
        (megalite.UpdateRule(), "must define update"),
        (ColumnNormalized(), r"layernorm.weight has the shape \(20,\); return None for it"),
    ],
)
def test_a_bad_rule_is_refused_at_start_up_and_in_the_dry_run(gpt2, rule, message):
    job = gpt2.plus(recipe=Recipe(update_rule=partial(always, rule)))
    with pytest.raises(UserError, match=message):
        job.train()
    with pytest.raises(UserError, match=message):
        dry_run(job.config, job.recipe)


def test_a_transform_must_keep_the_shape(gpt2):
    with pytest.raises(UserError, match="must return a tensor of its input's shape"):
        gpt2.plus(recipe=Recipe(update_rule=transposing_rule)).train()
