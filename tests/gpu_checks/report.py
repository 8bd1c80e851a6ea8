"""The outcomes and the timings of the checks, printed as Markdown."""

import statistics
import sys
import time
import traceback
from collections import Counter

from cil.runtime.errors import MissingExtraError

TIMING_COLUMNS = ("batch of 1", "batch of 16", "1080p frame", "20 boxes", "20 boxes, on the GPU")
_WARMUP_COUNT = 5
_TIMED_COUNT = 30


class SkippedError(Exception):
    """A check cannot run on this machine. The text is the reason."""


class Report:
    """Runs checks, and prints each outcome at once, so that a crash loses none of the earlier ones."""

    def __init__(self):
        self.outcome_counts = Counter()
        self._timings = {}

    def run_check(self, title, check, *arguments):
        """Call `check(*arguments)`, which returns its measurements as text or raises. Return whether it passed."""
        start_time = time.perf_counter()
        try:
            detail = f"{check(*arguments)} ({time.perf_counter() - start_time:.0f} s)"
            outcome = "passed"
        except (SkippedError, MissingExtraError) as error:
            detail = str(error)
            outcome = "skipped"
        except Exception as error:
            traceback.print_exc(file=sys.stderr)
            detail = f"{type(error).__name__}: {error}"
            outcome = "FAILED"
        self.record_outcome(title, outcome, detail)
        return outcome == "passed"

    def record_outcome(self, title, outcome, detail):
        """Count and print one `outcome`: "passed", "skipped" or "FAILED"."""
        self.outcome_counts[outcome] += 1
        print(f"- {outcome}: {title}. {' '.join(detail.split())}", flush=True)

    def time_calls(self, title, functions):
        """Record the median time of each of `functions`, which are in the order of `TIMING_COLUMNS`."""
        self._timings[title] = [f"{measure_median_ms(function):.2f}" for function in functions]

    def print_summary(self):
        """Print the timings and the counts. Return the exit status, which is 1 if a check failed or none passed."""
        if self._timings:
            print(f"\nMedian of {_TIMED_COUNT} calls, in ms, with the copies to and from the GPU:\n")
            rows = [("", *TIMING_COLUMNS), ["---"] * (len(TIMING_COLUMNS) + 1)]
            rows += [
                (title, *cells, *[""] * (len(TIMING_COLUMNS) - len(cells))) for title, cells in self._timings.items()
            ]
            print("\n".join(f"| {' | '.join(row)} |" for row in rows))
        counts = self.outcome_counts
        print(f"\n{counts['passed']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped.")
        if not counts["passed"] and not counts["FAILED"]:
            print("Nothing ran on a GPU. Run: cil doctor")
        return int(counts["FAILED"] > 0 or not counts["passed"])


def measure_median_ms(function):
    """Return the median wall time of `function()`, after a warm-up."""
    durations = []
    for _ in range(_WARMUP_COUNT + _TIMED_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(1e3 * (time.perf_counter() - start_time))
    return statistics.median(durations[_WARMUP_COUNT:])


def require_below(description, value, limit):
    """Return `description` and `value` as text, or raise `AssertionError` unless `value` is below `limit`."""
    text = f"{description} {value:.2g}"
    if not value < limit:
        raise AssertionError(f"{text}, where less than {limit} is expected")
    return text
