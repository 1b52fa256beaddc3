import pytest

from paceline.launch.supervisor import Fault, reason_to_stop, root_cause
from paceline.spec.run.result import job_time_s


def stops_at(faults, max_restarts=None):
    """The number of the fault that ends the job."""
    ends = (
        n for n in range(1, len(faults) + 1) if reason_to_stop(faults[:n], max_restarts) is not None
    )
    return next(ends, None)


def at(kind, *steps, **facts):
    return [Fault(kind, "", 0, step, **facts) for step in steps]


@pytest.mark.parametrize(
    ("faults", "number"),
    [
        (at("error", 5, 7, 7, 7), 3),
        (at("error", 7, 7, 7, is_secondary=True), 3),
        (at("killed", 7, 7, 8, 8, 8), 5),
        (at("killed", *[0] * 9), 8),
        (at("hung", *range(1, 200)), None),
        (at("killed", 50, *[48, 49] * 20), 26),
        (at("retry", *[3] * 9), None),
        (at("fatal", 3), 1),
    ],
)
def test_only_a_fault_that_repeats_stops_the_run(faults, number):
    assert stops_at(faults) == number


def test_restarts_can_be_limited():
    assert [stops_at(at("killed", 1, 2, 3, 4), most) for most in (0, 2)] == [1, 3]


def test_the_first_cause_is_not_a_secondary_fault():
    echo, error = Fault("error", "", 0, time=1, is_secondary=True), Fault("error", "", 1, time=2)
    assert root_cause([echo, error]) is error
    assert root_cause([error, killed := Fault("killed", "", 2, time=3)]) is killed
    hung = [Fault("hung", "", rank, stack=[place]) for rank, place in enumerate("aaba")]
    assert root_cause(hung).rank == 2


def test_job_time_leaves_out_the_wait_between_jobs():
    events = [
        {"event": "started", "time": 100, "idle_s": 0},
        {"event": "started", "time": 1000, "idle_s": 870},
        {"event": "finished", "time": 1050},
    ]
    assert job_time_s(events) == 30 + 50
