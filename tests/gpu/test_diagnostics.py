"""Frozen parameters, per-layer statistics, whole-set validation and callbacks give the CPU's values."""

import pytest

import megalite
from megalite.training.loop import train
from tests.null_gpu import Machine
from tests.support.jobs import EP2, EXPERTS, PP2


class Watch(megalite.Callback):
    def __init__(self):
        self.values = {}

    def after_step(self, event):
        self.values |= {f"{tag} {event.step}": value for tag, value in event.metrics.items()}
        event.log({"rank": event.rank})

    after_evaluation = after_step


def all_metrics(mpu, job):
    watch = Watch()
    train(job.config, mpu, job.recipe, callbacks=[watch])
    return watch.values


@pytest.mark.parametrize(
    ("layout", "dp"), [(f"{EP2} --zero-stage 3 --optimizer-cpu-offload --param-offload-fraction 0.5", 2), (PP2, 1)]
)
def test_a_run_reports_what_it_does_on_the_cpu(small_llama, layout, dp):
    job = small_llama.plus(f"--fp64 {EXPERTS} --log-layer-stats-interval 1 --full-validation --split 97,2,1")
    job = job.plus("--freeze-params 'embedding.*' '*.0.*' '*.linear_proj.*'")
    expected = job.run(all_metrics)[0]
    assert expected["layer-update-norm/decoder.layers.0 1"] == 0 < expected["layer-update-norm/output_layer 1"]
    assert job.plus(layout, dp, machine=Machine()).run(all_metrics)[0] == pytest.approx(expected, rel=1e-9)
