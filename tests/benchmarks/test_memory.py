import pytest

from benchmarks.memory import EXPECTED, measure
from tests.support.jobs import GRID

pytestmark = pytest.mark.slow

WHOLE_BLOCK = (2 + 4) / 12  # bytes for each of the model's parameters: one of 12 blocks' weights and gradients


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_stage_holds_what_its_formula_says(stage):
    held = measure(f"--zero-stage {stage}", 4)
    assert held.between_steps / held.parameters == pytest.approx(EXPECTED[stage], rel=0.02)
    assert (held.during_step - held.between_steps) / held.parameters <= 3 * WHOLE_BLOCK


def test_a_2x2_grid_holds_a_quarter_of_the_weights_and_activations():
    alone, grid = measure("", 1), measure(GRID, 4)
    assert grid.weights / alone.weights == pytest.approx(0.25, rel=0.05)
    assert grid.activations / alone.activations == pytest.approx(0.25, rel=0.05)
