import pytest
import torch

from renorm_onnx import InputError
from renorm_onnx.nn import BatchRenorm1d, Schedule


@pytest.mark.parametrize(
    ("step", "limits"),
    [
        (0, (1, 0)),
        (5_000, (1, 0)),
        (15_000, (1 + 2 * 10 / 35, 2.5)),
        (25_000, (1 + 2 * 20 / 35, 5)),
        (40_000, (3, 5)),
        (10**9, (3, 5)),
    ],
)
def test_the_default_is_the_papers(step, limits):
    assert Schedule().limits(step) == pytest.approx(limits)
    on_device = Schedule().limits(torch.tensor(step))
    assert [float(limit) for limit in on_device] == pytest.approx(limits)


def test_constant_and_abrupt_schedules():
    assert Schedule.constant(2, 4).limits(0) == (2, 4)
    assert Schedule.constant(2, 4).limits(torch.tensor(0)) == (2, 4)
    abrupt = Schedule(3, 5, 10, 10, 10)
    assert (abrupt.limits(9), abrupt.limits(10)) == ((1, 0), (3, 5))
    assert Schedule(float("inf"), float("inf")).limits(0) == (1, 0)


@pytest.mark.parametrize("steps", [1, 2, 10, 3_000, 10**7])
def test_a_scaled_schedule_starts_as_batchnorm_and_ends_within_the_run(steps):
    schedule = Schedule.for_steps(steps)
    assert (schedule.limits(0), schedule.limits(steps)) == ((1, 0), (3, 5))


def test_scaling_keeps_the_papers_proportions():
    assert Schedule.for_steps(13_000) == Schedule(3, 5, 500, 4_000, 2_500)


@pytest.mark.parametrize(
    "options",
    [{"r_max": 0.5}, {"d_max": -1}, {"r_max": float("nan")}, {"warmup_steps": -1}, {"d_steps": 9}],
)
def test_impossible_schedules_are_refused(options):
    with pytest.raises(InputError, match="a schedule needs"):
        Schedule(**options)


def test_only_training_calls_move_the_schedule():
    layer, x = BatchRenorm1d(3, schedule=Schedule(3, 5, 1, 5, 3)), torch.randn(4, 3)
    layer(x), layer(x), layer.eval()(x)
    assert layer.limits() == (1.5, 2.5)
