"""Run a task of the compiler in a process of its own, so that a crash becomes a message."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from tvmpack import messages
from tvmpack.errors import CompileError
from tvmpack.forking import WITHOUT_TVM, Forked
from tvmpack.reads import Reads, watch

_running: set[Forked] = set()


def call(
    task: str,
    *args: Any,
    report: Callable[[str], None] = lambda step: None,
    answer: Callable[[str, Any], Any] = lambda request, value: None,
    reads: Reads | None = None,
    environment: Mapping[str, str] = os.environ,
    folder: str | None = None,
) -> Any:
    """The result of a function in `compiler.tasks`, or of "module:function". Its errors are raised.

    `answer` serves the requests in `compiler.parent`. What the task reads is added to `reads`.
    """
    reads = reads or watch.current()
    read_end, write_end = os.pipe()
    messages.widen(read_end)
    step = "starting"
    with (
        tempfile.TemporaryFile() as output,
        open(read_end, "rb") as pipe,
        # The worker is killed, so it cannot remove its own files.
        tempfile.TemporaryDirectory(prefix="tvmpack-", ignore_cleanup_errors=True) as scratch,
    ):
        try:
            variables = {**environment, "TMPDIR": scratch}
            process = Forked(variables, folder, write_end, output, task in WITHOUT_TVM)
        finally:
            os.close(write_end)
        _running.add(process)
        try:
            _tell(process, (task, args, reads is not None))
            while (message := messages.receive(pipe))[0] not in ("result", "error"):
                kind, value = message
                if kind == "step":
                    report(step := value)
                elif kind == "imported":
                    process.import_ahead(value)
                elif kind == "reads" and reads:
                    value.forget_inside(scratch)
                    reads.update(value)
                else:
                    _tell(process, answer(kind, value))
        except (EOFError, pickle.UnpicklingError):
            message = ("crash", process.status())
        finally:
            process.end()
            _running.discard(process)
        output.seek(0)
        printed = output.read().decode(errors="replace")
    if message[0] == "crash":
        raise _crash(message[1], step, printed)
    # What the user's Python printed is not the command's result, so it goes to stderr.
    sys.stderr.write(printed)
    if message[0] == "error":
        raise message[1]
    return message[1]


def _tell(process: Forked, value: Any) -> None:
    """The pipe stays open: the worker takes its closing as the sign that we have gone."""
    with suppress(BrokenPipeError):  # it has crashed, which the next read finds
        process.requests.write(pickle.dumps(value))
        process.requests.flush()


def stop_all(callers: Collection[Future[Any]]) -> None:
    """Until the callers have ended, since one may be about to start a worker."""
    while not all(caller.done() for caller in callers):
        for process in list(_running):
            process.kill()
        time.sleep(0.02)


def _crash(status: int, step: str, printed: str) -> CompileError:
    cause = (
        f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit code {status}"
    )
    remedy = (
        "If your own Python builds TIR, check that first; else please report it with the model."
    )
    if status == -signal.SIGKILL:
        remedy = "The system may have run out of memory. Try -j 1, or a machine with more."
    return CompileError(
        f"the compiler crashed ({cause}) while {step}", remedy=remedy, trace=printed
    )
