"""A bundle on disk: reading its manifest, and replacing it as a whole or not at all."""

from __future__ import annotations

import ctypes
import filecmp
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvmpack import manifest_form
from tvmpack.errors import COPY_AGAIN, BundleError, InputError
from tvmpack.triple import Triple

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# Ends the name of a hidden file beside a program that has the library linked in.
LINKED = ".tvmpack-linked"
_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def is_for_gpu(self) -> bool:
        return self.manifest["target"].get("kind") in ("cuda", "opencl")

    @property
    def is_for_opencl(self) -> bool:
        return bool(self.manifest["target"].get("kind") == "opencl")

    @property
    def files(self) -> list[Path]:
        return [self.path / name for name in (*self.manifest["files"], MANIFEST)]

    @property
    def vendor_libraries(self) -> list[Path]:
        """The shared libraries that offloads brought."""
        names = self.manifest.get("vendor_libraries")
        return [file for file in self.files if isinstance(names, list) and file.name in names]

    @property
    def triple(self) -> Triple:
        text = str(self.manifest["target"].get("triple"))
        try:
            return Triple.parse(text)
        except ValueError as error:
            message = f"{self.path} is for {text}, which this machine cannot run: {error}"
            raise BundleError(message, remedy="Upgrade tvmpack, or build it again.") from None

    @property
    def is_static(self) -> bool:
        return self.manifest.get("library_kind") == "static"

    @property
    def cpu_features(self) -> list[list[str]]:
        """What each level of its code needs."""
        return [level["features"] for level in self.manifest.get("needs", {}).get("cpus", [])]

    def is_replaced(self) -> bool:
        """Whether its folder now holds another build."""
        return json.dumps(Bundle.open(self.path).manifest) != json.dumps(self.manifest)

    def check_entries(self, ranks: Mapping[str, list[int]]) -> None:
        """`ranks` are those of each entry's inputs, as the library states them."""
        for name, stated in ranks.items():
            entry = self.manifest["entries"].get(name)
            if not entry or [len(tensor["shape"]) for tensor in entry["inputs"]] != stated:
                message = f'the library and the manifest of {self.path} disagree on "{name}"'
                raise BundleError(message, remedy=COPY_AGAIN)

    def whole_library(self) -> Path:
        """The library's file. A dynamic loader dies of SIGBUS on one that is cut short."""
        path: Path = self.path / self.manifest["library"]
        try:
            size = path.stat().st_size
            if size < _loadable_size(path):
                raise OSError(f"it is cut short, at {size} bytes")
        except OSError as error:
            message = f"cannot load {path}: {error.strerror or error}"
            raise BundleError(message, remedy=COPY_AGAIN) from None
        return path

    @staticmethod
    def open(location: str | os.PathLike[str]) -> Bundle:
        """The bundle at a folder, or the one that a file belongs to."""
        given = Path(location).absolute()
        path = given.parent if given.is_file() else given
        try:
            manifest = _read_json(path / MANIFEST)
        except OSError as error:
            around = path if os.path.isdir(path) else path.parent
            near = sorted(str(found.parent) for found in around.glob(f"*/{MANIFEST}"))
            remedy = f"Did you mean {' or '.join(near)}?" if near else 'Run "tvmpack build" first.'
            message = f"{path} is not a bundle: cannot read its {MANIFEST} ({error.strerror})"
            if given != path and given.suffix.lower() in (".yaml", ".yml", ".onnx", ".pt2"):
                message = f"{given} is not a bundle"
                remedy = 'Give a folder that "tvmpack build" wrote, by default dist/TARGET.'
            raise BundleError(message, remedy=remedy) from None
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise BundleError(
                f"{path} has format version {version}; this tvmpack reads up to {FORMAT_VERSION}",
                remedy="Upgrade tvmpack, or build the bundle again with this one.",
            )
        damage = manifest_form.damage(manifest) if isinstance(version, int) else "format_version"
        if damage:
            detail = f"{damage} is missing or wrong" if manifest else ""
            remedy = COPY_AGAIN
            raise BundleError(f"{path / MANIFEST} is damaged", detail=detail, remedy=remedy)
        return Bundle(path, manifest)


def _read_json(path: Path) -> Any:
    """None if it is not JSON. A pipe or a device in its place might never end."""
    if path.exists() and not path.is_file() and not path.is_dir():
        return None
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None


def _loadable_size(path: Path) -> int:
    """Where an ELF file's section headers start, which is after all that gets loaded."""
    with path.open("rb") as file:
        header = file.read(48)
    fields = {b"\x7fELF\x01": header[32:36], b"\x7fELF\x02": header[40:]}
    return int.from_bytes(fields.get(header[:5], b""), "little")


