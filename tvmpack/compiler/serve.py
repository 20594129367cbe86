"""The worker process: reads one task from a pipe, and answers on another."""

from __future__ import annotations

import faulthandler
import importlib
import os
import pickle
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from tvmpack import messages
from tvmpack.compiler import parent
from tvmpack.compiler.tvm_import import import_tvm
from tvmpack.errors import CompileError, InternalError, SystemRefusal, TvmpackError
from tvmpack.forking import ONNX, WITHOUT_TVM
from tvmpack.job import PythonSource
from tvmpack.reads import Reads
from tvmpack.reads.watch import watching

# Those of these that a worker imports, the next one finds imported. None runs the user's code.
_SLOW_IMPORTS = (
    ONNX,
    "tvm",
    "tvmpack.compiler.codegen",
    "tvmpack.compiler.frontends.python.importer",
)


def serve(requests: BinaryIO, descriptor: int, imports: Reads) -> None:
    """`imports` is what this process has read before it was forked."""
    task, args, is_watched = pickle.load(requests)
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, answers), daemon=True).start()

    # It closes only with the process, or that would be killed before it had its own exit code.
    with open(descriptor, "wb", closefd=False) as pipe:
        steps, asking = ["starting"], threading.Lock()

        def send(kind: str, value: Any) -> None:
            sys.stdout.flush()
            messages.send(pipe, (kind, value))

        def report(step: str) -> None:
            steps.append(step)
            with asking:
                send("step", step)

        def ask(request: str, value: Any) -> Any:
            with asking:
                send(request, value)
                return answers.get()

        parent.ask = ask
        try:
            with watching() if is_watched else nullcontext() as reads:
                if reads:
                    reads.update(imports)
                try:
                    result = _run(task, args, report)
                finally:
                    send("imported", [name for name in _SLOW_IMPORTS if name in sys.modules])
            if reads:
                send("reads", reads)
            send("result", result)
        except TvmpackError as error:
            error.trace = traceback.format_exc()
            send("error", error)
        except Exception as error:
            send("error", _explained(error, steps[-1]))


def _listen(requests: BinaryIO, answers: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            answers.put(pickle.load(requests))
    finally:
        os._exit(1)


def _run(task: str, args: Sequence[Any], report: Callable[[str], None]) -> Any:
    module, _, name = task.rpartition(":")
    faulthandler.enable()
    if not module and _needs_tvm(task, args):
        import_tvm()
    return getattr(importlib.import_module(module or "tvmpack.compiler.tasks"), name)(*args, report)


def _needs_tvm(task: str, args: Sequence[Any]) -> bool:
    if task in WITHOUT_TVM:
        return False
    # A build for a CPU imports it later, if it has a kernel to compile.
    is_for_gpu = task in ("export_job", "dump_job", "check_job") and args[0].gpu
    if task != "compile_job" and not is_for_gpu:
        return True
    return any(isinstance(entry.source, PythonSource) for entry in args[0].entries)


def _explained(error: Exception, step: str) -> TvmpackError:
    trace = traceback.format_exc()
    if isinstance(error, MemoryError):
        return CompileError(f"out of memory while {step}", trace=trace)
    if isinstance(error, OSError) and SystemRefusal.covers(error):
        return SystemRefusal.of(error)
    detail = f"{type(error).__name__}: {str(error).strip()}"[:1000]
    if _came_from_tvm(error):
        remedy = "If your own Python builds TIR, check that first; else please report it."
        return CompileError(f"TVM failed while {step}", detail=detail, remedy=remedy, trace=trace)
    return InternalError(
        f"a bug in tvmpack showed while {step}",
        detail=detail,
        remedy="Please report it, with the output of --debug.",
        trace=trace,
    )


def _came_from_tvm(error: Exception) -> bool:
    """TVM raises built-in types, so only the frames below the last of ours can tell."""
    package, inside = Path(__file__).parent.parent, False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if Path(frame.f_code.co_filename).is_relative_to(package):
            inside = False
        elif str(frame.f_globals.get("__name__")).partition(".")[0] in ("tvm", "tvm_ffi"):
            inside = True
    return inside
