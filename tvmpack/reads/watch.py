"""Note what this process's Python reads: files, modules, folders and the environment."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from tvmpack import machine
from tvmpack.reads import (
    ALL_VARIABLES,
    CURRENT_FOLDER,
    PACKAGE,
    Reads,
    installed_package,
    is_inside,
    is_standard,
    named_files,
    scripts,
    site_folders,
    tidy,
)

_Owner = Literal["user", "tvmpack", "library", "python"]
_STARTS_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork")
_STREAM = re.compile(r"/dev/(stdin|tty|fd/)|/proc/\w+/fd/")
_METADATA = ("importlib.metadata", "importlib_metadata")
_WORKER = ("tvmpack.worker", "tvmpack.forking")
# These start processes with no event.
_SPAWNS = re.compile(r"\.popen_(spawn|forkserver|loky)")
_USES_NETWORK = ("socket.connect", "socket.sendto")
_EVENTS = frozenset(
    ["open", "import", "os.listdir", "os.scandir", "ctypes.dlopen", "sqlite3.connect"]
).union(["tempfile.mkdtemp"], _STARTS_PROGRAM, _USES_NETWORK)


@contextmanager
def watching() -> Iterator[Reads]:
    """It replaces functions of `os` for a while, so it is only for processes of our own."""
    watch = _Watch(sys._getframe(2))
    sys.addaudithook(watch.audit)
    with ExitStack() as undo:
        environ = type(os.environ)
        for owner, name, note in [
            (os, "stat", watch.stat),
            (Path, "stat", watch.stat),  # Python 3.10's does not go through os.stat
            (os, "lstat", watch.tested),
            (os, "access", watch.tested),
            (os, "readlink", watch.link),
            (os, "getcwd", watch.current_folder),
            (shutil, "which", watch.which),
            (environ, "__getitem__", watch.variable),
            (environ, "__iter__", watch.variable),
        ]:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, watch.before(getattr(owner, name), note))
        os.supports_follow_symlinks.add(os.stat)
        undo.callback(setattr, SourceFileLoader, "get_code", SourceFileLoader.get_code)
        SourceFileLoader.get_code = _current_code  # type: ignore[method-assign,assignment]
        sys.meta_path.insert(0, watch)
        undo.callback(sys.meta_path.remove, watch)
        undo.callback(setattr, watch, "is_on", False)  # an audit hook cannot be removed
        yield watch.reads
    watch.complete()


def current() -> Reads | None:
    """Those that are being noted now."""
    watch = _current()
    return watch.reads if watch else None


def so_far() -> Reads | None:
    """As `current`, with what is otherwise added only at the end."""
    if watch := _current():
        watch.note(watch.complete)
    return current()


@contextmanager
def apart() -> Iterator[Reads | None]:
    """What the block reads, with all code and variables that have been read before it."""
    if not (watch := _current()):
        yield None
        return
    outer = watch.reads
    code = {path: found for path, found in outer.paths.items() if path.endswith((".py", ".so"))}
    watch.reads = own = Reads(code, variables={*outer.variables}, packages={*outer.packages})
    try:
        yield own
    finally:
        watch.reads = outer
        outer.update(own)


def give(value: Any) -> None:
    """The user's code is about to be given this, whose strings may name files."""
    if watch := _current():
        watch.given.update(named_files.strings_in(value))


def _current() -> _Watch | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, _Watch)), None)


def _current_code(loader: SourceFileLoader, name: str) -> Any:
    """Python trusts a .pyc whose source has the same size and second, and so can run old code."""
    path = loader.get_filename(name)
    if _owner(path) == "user":
        with suppress(OSError):
            compiled = os.stat(importlib.util.cache_from_source(path))
            if not machine.is_older(machine.signature(path), compiled.st_mtime_ns):
                return loader.source_to_code(loader.get_data(path), path)
    return super(SourceFileLoader, loader).get_code(name)


@cache
def _owner(file: str) -> _Owner:
    if file.startswith("<") or is_standard(file):
        return "python"
    if is_inside(file, PACKAGE):
        return "tvmpack"
    return "library" if is_inside(file, *site_folders()) else "user"


