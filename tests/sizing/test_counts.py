import pytest

from scripts.benchmarks import counts
from tests.sizing.marks import needs_gpu

pytestmark = needs_gpu


@pytest.mark.slow
def test_a_row_holds_the_weights_and_two_moments(capsys):
    counts.counts(["adamw"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [line[:2] for line in lines] == [["adamw", "optax"], ["adamw", "ours"]]
    assert all(float(line[2]) > 12 for line in lines)


@pytest.mark.parametrize(("side", "waits"), [("optax", 1), ("optax, with a select", 0)])
def test_td3_is_counted_for_one_step(side, waits):
    step = counts.ROWS["td3"].costs(side)
    assert step.waits == waits
    assert 30 < step.kernels < 300
