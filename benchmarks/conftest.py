"""The fixture that times fastml against its baselines, and the summary of the speedups."""

import time

import pytest

from benchmarks import report
from tests.conftest import digit_directories  # noqa: F401

# A baseline that is this many times slower than the fastest one runs only once: repeats cannot make it the fastest.
MAX_RATIO_FOR_REPEAT = 1.5
# Long enough for the threads of the previous library to stop spin-waiting.
COOLDOWN_SECONDS = 0.25

_results = []


def _time_call(function):
    """Call `function` after a cooldown, and return (seconds, output)."""
    time.sleep(COOLDOWN_SECONDS)
    start = time.perf_counter()
    output = function()
    return time.perf_counter() - start, output


@pytest.fixture
def compare_runtimes(benchmark):
    """A function that checks the output of each implementation, times them alternately, and records the best times."""

    def run_comparison(job, candidate, baselines, *, check, target, unranked=None, rounds=3, **extra_info):
        """Compare `candidate`, which calls fastml, with the functions in the dict `baselines`, over `rounds` rounds.

        `job` is the name in the report, and `target` is the target speedup. `check(output, name)` asserts that an
        output is correct, and may return a note for the report. `unranked` maps names to (function, the fraction of
        the job that it performs); these are reported, but do not enter the speedup. `extra_info` goes to the report.
        """
        baseline_seconds = {}
        notes = {"fastml": check(candidate(), "fastml")}
        for name, function in baselines.items():
            baseline_seconds[name], output = _time_call(function)
            notes[name] = check(output, name)
        del output

        def time_baselines():
            for name, function in baselines.items():
                if baseline_seconds[name] < MAX_RATIO_FOR_REPEAT * min(baseline_seconds.values()):
                    baseline_seconds[name] = min(baseline_seconds[name], _time_call(function)[0])
            time.sleep(COOLDOWN_SECONDS)

        benchmark.pedantic(candidate, setup=time_baselines, rounds=rounds)
        unranked_seconds = {
            name: (_time_call(function)[0] / fraction, fraction)
            for name, (function, fraction) in (unranked or {}).items()
        }
        benchmark.extra_info.update(
            job=job,
            target=target,
            seconds=benchmark.stats["min"],
            baselines=baseline_seconds,
            unranked=unranked_seconds,
            notes={name: note for name, note in notes.items() if note},
            **extra_info,
        )
        _results.append(benchmark.extra_info)

    return run_comparison


def pytest_terminal_summary(terminalreporter):
    if _results:
        terminalreporter.write(f"\n{report.format_table(_results)}\n\n{report.describe_environment()}\n")
