"""Exchange messages with the target's program, through whatever command starts it.

runtime/program/serve.c is the other end, and describes the messages.
"""

from __future__ import annotations

import os
import re
import selectors
import shlex
import signal
import subprocess
import tempfile
import time
import zlib
from collections import deque
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import IO, NoReturn, cast

from tvmpack.errors import InputError, RunnerError
from tvmpack.runners.launch import Launch

START_SECONDS = 120
_HEADER = re.compile(rb"tvmpack ([0-9a-f]{2}) ([0-9a-f]{16}) ([0-9a-f]{8});")
# With all that terminals and text modes change.
_EVERY_BYTE = bytes(range(256)) + b"\r\n\n~.\n"
_KEPT_NOISE = 4096
_CONTRACT = "A runner gets a program and its arguments, runs it, and passes its standard input "
_CONTRACT += "and output through unchanged."


class Request(IntEnum):
    ECHO, LOAD, PARAMS, OPEN, STATE, RESOLVE, RUN, TIME, WATCH, TRIALS = range(10)


def framed(request: Request, *parts: bytes | memoryview) -> list[bytes | memoryview]:
    checksum = 1
    for part in parts:
        checksum = zlib.adler32(part, checksum)
    return [f"tvmpack {request:02x} {sum(map(len, parts)):016x} {checksum:08x};".encode(), *parts]


class Channel:
    """`greeting` is the program's first message. Only the start has a time limit: a model may
    take hours under emulation."""

    def __init__(self, launch: Launch, program: Path) -> None:
        self._launch, self._limit = launch, _start_limit()
        self._command = [*launch.prefix, str(program), "serve"]
        self._received, self._noise = bytearray(), b""
        self._unsent: deque[memoryview] = deque()
        self._started = False
        # A file, not a pipe: Wine's server and ssh's master outlive the program, and hold it.
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                self._command,
                bufsize=0,
                cwd=launch.folder,
                env=launch.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._messages,
            )
        except OSError as error:
            self._messages.close()
            raise _cannot_start(launch, program, error) from None
        self._input = cast(IO[bytes], self._process.stdin)
        self._output = cast(IO[bytes], self._process.stdout)
        os.set_blocking(self._input.fileno(), False)
        self._deadline = time.monotonic() + self._limit
        try:
            self.greeting = self.receive()[1]
            if self.ask(Request.ECHO, _EVERY_BYTE)[1] != _EVERY_BYTE:
                self._fail("does not answer as the program does", _CONTRACT)
        except BaseException:
            self.close(patience=0)
            raise
        self._started = True

    def ask(self, request: Request, *parts: bytes | memoryview) -> tuple[int, bytearray]:
        """The library's status, and the reply."""
        self._unsent.extend(memoryview(part) for part in framed(request, *parts) if len(part))
        return self.receive()

    def close(self, patience: float = 10) -> None:
        """The end of its input ends the program, and a script then needs a moment to tidy up."""
        self._input.close()
        self._output.close()
        for stop, seconds in [(self._process.terminate, patience), (self._process.kill, 2)]:
            try:
                self._process.wait(seconds)
            except subprocess.TimeoutExpired:
                stop()
        self._process.wait()
        self._messages.close()

    def receive(self) -> tuple[int, bytearray]:
        received = self._received
        # What comes between messages is the runner's own, such as a login's banner.
        while not (header := _HEADER.search(received)):
            self._noise = (self._noise + received[:-_KEPT_NOISE])[-_KEPT_NOISE:]
            del received[:-_KEPT_NOISE]
            self._transfer()
        status, size, checksum = (int(field, 16) for field in header.groups())
        self._noise = (self._noise + received[: header.start()])[-_KEPT_NOISE:]
        del received[: header.end()]
        while len(received) < size:
            self._transfer(in_message=True)
        reply = received[:size]
        del received[:size]
        if zlib.adler32(reply) != checksum:
            self._fail("changed the program's output", _CONTRACT, in_message=True)
        return status, reply

    def _transfer(self, in_message: bool = False) -> None:
        """Send what can be sent, until something is received."""
        while True:
            if not self._started and time.monotonic() > self._deadline:
                remedy = f"{_CONTRACT}\nIf it only needs longer, set TVMPACK_RUNNER_TIMEOUT."
                self._fail(f"gave no answer in {self._limit:g} seconds", remedy, in_message)
            has_ended = self._process.poll() is not None
            with selectors.DefaultSelector() as selector:
                selector.register(self._output, selectors.EVENT_READ)
                if self._unsent:
                    selector.register(self._input, selectors.EVENT_WRITE)
                ready = [key.fileobj for key, _ in selector.select(0.2)]
            if self._input in ready:
                self._send_some()
            if self._output in ready and (chunk := self._output.read(1 << 20)):
                self._received += chunk
                return
            if self._output in ready or has_ended:
                self._fail_for_ending(in_message)

    def _send_some(self) -> None:
        try:
            sent = self._input.write(self._unsent[0]) or 0
        except BrokenPipeError:  # reading will tell why
            self._unsent.clear()
            return
        if len(rest := self._unsent.popleft()[sent:]):
            self._unsent.appendleft(rest)

    def _fail_for_ending(self, in_message: bool) -> NoReturn:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(3)
        code = self._process.returncode
        if code is None:
            how = "hung up"
        elif code < 0:
            how = f"died of signal {-code} ({signal.strsignal(-code)})"
        else:
            how = f"ended with code {code}"
        if code in (-signal.SIGILL, 128 + signal.SIGILL):
            remedy = "That machine's CPU is older than the target's: check -mtriple and -mcpu."
            self._fail(how, remedy, in_message)
        if self._started:
            remedy = "Check the connection, and the machine's memory, CPU and C library."
            self._fail(f"{how} while the bundle was in use", remedy, in_message)
        self._fail(f"{how} before the program answered", _CONTRACT, in_message)

    def _fail(self, problem: str, remedy: str, in_message: bool = False) -> NoReturn:
        size = os.fstat(self._messages.fileno()).st_size
        errors = os.pread(self._messages.fileno(), _KEPT_NOISE, max(size - _KEPT_NOISE, 0))
        noise = self._noise if in_message else self._noise + self._received
        lines = [shlex.join(self._command)]
        for printed in (noise, errors):
            lines += [line[:300] for line in printed.decode(errors="replace").splitlines()[-10:]]
        prefix = self._launch.prefix
        who = f'the runner "{prefix[0]}"' if prefix else "the bundle's program"
        # What it has sent can no longer be trusted, so there is nothing to wait for.
        self._process.terminate()
        raise RunnerError(f"{who} {problem}", detail="\n".join(lines), remedy=remedy)


def _cannot_start(launch: Launch, program: Path, error: OSError) -> RunnerError:
    if not launch.prefix:
        remedy = "Set TMPDIR to a folder where programs may run."
        return RunnerError(f"cannot start {program}: {error.strerror}", remedy=remedy)
    remedy = 'Install it or correct its path. A script needs "chmod +x" and a first line with #!.'
    message = f'cannot start the runner "{launch.prefix[0]}": {error.strerror}'
    return RunnerError(message, remedy=remedy)


def _start_limit() -> float:
    text = os.environ.get("TVMPACK_RUNNER_TIMEOUT") or str(START_SECONDS)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise InputError(f'TVMPACK_RUNNER_TIMEOUT must be a positive number of seconds, not "{text}"')
