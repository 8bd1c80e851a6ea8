"""A progress bar with an estimate of the remaining time, for the long steps that can be resumed."""

import math
import time
from collections.abc import Iterator

from ..runtime.common.concurrency import track_progress
from ..runtime.common.formatting import format_count
from ..runtime.errors import Message, log_warning

_TIMED_STEP_COUNT = 3


def track_steps(steps: range, title: str, enabled: bool) -> Iterator[int]:
    """Yield `steps` with a progress bar, and log a time estimate. The first step is slower, so it is not timed.

    Args:
        steps: The steps that remain.
        title: The activity, as a gerund phrase such as "Adapting".
        enabled: If false, nothing is shown.
    """
    start_time = 0.0
    for index, step in enumerate(track_progress(steps, title, len(steps), enabled)):
        if index == 1:
            start_time = time.monotonic()
        elif index == 1 + _TIMED_STEP_COUNT and enabled:
            seconds_per_step = (time.monotonic() - start_time) / _TIMED_STEP_COUNT
            minutes = math.ceil(seconds_per_step * (len(steps) - index) / 60)
            text = (
                f"{title} will take about {format_count(minutes, 'minute')}, from step {step} of {steps.stop}. "
                "If it is interrupted, run the same command to resume."
            )
            fields = {"minutes": minutes, "step": step, "step_count": steps.stop}
            log_warning(Message("adaptation_time_estimate", text, fields))
        yield step
