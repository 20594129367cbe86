"""The worker process: reads one task from stdin, and answers on a pipe."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
import traceback
from typing import Any

from tvmpack.errors import CompileError, InternalError, TvmpackError


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.setrecursionlimit(10_000)
    os.set_inheritable(descriptor, False)
    requests = open(os.dup(0), "rb")  # noqa: SIM115  (it is watched until the process ends)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    task, args = pickle.load(requests)
    threading.Thread(target=lambda: (requests.read(), os._exit(1)), daemon=True).start()

    with open(descriptor, "wb") as pipe:
        steps = ["starting"]

        def send(kind: str, value: Any) -> None:
            sys.stdout.flush()
            pickle.dump((kind, value), pipe, protocol=5)
            pipe.flush()

        def report(step: str) -> None:
            steps.append(step)
            send("step", step)

        try:
            _import_tvm_ffi_without_torch()
            from tvmpack.compiler import tasks

            send("result", getattr(tasks, task)(*args, report))
        except TvmpackError as error:
            error.trace = traceback.format_exc()
            send("error", error)
        except Exception as error:
            send("error", _explained(error, steps[-1]))


def _import_tvm_ffi_without_torch() -> None:
    """It would import PyTorch wherever that is installed, which takes seconds."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import tvm  # noqa: F401
    finally:
        del sys.modules["torch"]


def _explained(error: Exception, step: str) -> TvmpackError:
    trace = traceback.format_exc()
    if isinstance(error, MemoryError):
        return CompileError(f"out of memory while {step}", trace=trace)
    return InternalError(
        f"a bug in tvmpack showed while {step}",
        detail=f"{type(error).__name__}: {error}"[:1000],
        remedy="Please report it, with the output of --debug.",
        trace=trace,
    )
