import pytest


def test_the_cosine_runs_from_the_end_of_the_warm_up_to_the_floor(settings_of):
    schedule = settings_of("schedule=cosine warmup=40 floor=0.2").schedule
    assert [schedule.factor(step, 100) for step in (40, 60, 70, 100)] == pytest.approx([1, 0.8, 0.6, 0.2])