def check_replaceable(destination: Path) -> None:
    """Refuse a place that holds something other than a bundle."""
    if destination.is_dir() and not any(destination.iterdir()):
        return
    if destination.exists() and not _could_be_ours(destination / MANIFEST):
        raise InputError(
            f"{destination} exists and is not a bundle, so it is left alone",
            remedy='Remove it, or choose another folder with "out" or --out.',
        )


def _could_be_ours(manifest: Path) -> bool:
    """A damaged manifest may be replaced, but other tools write files of that name too."""
    try:
        content = _read_json(manifest)
    except OSError:
        return False
    return content is None or (isinstance(content, dict) and "format_version" in content)


@contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `destination` if the block succeeds."""
    destination = Path(os.path.realpath(destination))
    destination.parent.mkdir(parents=True, exist_ok=True)
    with _holder(destination) as holder:
        staged = holder / "bundle"
        staged.mkdir()
        yield staged
        with _locked(destination.parent):
            check_replaceable(destination)
            if destination.exists():
                _keep_foreign_files(destination, staged)
                with _staying_in_the_current_folder(destination):
                    _exchange(staged, destination)
            else:
                staged.rename(destination)


@contextmanager
def _staying_in_the_current_folder(replaced: Path) -> Iterator[None]:
    """A process that is inside the old bundle would be left in a folder that is deleted."""
    current = None
    with suppress(OSError):
        current = Path.cwd()
    yield
    if current and current.is_relative_to(replaced):
        os.chdir(current)


@contextmanager
def _holder(destination: Path) -> Iterator[Path]:
    """A hidden folder, locked while in use. So one that is not locked is a killed build's."""
    prefix = f".{destination.name}.tvmpack-"
    with ExitStack() as stack:
        with _locked(destination.parent):
            for old in [p for p in destination.parent.iterdir() if p.name.startswith(prefix)]:
                with suppress(OSError), _locked(old, wait=False):
                    if (old / "previous").exists() and not destination.exists():
                        (old / "previous").rename(destination)
                    # Else it may have the only copy of the user's files.
                    if not (old / "previous").exists():
                        shutil.rmtree(old)
            holder = Path(tempfile.mkdtemp(prefix=prefix, dir=destination.parent))
            stack.callback(shutil.rmtree, holder, ignore_errors=True)
            stack.enter_context(_locked(holder))
        yield holder


@contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, it raises OSError unless it gets the lock at once."""
    import fcntl  # not above, because wheels run this file on Windows

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if wait:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _keep_foreign_files(old: Path, new: Path) -> None:
    """Carry over what the user put into the bundle: only files that we wrote may go."""
    try:
        ours = {file.name for file in Bundle.open(old).files}
    except BundleError:
        ours = set()
    outdated = set(_outdated_programs(old, new))
    for item in old.iterdir():
        if item.name in ours or item.name in outdated:
            continue
        if (new / item.name).exists():
            # Without a manifest, a file of that name is taken for ours.
            if ours and not filecmp.cmp(item, new / item.name, shallow=False):
                raise InputError(
                    f"{item} is not from tvmpack, and the new bundle has a file of that name",
                    remedy="Move it away, or remove it.",
                )
        elif item.is_dir() and not item.is_symlink():
            shutil.copytree(item, new / item.name, symlinks=True, copy_function=_carry)
        else:
            _carry(item, new / item.name)


def linked_mark(program: Path, library: Path) -> bytes:
    """Its first line tells the program that we wrote, and its second the library inside it."""
    digests = (hashlib.sha256(path.read_bytes()).hexdigest() for path in (program, library))
    return "".join(f"{digest}\n" for digest in digests).encode()


def _outdated_programs(old: Path, new: Path) -> Iterator[str]:
    """Those that would go on running the old library, and their marks."""
    for mark in old.glob(f".*{LINKED}"):
        program = old / mark.name[1:].removesuffix(LINKED)
        with suppress(OSError, BundleError):
            now = linked_mark(program, new / Bundle.open(new).manifest["library"])
            if (then := mark.read_bytes()) != now:
                yield mark.name
                if then.split()[:1] == now.split()[:1]:
                    yield program.name


def _carry(source: str | Path, destination: str | Path) -> None:
    """A link needs no space, and a program that has the file open goes on writing to it."""
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, destination, follow_symlinks=False)


def _exchange(new: Path, old: Path) -> None:
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    here = _AT_CURRENT_FOLDER
    if swap and swap(here, os.fsencode(new), here, os.fsencode(old), _RENAME_EXCHANGE) == 0:
        return
    # Without an atomic exchange there is a moment with no bundle, but never a mixed one.
    aside = old.rename(new.with_name("previous"))
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
