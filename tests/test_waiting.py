"""The progress line and Ctrl-C, in a process of its own, as a user meets them."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.scripts import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT"),
]

PRELUDE = """
import signal, threading
import numpy as np
from pymc_geodesic.common import progress

# A process that a shell starts in the background inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
progress._DELAY_SECONDS = 0.1

def run_until_interrupt(call):
    try:
        call()
    except KeyboardInterrupt:
        print("interrupted with", threading.active_count(), "thread")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""
MODEL = """
import pymc as pm
from pymc_geodesic import constrain
with pm.Model() as model:
    x = pm.Normal("x", shape=5)
    constrain("rising", x[1:] >= x[:-1])
"""


@contextmanager
def start_script(code, **variables):
    process = subprocess.Popen(
        [sys.executable, "-u", "-c", PRELUDE + code],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def interrupt_after(process, text):
    """Send Ctrl-C at the first line that contains ``text``, and return the remaining output."""
    lines = []
    while text not in (line := process.stdout.readline()):
        lines.append(line)
        assert line, "".join(lines)
    process.send_signal(signal.SIGINT)
    output = process.stdout.read()
    assert process.wait() == 0 and "Exception ignored" not in output, output
    return output


def test_interrupt_while_worker_thread_compiles(tmp_path):
    code = """
from pymc_geodesic import Polytope
from pymc_geodesic.kernels.geodesic import _run_transitions
polytope = Polytope([1, 1], 1, lb=0)
run_until_interrupt(lambda: polytope.sample(cores=2, move="geodesic"))
assert not _run_transitions.overloads
"""
    with start_script(code, NUMBA_CACHE_DIR=str(tmp_path)) as process:
        output = interrupt_after(process, "Compiling pymc-geodesic's routines")
    assert "interrupted with 1 thread" in output


def test_model_samples_after_interrupted_compilation(tmp_path):
    code = f"""{MODEL}
from numba.core import event

class Announcer(event.RecordingListener):
    def on_start(self, started):
        print("Numba compiles", started.data["dispatcher"].py_func.__module__)

with event.install_listener("numba:compile", Announcer()):
    run_until_interrupt(lambda: pm.sample(model=model))
print("draws:", pm.sample(50, tune=50, model=model, quiet=True).posterior.sizes["draw"])
"""
    with start_script(code, PYTENSOR_FLAGS=f"base_compiledir={tmp_path}") as process:
        output = interrupt_after(process, "Numba compiles")
    assert output.endswith("interrupted with 1 thread\ndraws: 50\n"), output


def test_interrupt_during_presolve():
    code = """
from pymc_geodesic import Polytope
rng = np.random.default_rng(0)
A = rng.normal(size=(6000, 600))
with progress.report_progress("", progressbar=True):
    run_until_interrupt(lambda: Polytope(A, A @ rng.normal(size=600) + rng.random(6000)))
"""
    with start_script(code) as process:
        assert "interrupted" in interrupt_after(process, "Presolving the constraints...")


def test_interrupt_during_threaded_sampling_returns_draws():
    code = f"""{MODEL}
from pymc_geodesic.sampling.driver import DrawStore

def announce_draws(store, batch, record=DrawStore.record):
    if min(store.counts) > 100:
        print("has draws")
    record(store, batch)

DrawStore.record = announce_draws
x = pm.sample(10**6, model=model, chains=2, cores=2, quiet=True).posterior["x"]
assert 100 < x.sizes["draw"] < 10**6 and (np.diff(x) > 0).all()
print("threads:", threading.active_count())
"""
    with start_script(code) as process:
        assert interrupt_after(process, "has draws").endswith("threads: 1\n")
