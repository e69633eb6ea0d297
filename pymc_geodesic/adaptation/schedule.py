"""The warm-up schedule: adaptation windows of about 10, 20, 40, … draws."""

from dataclasses import dataclass

_FIRST_WINDOW_DRAWS = 10
"""The first window is short, since the initial metric fits poorly and makes each draw expensive."""
STEP_SIZE_DRAWS = 25
"""The draws that step size adaptation needs after the metric changes."""


@dataclass
class Schedule:
    """The progress through the windows of a warm-up of `tune` draws.

    If `tune` is None, as when a step method is called directly, the windows double indefinitely.
    """

    tune: int | None
    draws: int = 0
    """The number of completed draws."""
    window_start: int = 0
    """The index of the first draw of the current window."""

    @property
    def window_end(self) -> int:
        """The index after the last draw of the current window."""
        end = 2 * self.window_start + _FIRST_WINDOW_DRAWS
        if self.tune is None:
            return end
        # The last quarter adapts only the step size and the trajectory length.
        last_update = self.tune - max(STEP_SIZE_DRAWS, self.tune // 4)
        if self.window_start >= last_update:
            return max(self.tune, self.window_start + 1)
        # The window is extended if the next one would be too short for an estimate.
        return last_update if end + end // 2 > last_update else end

    @property
    def can_update_metric(self) -> bool:
        """Whether enough draws remain to adapt the step size to a new metric."""
        return not self.tune or self.draws <= self.tune - STEP_SIZE_DRAWS

    @property
    def has_later_update(self) -> bool:
        """Whether the metric can be updated again after the next window."""
        following = Schedule(self.tune, window_start=self.draws)
        following.draws = following.window_end
        return following.can_update_metric

    @property
    def is_metric_recent(self) -> bool:
        """Whether the step size has had too few draws to adapt to the latest metric."""
        return self.draws - self.window_start < STEP_SIZE_DRAWS // 2
