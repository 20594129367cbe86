"""A bundle as a wheel, which brings its own copy of the loader and so needs only NumPy."""

from __future__ import annotations

import base64
import csv
import io
import keyword
import re
import stat
import sys
import time
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from tvmpack.errors import COPY_AGAIN, BundleError, InputError
from tvmpack.pack import loader_copy
from tvmpack.pack.bom import bill_of_materials
from tvmpack.pack.contents import DEFAULT_EPOCH, NOTICES, Contents, Member
from tvmpack.pack.notices import notices
from tvmpack.toolchain.audit import SYSTEM_LIBRARIES
from tvmpack.triple import Version, parse_version

_TEMPLATE = Path(__file__).with_name("package.py.in")
_BUNDLE_FOLDER = "_bundle"
# A wheel of one of these names would replace what it, or its builder, runs on.
_TAKEN = {"numpy", "ml_dtypes", "torch", "tvm", "tvm_ffi", "tvmpack", "pip"}
_USUAL_FEATURES = {"neon", "fp-armv8"}
_UNIX = 3


def file_name(contents: Contents) -> str:
    return f"{_stem(contents)}-py3-none-{platform_tag(contents)}.whl"


def platform_tag(contents: Contents) -> str:
    bundle, needs = contents.bundle, contents.report["needs"]
    triple = bundle.triple
    if bundle.is_static:
        remedy = 'Build it with "library: shared", or use --format tar.'
        message = f"{bundle.path} is a static library, which Python cannot load"
        raise InputError(message, remedy=remedy)
    if triple.abi == "android":
        message = f"{bundle.path} is for Android, where the Python loader does not run"
        raise InputError(message, remedy="Use --format tar.")
    if triple.system == "windows":
        return "win_amd64"
    if triple.system == "macos":
        major, minor = max(_version(needs["macos"]), (11, 0))
        # Since macOS 11, pip offers only whole versions.
        return f"macosx_{major + (minor > 0)}_0_{triple.architecture.replace('aarch64', 'arm64')}"
    machine = "armv7l" if triple.architecture == "arm" else triple.architecture
    if _beyond_libc(contents):
        return f"linux_{machine}"
    if triple.abi == "musl":
        return f"musllinux_1_2_{machine}"
    return "manylinux_{}_{}_{}".format(*max(_version(needs["glibc"]), (2, 17)), machine)


def notes(contents: Contents) -> list[str]:
    """What the device needs and a wheel's tag cannot say."""
    found = []
    if extra := _beyond_libc(contents):
        found.append(f"It needs {', '.join(extra)} on the device, so PyPI would refuse its tag.")
    levels = contents.report["needs"]["cpus"]
    if levels and all(set(level["features"]) - _USUAL_FEATURES for level in levels):
        found.append(
            f"It needs a CPU with {', '.join(levels[-1]['features'])}, or it will not load."
        )
    return found


def write(contents: Contents, file: BinaryIO) -> None:
    members = list(_members(contents))
    record = f"{_stem(contents)}.dist-info/RECORD"
    members.append(Member.of(record, _record(members, record)))
    date = time.gmtime(max(contents.time, DEFAULT_EPOCH))[:6]
    # Stored, because weights hardly shrink, and each zlib compresses to bytes of its own.
    with zipfile.ZipFile(file, "w", zipfile.ZIP_STORED) as archive:
        for member in members:
            info = zipfile.ZipInfo(member.name, date)
            info.create_system, info.external_attr = _UNIX, (stat.S_IFREG | member.mode) << 16
            info.file_size = member.identity.bytes
            with archive.open(info, "w") as stream:
                stream.writelines(member.chunks())


