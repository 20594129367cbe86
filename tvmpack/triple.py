"""Target triples, in one canonical form."""

from __future__ import annotations

import platform
import re
from dataclasses import dataclass, field

Version = tuple[int, ...]

_ARCHITECTURES = {
    "x86_64|amd64": "x86_64",
    "aarch64|arm64": "aarch64",
    "arm|armhf|(arm|thumb)v7[al]?|armv8l": "arm",
    "riscv64(gc)?": "riscv64",
}
_SUPPORTED = {
    ("linux", "gnu"): ("x86_64", "aarch64", "arm", "riscv64"),
    ("linux", "musl"): ("x86_64", "aarch64", "arm", "riscv64"),
    ("linux", "android"): ("x86_64", "aarch64"),
    ("macos", ""): ("x86_64", "aarch64"),
    ("windows", "gnu"): ("x86_64",),
}


@dataclass(frozen=True)
class Triple:
    architecture: str  # "arm" is ARMv7 with hard floats
    abi: str = "gnu"
    system: str = "linux"
    android_api: int = field(default=24, compare=False)

    @property
    def uses_glibc(self) -> bool:
        return (self.system, self.abi) == ("linux", "gnu")

    @property
    def gnu_name(self) -> str:
        """As cross compilers' names begin."""
        if self.system != "linux":
            system = "apple-darwin" if self.system == "macos" else "w64-mingw32"
            return f"{self.architecture}-{system}"
        api = self.android_api if self.abi == "android" else ""
        return f"{self.architecture}-linux-{self.abi}{api}" + "eabihf" * (
            self.architecture == "arm"
        )

    def __str__(self) -> str:
        # Always four parts on Linux: LLVM misreads the ABI of some triples that have three.
        if self.system == "macos":
            return f"{self.architecture.replace('aarch64', 'arm64')}-apple-macosx11.0.0"
        if self.system == "windows":
            return f"{self.architecture}-pc-windows-{self.abi}"
        if self.architecture == "arm":
            return f"armv7a-unknown-linux-{self.abi}eabihf"
        return f"{self.architecture}-unknown-linux-{self.abi}"

    @staticmethod
    def parse(text: str) -> Triple:
        """Raises ValueError, with the reason, for a triple that cannot be built for."""
        first, _, rest = text.lower().partition("-")
        found = [name for spelt, name in _ARCHITECTURES.items() if re.fullmatch(spelt, first)]
        if not found:
            raise ValueError(f'the architecture "{first}" is not supported')
        architecture = found[0]
        if re.search("darwin|macos", rest):
            system, abi = "macos", ""
        elif re.search("windows|mingw", rest):
            if "msvc" in rest:
                raise ValueError("Windows needs the gnu ABI, whose DLLs MSVC can use too")
            system, abi = "windows", "gnu"
        elif "linux" in rest.split("-"):
            system = "linux"
            abi = re.sub(r"(?<=android)\d+", "", rest.partition("linux")[2].strip("-")) or "gnu"
            if architecture == "arm" and not abi.endswith("eabihf"):
                raise ValueError("32-bit Arm needs the hard-float ABI, gnueabihf or musleabihf")
            abi = abi.removesuffix("eabihf") if architecture == "arm" else abi
        else:
            raise ValueError("the system must be Linux, Android, macOS or Windows")
        if architecture not in _SUPPORTED.get((system, abi), ()):
            raise ValueError(f"{architecture} is not supported with {abi or system}")
        api = re.search(r"android(\d{1,4})$", rest)
        return Triple(architecture, abi, system, int(api[1]) if api else Triple.android_api)

    @staticmethod
    def supported() -> list[Triple]:
        return [
            Triple(a, abi, system) for (system, abi), names in _SUPPORTED.items() for a in names
        ]

    @staticmethod
    def host() -> Triple:
        abi = "gnu" if platform.libc_ver()[0] == "glibc" else "musl"
        return Triple.parse(f"{platform.machine()}-{platform.system()}-{abi}")


def parse_version(text: str) -> Version:
    return tuple(map(int, text.split(".")))


def version_text(version: Version) -> str:
    return ".".join(map(str, version))
