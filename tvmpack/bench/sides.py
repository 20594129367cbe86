"""Time several runtimes on one model, in turns. Each has a process, which is stopped between them.

Runtimes keep their threads spinning after a call, some for 200 ms or for ever. A stopped process
takes no core from the next one, and each keeps the settings that suit it best.
"""

from __future__ import annotations

import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tvmpack.errors import BundleError, TvmpackError
from tvmpack.forking import python_command


@dataclass(frozen=True)
class Opened:
    """A runtime that is ready to run a model on its inputs."""

    run: Callable[[], Sequence[Any]]
    version: str
    precision: str


class SideError(BundleError):
    """A runtime cannot load or run the model."""


class Side:
    """`opener` is called in the new process, so it must pickle. It runs the model once there."""

    def __init__(self, name: str, opener: Callable[[], Opened]) -> None:
        self.name, self.times = name, list[float]()
        self._connection, theirs = Pipe()
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                python_command(__name__, "serve", theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=self._printed,
                stderr=self._printed,
                pass_fds=[theirs.fileno()],
                # The system ends a stopped group of its own when we die, even of SIGKILL.
                preexec_fn=os.setpgrp,
            )
        self._opener: Callable[[], Opened] | None = opener

    def open(self) -> Side:
        self.outputs, self.version, self.precision = self._ask(self._opener)
        self._opener = None
        return self

    def take_turn(self, seconds: float) -> None:
        self.times += self._ask(seconds)

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    def __enter__(self) -> Side:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._printed.close()

    def _ask(self, request: object) -> Any:
        self._process.send_signal(signal.SIGCONT)
        try:
            self._connection.send(request)
            reply = self._connection.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            self._printed.seek(0)
            last = self._printed.read().decode(errors="replace").splitlines()[-5:]
            how = f"died of {signal.strsignal(-code)}" if code < 0 else f"ended with code {code}"
            raise SideError(f"{self.name} {how}", detail="\n".join(last)) from None
        if isinstance(reply, str):
            raise SideError(f"{self.name} cannot run the model", detail=reply)
        self._process.send_signal(signal.SIGSTOP)
        return reply


def race(sides: Sequence[Side], rounds: int, seconds: float) -> None:
    """Give each side so many turns of `seconds`. Every round starts with another one."""
    for number in range(rounds):
        for position in range(len(sides)):
            sides[(number + position) % len(sides)].take_turn(seconds)


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        try:
            opened = connection.recv()()
            start = time.perf_counter()
            connection.send((list(opened.run()), opened.version, opened.precision))
            last = time.perf_counter() - start
            while True:
                times = _turn(opened, connection.recv(), last)
                connection.send(times)
                last = min(times)
        except TvmpackError as error:
            connection.send(str(error))
        except Exception as error:  # runtimes' exceptions share no other base
            connection.send(f"{type(error).__name__}: {error}".strip()[:1000])


def _turn(opened: Opened, seconds: float, last: float) -> list[float]:
    # The side before has emptied the caches, which a call that outlasts a turn does not notice.
    if last < max(seconds, 0.1):
        opened.run()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        opened.run()
        times.append(time.perf_counter() - start)
    return times
