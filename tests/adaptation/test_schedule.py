"""The warm-up windows, and the state of a chain when warm-up ends."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_geodesic.adaptation.schedule import STEP_SIZE_DRAWS, Schedule
from tests.polytopes import build_simplex
from tests.targets import build_density, start_chain


def list_window_ends(tune, draw_count):
    """Return the end of each window that starts before draw `draw_count`."""
    schedule, ends = Schedule(tune), []
    while schedule.window_start < draw_count:
        ends.append(schedule.window_end)
        schedule.window_start = schedule.draws = schedule.window_end
    return ends


def test_windows_double_until_last_quarter():
    assert list_window_ends(1000, 1000) == [10, 30, 70, 150, 310, 750, 1000]
    assert list_window_ends(None, 1000) == [10, 30, 70, 150, 310, 630, 1270]


@settings(max_examples=100, derandomize=True)
@given(st.integers(1, 10**5))
def test_last_window_keeps_metric(tune):
    ends = list_window_ends(tune, tune)
    assert ends == sorted(set(ends)) and ends[-1] == tune
    changes = [end for end in ends if Schedule(tune, draws=end).can_update_metric]
    assert changes == ends[:-1]
    assert all(tune - end >= STEP_SIZE_DRAWS for end in changes)


def test_early_stop_restores_previous_metric():
    def get_plans_before_and_after(stop):
        """Return the plan before the update at draw 70, and after stopping at draw `stop`."""
        chain = start_chain(build_simplex(5), build_density(5, alpha=30))
        chain.run(69)
        before = chain.kernel.manifold.plan
        chain.run(stop - 69)
        chain.stop_tuning()
        return before, chain.kernel.manifold.plan

    before, after = get_plans_before_and_after(stop=72)
    assert after is before
    before, after = get_plans_before_and_after(stop=100)
    assert after is not before


def test_adaptation_stops_after_warm_up():
    chain = start_chain(build_simplex(5), build_density(5, alpha=3))
    chain.run(50)
    chain.stop_tuning()
    before = chain.save()
    chain.run(500)
    before.manifold.point = chain.save().manifold.point
    assert chain.save() == before