class _Watch:
    def __init__(self, outermost: FrameType) -> None:
        self.reads, self.is_on = Reads(), True
        self._outermost, self._process = outermost, os.getpid()
        self._made: list[str] = []  # files and folders that are this process's own work
        self._appended: set[str] = set()
        self._links: set[str] = set()  # those that were resolved
        self.given: set[str] = set()  # arguments, and variables' values
        self._local = threading.local()

    def before(self, function: Any, note: Any) -> Any:
        def noting(*args: Any, **keywords: Any) -> Any:
            self.note(note, *args, **keywords)
            return function(*args, **keywords)

        return noting

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            self.note(self._event, event, args)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        self.note(self._module, name, path)

    def note(self, note: Callable[..., None], *args: Any, **keywords: Any) -> None:
        if not self.is_on or getattr(self._local, "busy", False) or os.getpid() != self._process:
            return
        self._local.busy = True
        try:
            # The call that is being noted will complain of its own arguments.
            with suppress(TypeError, ValueError):
                note(*args, **keywords)
        finally:
            self._local.busy = False

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._outermost:
            if frame.f_code.co_filename != __file__:
                yield frame
            frame = frame.f_back

    def _caller(self) -> _Owner:
        """Whose code made the call, the standard library aside."""
        owners = (_owner(frame.f_code.co_filename) for frame in self._frames())
        return next((owner for owner in owners if owner != "python"), "tvmpack")

    def _wanted_by(self) -> _Owner:
        """For whom the call is made. What a library does as it is imported is its own affair."""
        for frame in self._frames():
            owner = _owner(frame.f_code.co_filename)
            if owner in ("user", "tvmpack"):
                return owner
            if frame.f_code.co_name == "<module>" and frame.f_code.co_filename[0] != "<":
                return "library"
        return "tvmpack"

    def _is_within(self, *modules: str) -> bool:
        return any(frame.f_globals.get("__name__") in modules for frame in self._frames())

    def _event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            self._open(*args)
        elif event == "tempfile.mkdtemp":
            self._made.append(_absolute(args[0]))
        elif event in ("os.listdir", "os.scandir"):
            self._listing(self._absolute(args[0] or "."))
        elif event in _STARTS_PROGRAM or event in _USES_NETWORK:
            self._reaches_out(event, args)
        elif event == "import":
            self.reads.add_path(_absolute(args[1]))  # only an extension module has its file
        elif event != "ctypes.dlopen" or "/" in os.fsdecode(args[0]):
            self._file(self._absolute(args[0]))

    def _open(self, name: Any, mode: Any, flags: int) -> None:
        path = self._absolute(name)
        only_writes = flags & os.O_ACCMODE == os.O_WRONLY
        if flags & (os.O_TRUNC | os.O_EXCL) or (only_writes and not os.path.exists(path)):
            self._made.append(path)
        elif only_writes:
            self._appended.add(path)  # what it held still counts, if it is read
        elif _is_compiled(path):
            self._file(importlib.util.source_from_cache(path), is_code=True)
        else:
            if _STREAM.match(path) or Path(path).is_fifo():
                self.reads.unrepeatable.add(f"it read the stream {path}")
            self._file(path, is_code=path.endswith(".py"))

    def _file(self, path: str, is_code: bool = False) -> None:
        if self._adds_nothing(path) or is_inside(path, *self._made) or _is_compiled(path):
            return
        if not is_code and self._is_within(*_METADATA) and self._wanted_by() != "user":
            return  # a search for entry points opens a file of every package
        if is_code or installed_package(path) or self._wanted_by() != "library":
            self.reads.add_path(path)

    def _adds_nothing(self, path: str) -> bool:
        """Imports look at thousands of such paths, and it is slow to ask whom each is for."""
        is_installed = "/.." not in path and installed_package(path) in self.reads.packages
        return is_installed or path in self.reads.paths

    def _listing(self, path: str) -> None:
        # An import needs only the names that `_module` notes, and not the whole folder.
        is_import = next(self._frames()).f_code.co_name == "_fill_cache"
        is_search = is_import or self._is_within(*_METADATA)
        is_wanted = not is_search and self._wanted_by() != "library"
        if is_wanted and _owner(path + "/") == "user" and not is_inside(path, *self._made):
            self.reads.listings.add(path)

    def _reaches_out(self, event: str, args: tuple[Any, ...]) -> None:
        wanted_by = self._wanted_by()
        if self._is_within(*_WORKER):
            return  # it adds what its process reads
        if wanted_by == "user":
            what = "used the network" if event in _USES_NETWORK else "ran a program"
            self.reads.unrepeatable.add(f"the recipe's Python {what}")
        elif wanted_by == "tvmpack" and event == "subprocess.Popen":
            scripts.add_program(self.reads, os.fsdecode(args[0]), os.environ.get("PATH"))

    def _module(self, name: str, path: Sequence[str] | None) -> None:
        if path is None and (self._caller() == "user" or self._is_within(*_METADATA)):
            self.reads.packages.add(name)  # it may be missing now, and installed later
        if _SPAWNS.search(name) and self._wanted_by() == "user":
            self._reaches_out("os.fork", ())
        stem = name.rpartition(".")[2]
        for folder in map(self._absolute, sys.path if path is None else list(path)):
            if _owner(folder + "/") == "user" and os.path.isdir(folder):
                self.reads.add_path(f"{folder}/{stem}.py")
                self.reads.add_path(f"{folder}/{stem}/__init__.py")
                if self._caller() == "user":
                    self.reads.add_path(f"{folder}/{stem}")

    def stat(self, path: Any, **options: Any) -> None:
        if options.get("dir_fd") is not None or self._adds_nothing(os.fsdecode(path)):
            return
        # What `shutil.which` looks at is noted as a program, which is the same on any PATH.
        if not self._is_within("shutil"):
            self._file(self._absolute(path))

    def tested(self, path: Any, *mode: int, **options: Any) -> None:
        # Resolving a path looks at each folder above it.
        is_resolving = "realpath" in next(self._frames()).f_code.co_name
        if not is_resolving and self._wanted_by() == "user":
            self.stat(path, **options)

    def link(self, path: Any, **options: Any) -> None:
        if options.get("dir_fd") is None and self._wanted_by() == "user":
            self._links.add(self._absolute(path))

    def which(self, cmd: Any, mode: int = 0, path: Any = None) -> None:
        name = os.fsdecode(cmd)
        if self._wanted_by() == "library":
            return
        if path is None and "/" not in name:
            self.reads.programs.add(name)
        else:
            for folder in os.fsdecode(path or ".").split(os.pathsep):
                self.reads.add_path(_absolute(os.path.join(folder, name)))

    def variable(self, environ: Any, name: Any = ALL_VARIABLES) -> None:
        if self._is_within("shutil", "tempfile", "subprocess", *_WORKER):
            return  # they only pass it on
        if self._wanted_by() == "user" or self._wanted_by() == self._caller() == "tvmpack":
            self.reads.variables.add(os.fsdecode(name))
        if self._caller() == "user":
            self.given.add(os.environ.get(os.fsdecode(name), ""))

    def current_folder(self) -> None:
        if self._wanted_by() == "user":
            self.reads.variables.add(CURRENT_FOLDER)

    def _absolute(self, path: Any) -> str:
        if not os.path.isabs(path):
            self.current_folder()
        return _absolute(path)

    def complete(self) -> None:
        reads = self.reads
        for script in [p for p, found in reads.paths.items() if found and p.endswith(".py")]:
            for name in named_files.in_script(script, self.given):
                if not is_inside(path := _absolute(name), *self._made, *self._appended):
                    reads.add_path(path)
                    if not os.path.isabs(name):
                        reads.variables.add(CURRENT_FOLDER)
        # A link may come to point elsewhere, so what was read behind it counts by that name too.
        for link in self._links:
            real = os.path.realpath(link)
            for path in [path for path in reads.paths if is_inside(path, real)]:
                reads.add_path(link + path[len(real) :])
            reads.listings |= {link + p[len(real) :] for p in reads.listings if is_inside(p, real)}


def _is_compiled(path: str) -> bool:
    return path.endswith(f".{sys.implementation.cache_tag}.pyc") or (
        path.endswith(".pyc") and "/__pycache__/" in path
    )


def _absolute(path: Any) -> str:
    """Raises TypeError for a descriptor."""
    name = os.fsdecode(path)
    return tidy(name if name.startswith("/") else os.path.join(os.getcwd(), name))
