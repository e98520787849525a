"""The tests of the commands in the top-level kernels/ folder."""

import sys

import pytest
from cases import ROOT

# That folder is not a package. Python puts it on the path when it runs one of the scripts there.
sys.path.append(str(ROOT / "kernels"))


@pytest.fixture
def exit_status():
    """A function that calls a script's `main`, and returns None or what it passed to SystemExit."""

    def run(main, *arguments):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return stop.code
        return None

    return run


@pytest.fixture
def instant_timer(monkeypatch):
    """Run each timed call only once, and make up its times and the device's peak rates."""

    def quartiles(calls, device, seconds_each):
        for call in calls.values():
            call()
        return {key: [1.0, 2.0, 3.0] for key in calls}

    monkeypatch.setattr("tel_triton.bench.timing.quartiles", quartiles)
    monkeypatch.setattr("measuring.floor.peak_rates", lambda *_: (1e9, 1e9))
