"""Runs test scripts in a separate interpreter, for checks of memory, signals, fork and imports."""

import os
import re
import subprocess
import sys
from textwrap import dedent

import pytest

# These only detect a hang. They are not performance limits.
TIMEOUT_SECONDS = 120
SANITIZED_TIMEOUT_SECONDS = 900

SCRIPT_PREAMBLE = r'''
import os, re, signal, threading, time
import numpy as np

rng = np.random.default_rng(0)

def read_memory_mb(field="VmRSS"):
    """Return `field` of /proc/self/status in MB."""
    return int(re.search(field + r":\s*(\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6

def measure_peak_memory(function):
    """Return the peak increase in resident memory, in MB, while `function` runs."""
    open("/proc/self/clear_refs", "w").write("5")  # Resets VmHWM.
    initial_mb = read_memory_mb()
    function()
    return read_memory_mb("VmHWM") - initial_mb

def measure_peak_anonymous_memory(function):
    """Return the peak increase in anonymous memory, in MB, while `function` runs. It is sampled every 5 ms."""
    initial_mb = read_memory_mb("RssAnon")
    samples_mb = [0]
    finished = threading.Event()
    def sample_memory():
        while not finished.wait(0.005):
            samples_mb.append(read_memory_mb("RssAnon"))
    threading.Thread(target=sample_memory, daemon=True).start()
    function()
    finished.set()
    return max(samples_mb) - initial_mb

def is_interrupted(function):
    """Send this process SIGINT after 0.3 s, and return True if `function` raises KeyboardInterrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        function()
    except KeyboardInterrupt:
        return True
'''


def run_script(script, **environment):
    """Run `script` after `SCRIPT_PREAMBLE` with the variables in `environment`. Return stdout, split at whitespace."""
    is_sanitized = os.environ.get("FASTML_CHECKED")
    if is_sanitized and re.search("read_memory_mb|measure_peak|setrlimit", script):
        pytest.skip("sanitizers change memory usage")
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT_PREAMBLE + dedent(script)],
        capture_output=True,
        text=True,
        timeout=SANITIZED_TIMEOUT_SECONDS if is_sanitized else TIMEOUT_SECONDS,
        env=os.environ | environment,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()
