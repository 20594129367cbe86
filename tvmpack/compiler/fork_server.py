"""Imports the compiler once, and forks a worker for each task. It runs none of them itself.

It ends with the process that started it, or when it has been idle a while. It forks no more once a
file that it has imported changes.
"""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import resource
import select
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from tvmpack import machine
from tvmpack.compiler.serve import serve
from tvmpack.compiler.tvm_import import import_tvm
from tvmpack.machine import IMPORTED
from tvmpack.reads import Reads, site_folders
from tvmpack.reads.watch import watching

_IDLE_SECONDS = 30
_ALWAYS = ("tvmpack.compiler.tasks", "tvmpack.compiler.cpu_kernels", "tvmpack.compiler.passes")


def main(descriptor: int) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or it could not wait for its workers
    gc.set_threshold(20_000)  # compiling makes many objects, and little garbage
    sys.setrecursionlimit(10_000)
    os.set_inheritable(descriptor, False)
    workers = set[int]()
    with suppress(ConnectionError):  # the parent was killed in the middle of a request
        _answer(socket.socket(fileno=descriptor), workers)
    for pid in list(workers):
        _end(pid, workers)
    os._exit(0)


def _answer(channel: socket.socket, workers: set[int]) -> None:
    _import(_ALWAYS, imports := Reads())
    waiting = select.poll()  # `select.select` takes no descriptor above 1023
    waiting.register(channel, select.POLLIN)
    while waiting.poll(None if workers else _IDLE_SECONDS * 1000):
        size, descriptors, *_ = socket.recv_fds(channel, 8, 3)
        if not size:
            break
        content = channel.recv(int.from_bytes(size, "little"), socket.MSG_WAITALL)
        kind, *values = pickle.loads(content)
        if kind == "import":
            _import(values[0], imports)
            continue
        if kind == "end":
            _end(values[0], workers)
            continue
        if kind == "status":
            reply = _end(values[0], workers)
        elif values[0] or _is_current(imports):  # the first says that it was started for this
            workers.add(reply := _fork(channel, descriptors, imports, *values[1:]))
        else:
            reply = 0
        for descriptor in descriptors:
            os.close(descriptor)
        channel.sendall(pickle.dumps(reply))


def _import(modules: Sequence[str], imports: Reads) -> None:
    """A worker meets any failure again, and explains it."""
    if missing := [name for name in modules if name not in sys.modules]:
        with watching() as reads, suppress(Exception):
            for name in missing:
                import_tvm() if name == "tvm" else importlib.import_module(name)
        imports.update(reads)
        gc.freeze()  # or each worker would copy every page that its collector visits


def _is_current(imports: Reads) -> bool:
    """Installing a package changes its site's folder. No reads hold tvmpack's own files."""
    own = [str(m.__file__) for name, m in sys.modules.items() if name.startswith("tvmpack")]
    paths = {**dict.fromkeys([*site_folders(), *own], True), **imports.paths}
    for path, was_there in paths.items():
        found = machine.signature(path)
        matters = any(found[:1]) or path in site_folders()
        if bool(found) != was_there or (matters and not machine.is_older(found, IMPORTED)):
            return False
    return True


def _end(pid: int, workers: set[int]) -> int:
    workers.remove(pid)
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _fork(
    channel: socket.socket,
    descriptors: Sequence[int],
    imports: Reads,
    modules: Sequence[str],
    *surroundings: Any,
) -> int:
    requests, replies, output = descriptors
    _import(modules, imports)
    if pid := os.fork():
        return pid
    try:
        channel.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        _move_in(*surroundings)
        serve(os.fdopen(requests, "rb"), replies, imports)
        os._exit(0)
    except SystemExit as leaving:
        os._exit(leaving.code if isinstance(leaving.code, int) else 1)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _move_in(variables: Mapping[str, str], folder: str | None, settings: Any) -> None:
    """Become what a process started now would be."""
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    importlib.invalidate_caches()
    if folder:
        os.chdir(folder)
    cores, limits, umask = settings
    if umask is not None:
        os.umask(umask)
    os.sched_setaffinity(0, cores)
    for kind, limit in limits:
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, limit)
