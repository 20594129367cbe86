"""Where a batch is measured. Each place runs the same program, which knows no kind of device."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

from tvmpack.bundle import Bundle
from tvmpack.errors import BundleError
from tvmpack.job import Job
from tvmpack.runners import launch, program, remote
from tvmpack.runners.channel import Channel, Request, framed
from tvmpack.toolchain.driver import Driver

Lines = Generator[str, None, None]


class Meter(Protocol):
    def measure(self, bundle: Bundle, plan: bytes) -> Lines:
        """The lines that `results` describes."""


class Measurer:
    """The program, which serves every batch of a job unless it must hold the library."""

    def __init__(self, job: Job, work: Path) -> None:
        self.driver = Driver.for_job(job, work)
        self._built: Path | None = None

    def built_for(self, bundle: Bundle) -> Path:
        if self._built is None or bundle.triple.abi == "musl":
            self._built = program.build_program(bundle, self.driver, for_trials=True)
        return self._built

    def complete(self, bundle: Bundle, plan: bytes) -> list[Path]:
        """Makes the bundle's folder a pack. Gives the files that it needs, the program first."""
        built = self.built_for(bundle)
        shutil.copy(built, own := bundle.path / f"measure{built.suffix}")
        (bundle.path / "plan").write_bytes(b"".join(framed(Request.TRIALS, plan)))
        files = ["plan", bundle.manifest["library"], bundle.manifest["params"]]
        return [own, *(bundle.path / name for name in files), *bundle.vendor_libraries]


class Here:
    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer

    def measure(self, bundle: Bundle, plan: bytes) -> Lines:
        return run_pack(self._measurer.complete(bundle, plan)[0])


class ThroughRunner:
    """Everything goes through the runner's standard input, so the board shares no files."""

    def __init__(self, measurer: Measurer, runner: Sequence[str]) -> None:
        self._measurer, self._runner = measurer, runner

    def measure(self, bundle: Bundle, plan: bytes) -> Lines:
        features = max(bundle.cpu_features, key=len, default=[])
        how = launch.choose(self._measurer.driver, features, self._runner)
        channel = Channel(how, self._measurer.built_for(bundle))
        try:
            channel.ask(Request.LOAD, *remote.libraries_of(bundle))
            channel.ask(Request.PARAMS, (bundle.path / bundle.manifest["params"]).read_bytes())
            _, line = channel.ask(Request.TRIALS, plan)
            while line:
                yield line.decode(errors="replace")
                _, line = channel.receive()
        except BaseException:
            channel.close(patience=0)
            raise
        channel.close()


def run_pack(measurer: Path) -> Lines:
    with tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                [measurer], stdout=subprocess.PIPE, stderr=errors, start_new_session=True
            )
        except OSError as error:
            remedy = "Set TMPDIR to a folder where programs may run."
            raise BundleError(f"cannot start {measurer}: {error.strerror}", remedy=remedy) from None
        assert process.stdout
        try:
            with closing(process.stdout):
                yield from (line.decode(errors="replace") for line in process.stdout)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            process.wait()
        if process.returncode:
            errors.seek(0)
            detail = errors.read().decode(errors="replace")[-2000:].replace("error: ", "", 1)
            remedy = "Measure on a machine that can run the target: see --runner and --pack."
            raise BundleError("the candidates cannot run here", detail=detail, remedy=remedy)
