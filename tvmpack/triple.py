"""Target triples, in one canonical form."""

from __future__ import annotations

import platform
from dataclasses import dataclass

_ARCHITECTURES = {
    "x86_64": "x86_64",
    "amd64": "x86_64",
    "aarch64": "aarch64",
    "arm64": "aarch64",
}
_ABIS = ("gnu", "musl")


@dataclass(frozen=True)
class Triple:
    architecture: str
    abi: str = "gnu"

    def __str__(self) -> str:
        # Always four parts: LLVM misreads the ABI of some triples that have three.
        return f"{self.architecture}-unknown-linux-{self.abi}"

    @staticmethod
    def parse(text: str) -> Triple:
        """Raises ValueError, with the reason, for a triple that cannot be built for."""
        architecture, *rest = text.lower().split("-")
        if architecture not in _ARCHITECTURES:
            raise ValueError(f'the architecture "{architecture}" is not supported')
        if "linux" not in rest:
            raise ValueError("only Linux is supported")
        abi = "-".join(rest[rest.index("linux") + 1 :]) or "gnu"
        if abi not in _ABIS:
            raise ValueError(f'the ABI "{abi}" is not supported')
        return Triple(_ARCHITECTURES[architecture], abi)

    @staticmethod
    def host() -> Triple:
        abi = "gnu" if platform.libc_ver()[0] == "glibc" else "musl"
        return Triple.parse(f"{platform.machine()}-{platform.system()}-{abi}")