def _members(contents: Contents) -> Iterator[Member]:
    module, info = _module(contents), f"{_stem(contents)}.dist-info"
    yield Member.of(f"{module}/__init__.py", _package_text(contents).encode())
    for name, source in loader_copy.sources(f"{module}._tvmpack").items():
        yield Member.of(f"{module}/_tvmpack/{name}", source)
    folder = f"{module}/{_BUNDLE_FOLDER}/"
    for member in contents.members:
        yield replace(member, name=folder + member.name)
    bom = bill_of_materials(contents, folder)
    yield replace(bom, name=f"{info}/sboms/{bom.name}")
    yield replace(notices(contents), name=f"{info}/licenses/{NOTICES}")
    yield Member.of(f"{info}/METADATA", _metadata(contents).encode())
    lines = ["Wheel-Version: 1.0", "Generator: tvmpack", "Root-Is-Purelib: false"]
    lines.append(f"Tag: py3-none-{platform_tag(contents)}")
    yield Member.of(f"{info}/WHEEL", "".join(f"{line}\n" for line in lines).encode())


def _module(contents: Contents) -> str:
    module = re.sub(r"[-.]", "_", contents.name)
    problem = None
    if not (module.isidentifier() and module[0].isalnum() and module[-1].isalnum()):
        problem = "must begin with a letter, and end with a letter or a digit"
    elif keyword.iskeyword(module):
        problem = "is a keyword of Python"
    elif module.lower() in _TAKEN | sys.stdlib_module_names:
        problem = "belongs to another Python module"
    if problem:
        remedy = "Choose another with --name."
        raise InputError(f'the wheel\'s name "{contents.name}" {problem}', remedy=remedy)
    return module


def _stem(contents: Contents) -> str:
    return f"{re.sub('_+', '_', _module(contents)).lower()}-{contents.version}"


def _version(text: str | None) -> Version:
    """Its major and minor numbers."""
    try:
        return (*parse_version(text or "0"), 0)[:2]
    except ValueError:
        message = f'the manifest is damaged: "{text}" is no version'
        raise BundleError(message, remedy=COPY_AGAIN) from None


def _beyond_libc(contents: Contents) -> list[str]:
    if contents.bundle.triple.system != "linux":
        return []
    names = contents.report["needs"]["libraries"]
    return [name for name in names if not re.fullmatch(SYSTEM_LIBRARIES["linux"], name)]


def _signatures(contents: Contents) -> list[str]:
    def listed(tensors: list[dict[str, Any]]) -> str:
        return ", ".join(
            f"{t['name']}: {t['dtype']}[{', '.join(map(str, t['shape']))}]" for t in tensors
        )

    lines = [
        f"{name}({listed(entry['inputs'])}) -> {listed(entry['outputs'])}"
        for name, entry in contents.report["entries"].items()
    ]
    # Names come from models, and must not end the docstring that they go into.
    return [f"    {line.encode('unicode_escape').decode()}".replace('"', "'") for line in lines]


def _package_text(contents: Contents) -> str:
    entries = contents.report["entries"]
    values = {
        "signatures": "\n".join(_signatures(contents)),
        "folder": _BUNDLE_FOLDER,
        "functions": ascii(sorted({*entries, *(entry["function"] for entry in entries.values())})),
    }
    return re.sub(r"@(\w+)@", lambda match: values[match[1]], _TEMPLATE.read_text("utf-8"))


def _metadata(contents: Contents) -> str:
    entries = contents.report["entries"].values()
    dtypes = {tensor["dtype"] for e in entries for tensor in (*e["inputs"], *e["outputs"])}
    requirements = ["numpy>=2.1"] + ["ml-dtypes>=0.5"] * ("bfloat16" in dtypes)
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {contents.name}",
        f"Version: {contents.version}",
        f"Summary: Compiled by tvmpack for {contents.bundle.triple}",
        "Requires-Python: >=3.10",
        *(f"Requires-Dist: {requirement}" for requirement in requirements),
        "Description-Content-Type: text/markdown",
        "",
        f"After `import {_module(contents)}`, call its functions with NumPy arrays:",
        "",
        *_signatures(contents),
    ]
    return "".join(f"{line}\n" for line in lines)


def _record(members: list[Member], own_name: str) -> bytes:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for member in members:
        digest = base64.urlsafe_b64encode(bytes.fromhex(member.identity.sha256)).rstrip(b"=")
        rows.writerow([member.name, f"sha256={digest.decode()}", member.identity.bytes])
    rows.writerow([own_name, "", ""])
    return text.getvalue().encode()
