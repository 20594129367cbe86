"""A forked worker must find what a newly started one would."""

import os
import signal
import time

import psutil
import pytest

from tvmpack import worker

PROBE = """import os, sys
def look(report):
    return os.getppid(), os.getcwd(), os.environ.get("ANYTHING"), getattr(sys, "mark", None)
def scribble(report):
    sys.mark = 1
"""


@pytest.fixture
def look(tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(PROBE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return lambda: worker.call("probe:look")


def test_workers_share_imports_and_nothing_else(look, tmp_path, monkeypatch):
    server = look()[0]
    worker.call("probe:scribble")
    monkeypatch.setenv("ANYTHING", "new")
    monkeypatch.chdir(tmp_path)
    assert look() == (server, str(tmp_path), "new", None)

    os.kill(server, signal.SIGKILL)
    while psutil.Process(server).status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert look()[0] != server

    # It hides a module that the server has imported.
    (tmp_path / "numpy.py").write_text("import sys\nsys.mark = 'hidden'\n")
    assert look()[3] == "hidden"
