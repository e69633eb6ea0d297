"""The progress line, in a terminal, a notebook and a pipe."""

import io
import logging
import threading
import time

import pytest
from rich.console import Console
from rich.progress import Progress

from pymc_geodesic.common import progress
from pymc_geodesic.common.progress import hide_progress_line, report_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture(autouse=True)
def shorten_delay(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.02)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.002)
    threads = threading.enumerate()
    yield
    assert set(threading.enumerate()) <= set(threads)


def redirect_output(monkeypatch, stream):
    monkeypatch.setattr("sys.stdout", stream)
    monkeypatch.setattr("sys.stderr", stream)
    return stream


def wait_for_text(stream, text, timeout=300):
    deadline = time.monotonic() + timeout
    while text not in stream.getvalue():
        assert time.monotonic() < deadline, stream.getvalue()
        time.sleep(0.002)


def render_line(output):
    """Return what a terminal shows after ``output``, which has no newline."""
    line = ""
    for part in output.split("\r"):
        line = part + line[len(part) :]
    return line.strip()


@pytest.mark.parametrize("stream_class", [Terminal, Notebook])
@pytest.mark.parametrize("progressbar", [True, None])
def test_line_shows_innermost_task_and_is_erased(stream_class, progressbar, monkeypatch):
    stream = redirect_output(monkeypatch, stream_class())
    with pytest.raises(KeyboardInterrupt), report_progress("Presolving a long name", progressbar):
        wait_for_text(stream, "Presolving")
        with report_progress("Compiling"):
            wait_for_text(stream, "Compiling")
            assert render_line(stream.getvalue()).rstrip("0123456789 s") == "Compiling..."
            raise KeyboardInterrupt
    assert "\n" not in stream.getvalue() and render_line(stream.getvalue()) == ""


def test_pipe_gets_one_line_for_each_task(monkeypatch):
    stream = redirect_output(monkeypatch, io.StringIO())
    with report_progress("Sampling", True), hide_progress_line():
        wait_for_text(stream, "Sampling")
        with report_progress("Compiling"):
            wait_for_text(stream, "Compiling")
        time.sleep(0.1)
    assert stream.getvalue() == "Sampling...\nCompiling...\n"


def test_live_progress_bar_replaces_enclosing_task(monkeypatch):
    stream = redirect_output(monkeypatch, Terminal())
    console = Console(file=stream, force_terminal=True, force_interactive=True)
    bar = Progress(console=console, auto_refresh=False)
    with report_progress("Sampling", True):
        wait_for_text(stream, "Sampling")
        with hide_progress_line():
            assert render_line(erased := stream.getvalue()) == ""
            with bar, report_progress("Compiling"):
                wait_for_text(stream, "Compiling...\n")
            assert "Sampling" not in stream.getvalue().removeprefix(erased)


@pytest.mark.parametrize(
    ("stream_class", "outer", "inner", "level"),
    [
        (Terminal, False, True, logging.INFO),
        (Terminal, True, False, logging.INFO),
        (Terminal, None, None, logging.WARNING),
        (io.StringIO, None, None, logging.INFO),
    ],
)
def test_hidden_task_is_not_shown(stream_class, outer, inner, level, monkeypatch):
    stream = redirect_output(monkeypatch, stream_class())
    monkeypatch.setattr(logging.getLogger("pymc"), "level", level)
    with report_progress("Outer", outer), report_progress("Inner", inner):
        time.sleep(0.1)
    assert "Inner" not in stream.getvalue()


def test_brief_task_does_not_replace_shown_one():
    line = progress._ProgressLine(is_enabled=False)
    with line.add_task("Compiling"):
        assert line._update_description() == "Compiling"
        with line.add_task("Searching"):
            descriptions = [line._update_description() for _ in range(6)]
    assert descriptions == ["Compiling"] * 5 + ["Searching"]


def test_short_call_prints_nothing(monkeypatch):
    stream = redirect_output(monkeypatch, Terminal())
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 1000)
    with report_progress("Compiling", True):
        time.sleep(0.05)
    assert stream.getvalue() == ""
