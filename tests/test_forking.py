"""A forked worker must find what a newly started one would."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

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


HOST = """import os, resource, signal, socket, sys
from tvmpack import forking, worker
from tvmpack.errors import CompileError

socket.setdefaulttimeout(0.001)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
held = [os.dup(1) for _ in range(min(1024, most - 64))]
server = worker.call("tasks:look")[0]
os.umask(0o027)
assert worker.call("tasks:look") == (server, 0o027)
try:
    worker.call("tasks:leave")
    sys.exit("it did not crash")
except CompileError as error:
    assert "exit code 7" in error.message, error.message

signal.signal(signal.SIGCHLD, signal.SIG_DFL)
with forking._lock:  # as another thread might hold it
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(worker.call("tasks:look")[0] == server)
assert os.waitpid(child, 0)[1] == 0

os.utime(forking.__file__)
last = worker.call("tasks:look")[0]
assert last != server
print(server, last, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
TASKS = """import os, sys
def look(report):
    return os.getppid(), os.umask(0)
def leave(report):
    sys.exit(7)
"""


def test_a_program_may_have_settings_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "tasks.py").write_text(TASKS)
    shutil.copytree(os.path.dirname(worker.__file__), tmp_path / "tvmpack")  # it is edited
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-c", HOST]
    result = subprocess.run(command, capture_output=True, cwd=tmp_path, timeout=120)
    assert result.returncode == -signal.SIGKILL, result.stderr
    deadline = time.monotonic() + 20  # sooner than an idle server ends
    for server in map(int, result.stdout.split()):
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(server).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.01)
