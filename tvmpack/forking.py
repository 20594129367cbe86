"""Workers are forks of a process that has done their imports: `compiler/fork_server.py`.

A command may start that before it has read its recipe, so this imports little.
"""

from __future__ import annotations

import atexit
import os
import pickle
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

# These tasks import PyTorch, which must not find TVM imported without it.
WITHOUT_TVM = ("translate_torch", "run_torch")
ONNX = "tvmpack.compiler.frontends.onnx.importer"
_TUNING = {
    "OPENBLAS_THREAD_TIMEOUT": "16",  # or its idle threads would spin after NumPy's import
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # or page faults would take longer than copies
}
# What Python, the dynamic loader and the imported libraries read as they start.
_READ_AT_START = re.compile(
    r"PYTHON|LD_|GLIBC_|MALLOC_|LANG|LC_|TZ$|HOME$|PATH$|VIRTUAL_ENV$|CONDA_|TVM_|LLVM_|CUDA_"
    r"|OPENBLAS_|GOTO_|OMP_|MKL_|NPY_|NUMPY_|ONNX_|PROTOCOL_BUFFERS_"
)
_servers: dict[Any, _Server] = {}
_lock = threading.Lock()


def python_command(module: str, function: str, descriptor: int) -> list[str]:
    """Calls a function of this very copy of tvmpack, without the current folder on the path."""
    package_parent = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    start = f"import sys; sys.path[0] = {package_parent!r}; import tvmpack; del sys.path[0]; "
    start += f"from {module} import {function}; {function}({descriptor})"
    return [sys.executable, "-c", start]


class _Server:
    def __init__(self, variables: Mapping[str, str], folder: str | None) -> None:
        self.modules: list[str] = []  # to import before the next fork
        self._lock = threading.RLock()
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setblocking(True)  # whatever the program's default timeout
        self._replies = self._socket.makefile("rb")
        self._output, self._shown = tempfile.TemporaryFile(), 0  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                python_command("tvmpack.compiler.fork_server", "main", theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                cwd=folder,
                env=variables,
            )

    def tell(self, request: tuple[Any, ...], descriptors: Sequence[int] = ()) -> None:
        content = pickle.dumps(request)
        message = len(content).to_bytes(8, "little") + content
        with self._lock:
            if rest := message[socket.send_fds(self._socket, [message], descriptors) :]:
                self._socket.sendall(rest)

    def ask(self, request: tuple[Any, ...], descriptors: Sequence[int] = ()) -> int | None:
        """None if it has ended, as it does when it is idle."""
        with self._lock:
            try:
                self.tell(request, descriptors)
                reply: int = pickle.load(self._replies)
                return reply
            except BaseException as error:  # its reply would pass for that of the next request
                self.stop()
                if isinstance(error, OSError | EOFError):
                    return None
                raise

    def printed(self) -> bytes:
        """Since the last time."""
        with self._lock:
            text = os.pread(self._output.fileno(), 1 << 20, self._shown)
            self._shown += len(text)
        return text

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def __del__(self) -> None:
        """It ends when its socket closes."""
        for file in (self._replies, self._socket, self._output):
            file.close()


class Forked:
    """A worker, which reads `requests`, writes to `replies`, and prints to `output`."""

    def __init__(
        self,
        environment: Mapping[str, str],
        folder: str | None,
        replies: int,
        output: IO[bytes],
        without_tvm: bool,
    ) -> None:
        variables = _variables(environment)
        theirs, ours = os.pipe()
        self.requests = open(ours, "wb")  # noqa: SIM115  (until `end`)
        try:
            # If a new one fails too, the caller finds that its worker has crashed.
            for is_new in (False, True):
                self._server = _server_for(variables, folder, without_tvm, is_new)
                surroundings = variables, _place(folder), _settings()
                request = ("fork", is_new, self._server.modules, *surroundings)
                self._pid = self._server.ask(request, [theirs, replies, output.fileno()])
                if self._pid:
                    break
            os.write(output.fileno(), self._server.printed())
        finally:
            os.close(theirs)

    def import_ahead(self, modules: Sequence[str]) -> None:
        self._server.modules = list(dict.fromkeys([*self._server.modules, *modules]))

    def kill(self) -> None:
        """Its number stays its own until `end`."""
        if pid := self._pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def status(self) -> int:
        """Once it has closed its pipe: its exit code, or its signal below zero."""
        pid, self._pid = self._pid, None
        status = self._server.ask(("status", pid)) if pid else None
        return self._server.process.wait() if status is None else status

    def end(self) -> None:
        """It does not wait for the system to take back the worker's memory."""
        self.kill()
        pid, self._pid = self._pid, None
        if pid:
            with suppress(OSError):
                self._server.tell(("end", pid))
        with suppress(BrokenPipeError):
            self.requests.close()


def start_early(with_onnx: bool) -> None:
    """So that a worker's imports overlap with this process's."""
    with suppress(OSError):
        _server_for(_variables(os.environ), None, False).tell(("import", [ONNX] * with_onnx))


def _variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {**_TUNING, **environment, "PYTHONHASHSEED": "0"}


def _place(folder: str | None) -> str | None:
    """None if the current folder has been removed."""
    with suppress(OSError):
        return os.path.abspath(folder or ".")
    return None


def _settings() -> tuple[set[int], list[tuple[int, tuple[int, int]]], int | None]:
    """What a new process would inherit: its cores, its limits and its umask."""
    kinds = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
    return os.sched_getaffinity(0), [(kind, resource.getrlimit(kind)) for kind in kinds], _umask()


def _umask() -> int | None:
    """`os.umask` tells it only by changing it, for all threads."""
    with suppress(OSError), open("/proc/self/status", "rb") as file:
        if found := re.search(rb"(?m)^Umask:\s*(\d+)", file.read()):
            return int(found[1], 8)
    return None


def _server_for(
    variables: Mapping[str, str], folder: str | None, without_tvm: bool, is_new: bool = False
) -> _Server:
    read = sorted(item for item in variables.items() if _READ_AT_START.match(item[0]))
    lists = [value for name, value in read if name in ("PYTHONPATH", "LD_LIBRARY_PATH")]
    is_relative = not all(os.path.isabs(part) for text in lists for part in text.split(":"))
    user = os.geteuid(), os.getegid(), *os.getgroups()
    key = (os.getpid(), user, without_tvm, *read, is_relative and _place(folder))
    with _lock:
        for old in [k for k, server in _own_servers().items() if server.process.poll() is not None]:
            del _servers[old]
        if is_new or key not in _servers:
            _servers[key] = _Server(variables, folder)
        return _servers[key]


def _own_servers() -> dict[Any, _Server]:
    """A fork of this process must leave these alone."""
    return {key: server for key, server in _servers.items() if key[0] == os.getpid()}


def _unlock() -> None:
    """The thread that held it is not in the child."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock)


@atexit.register
def _stop_all() -> None:
    for server in _own_servers().values():
        server.stop()
