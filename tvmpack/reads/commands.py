"""Note what a C compiler or linker read. It is asked to say so itself, as it runs."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tvmpack.make import depfile
from tvmpack.reads import Reads, is_inside, scripts, tidy

_INCLUDE_FLAGS = ("-I", "-iquote", "-isystem", "-idirafter")
_INCLUDE = re.compile(r'#\s*include\s*["<]([^">\n]+)')
_TEXT_BYTES, _LEADING_FILES = 1 << 16, 8


class CommandReads:
    """For one command, which runs in `folder` and has all its own files in `work`."""

    def __init__(
        self, reads: Reads, command: Sequence[str], folder: Path, work: Path, search: str | None
    ) -> None:
        self._reads, self._command, self._search = reads, command, search
        self._folder, self._work = str(folder), str(work)
        output = command[command.index("-o") + 1] if "-o" in command[:-1] else None
        self._listing = Path(f"{output}.d")
        self._compiles = bool(output) and "-c" in command
        self._links = bool(output) and not self._compiles

    def flags(self, is_bundled: bool) -> list[str]:
        """They make it name its programs, the folders that it searches and the files it opens."""
        if self._compiles:
            return ["-v", "-MD", "-MF", str(self._listing)]
        if self._links and not is_bundled:
            return ["-v", "-Wl,-t,-v"]
        return []

    def note(self, printed: str) -> None:
        """`printed` is what the command said with `flags`."""
        scripts.add_program(self._reads, self._command[0], self._search)
        if not (self._compiles or self._links):
            return
        # A compiler indents each command that it runs, and each folder that it searches.
        lines = [line[1:] for line in printed.splitlines() if line.startswith(" ")]
        # GCC's collect2 does not indent the linker's.
        ran = [*lines, *(line for line in printed.splitlines() if line.startswith("/"))]
        inner = [_words(line) for line in ran if re.search(" [-@]", line)]
        for program in (words[0] for words in inner if words):
            for name in (program, os.path.basename(program)):
                scripts.add_program(self._reads, name, self._search)
        words = list(self._expanded([*self._command[1:], *(w for own in inner for w in own[1:])]))
        for word in words:
            for name in {
                word,
                word.partition("=")[2],
                re.sub(r"^(-T|-include|-imacros)", "", word),
            }:
                self._add_if_file(name)
        if self._compiles:
            searched = [line for line in lines if os.path.isdir(os.path.join(self._folder, line))]
            missing = re.findall(r'(?m)^[^ ].* "(.+)"$', printed)
            forced = _values(words, ("-include",))
            self._add_headers([*_values(words, _INCLUDE_FLAGS), *searched, *missing], forced)
        else:
            self._add_libraries(words, printed)

    def _expanded(self, words: Iterable[str], depth: int = 0) -> Iterator[str]:
        for word in words:
            for part in word.split(",")[1:] if re.match(r"-W[lpa],", word) else [word]:
                if part.startswith("@") and depth < 8 and self._add_if_file(part[1:]):
                    yield from self._expanded(_words(_text(self._absolute(part[1:]))), depth + 1)
                else:
                    yield part

    def _add_headers(self, searched: Iterable[str], forced: set[str]) -> None:
        try:
            listed = depfile.prerequisites(os.fsdecode(self._listing.read_bytes()))
        except OSError:  # if it failed, so does the build
            self._reads.unrepeatable.add("its C compiler does not list the headers that it reads")
            return
        headers = [self._absolute(name) for name in listed]
        folders = {self._absolute(name) for name in searched}
        # GCC resolves the links in a system header's path, and a link may come to point elsewhere.
        spelt = folders | set(map(os.path.realpath, folders))
        names = {h[len(f) + 1 :] for h in headers for f in spelt if h.startswith(f + "/")}
        texts = []
        for header in headers:
            self._add(header)
            if header in self._reads.paths:
                texts.append(text := _text(header, None))
                names.update(re.findall(r'__has_include\w*\s*\(\s*["<]([^">\n]+)', text))
                for name in re.findall(r'(?:include\s*|__has_include\s*\(\s*)"([^"\n]+)', text):
                    self._add(self._absolute(os.path.join(os.path.dirname(header), name)))
        # GCC takes a precompiled header in place of its source, and then lists neither.
        # No code may come before one, so only the source and the headers that it starts with count.
        first = headers[:_LEADING_FILES]
        wanted = forced.union(*(_INCLUDE.findall(_text(file)) for file in first))
        for folder in {self._folder, *folders, *map(os.path.dirname, first)}:
            for name in wanted:
                self._add_precompiled(self._absolute(os.path.join(folder, f"{name}.gch")))
        # What the assembler includes is in no listing.
        texts += [_text(header, None) for header in headers if is_inside(header, self._work)]
        if any(re.search(r"\.inc(bin|lude)\b", text) for text in texts):
            for name in _strings([*texts, *self._command]):
                for folder in (self._folder, *folders):
                    self._add_if_file(os.path.join(folder, name))
        # A header that appears in an earlier folder would be found first.
        for folder in folders:
            for name in names:
                self._add(self._absolute(f"{folder}/{name}"))

    def _add_precompiled(self, path: str) -> None:
        """It may be a folder of them."""
        self._add(path)
        if path in self._reads.paths and os.path.isdir(path):
            self._reads.listings.add(path)
            for name in os.listdir(path):
                self._add(f"{path}/{name}")

    def _add_libraries(self, words: Sequence[str], printed: str) -> None:
        for line in printed.splitlines():
            # Some linkers add an archive's member, or the flag that found it.
            for name in {line, *re.split(r" ?[()]", line)}:
                self._add_if_file(name)
        for folder in _values(words, ("-L", "--library-path=")):
            for name in _values(words, ("-l", "--library=")):
                endings = (".so", ".a", ".dylib", ".tbd", ".dll.a", ".dll", ".lib")
                files = [f"{start}{name}{end}" for start in ("lib", "") for end in endings]
                for file in [name[1:]] if name.startswith(":") else files:
                    self._add_library(self._absolute(f"{folder}/{file}"))
        for word in words:
            self._add_library(self._absolute(word), if_there=True)

    def _add_library(self, path: str, if_there: bool = False) -> None:
        """A linker's script, or a thin archive, stands for the files that it names."""
        if not if_there:
            self._add(path)
        if not os.path.isfile(path) or (text := _text(path)).startswith("\x7fELF"):
            return
        if re.search(r"^!<thin>|\b(GROUP|INPUT) *\(", text):
            beside = os.path.dirname(os.path.realpath(path))
            for name in re.findall(r"[\w./+-]+", text):
                self._add_if_file(os.path.join(beside, name.rstrip("/")))
                self._add_if_file(name)

    def _add_if_file(self, name: str) -> bool:
        is_file = os.path.isfile(os.path.join(self._folder, name))
        if is_file:
            self._add(self._absolute(name))
        return is_file

    def _add(self, path: str) -> None:
        if is_inside(path, self._work) and os.path.islink(path):
            path = self._absolute(os.readlink(path))
        if not is_inside(path, self._work):
            self._reads.add_path(path)

    def _absolute(self, name: str) -> str:
        return tidy(os.path.join(self._folder, name))


def _values(words: Sequence[str], flags: Sequence[str]) -> set[str]:
    """Of flags that have theirs attached, or in the next word."""
    pairs = zip(words, [*words[1:], ""], strict=True)
    return {w[len(flag) :] or after for w, after in pairs for flag in flags if w.startswith(flag)}


def _strings(texts: Iterable[str]) -> set[str]:
    """Whatever is between two quotes, since a macro may put a name into another string."""
    return {name for text in texts for name in re.findall(r'"([^"\\\n]+)(?=\\?")', text)}


def _words(line: str) -> list[str]:
    with suppress(ValueError):
        return shlex.split(line)
    return line.split()


def _text(path: str, limit: int | None = _TEXT_BYTES) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read(limit)).replace("\0", " ")
    return ""
