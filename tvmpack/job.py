"""One target of a recipe, fully resolved: all that the compiler and the linker need."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tvmpack.triple import Triple, Version


@dataclass(frozen=True)
class OnnxSource:
    path: Path


@dataclass(frozen=True)
class TorchSource:
    """A torch.export program."""

    path: Path


@dataclass(frozen=True)
class HubSource:
    """An ONNX file on the Hugging Face hub."""

    repo: str
    file: str
    revision: str | None


@dataclass(frozen=True)
class PythonSource:
    path: Path
    callable: str
    args: tuple[tuple[str, Any], ...] = field(hash=False)  # values may be lists


Source = OnnxSource | TorchSource | HubSource | PythonSource


def model_source(path: Path) -> OnnxSource | TorchSource:
    return TorchSource(path) if path.suffix.lower() == ".pt2" else OnnxSource(path)


@dataclass(frozen=True)
class EntrySpec:
    name: str
    function: str
    source: Source
    # Each axis is a size, a dimension's name, or None to leave it as the model has it.
    inputs: tuple[tuple[str, tuple[int | str | None, ...]], ...] = ()
    dims: tuple[tuple[str, tuple[int, int]], ...] = ()
    precision: str = "exact"
    # The recipe's line for "source", "inputs.NAME" and "dims.NAME", for messages.
    places: dict[str, str] = field(default_factory=dict, compare=False)
    on_gpu: bool = False
    has_offloads: bool = False  # the front end then lists the model's operators
    # To find a wrong call: only the rule with this label keeps its operators. "" is no rule's.
    only_rule: str | None = None

    @property
    def where(self) -> str:
        return self.places.get("source", "")


@dataclass(frozen=True)
class CpuTarget:
    triple: Triple
    cpus: tuple[str, ...]  # one for each level of code; "native" is the build machine's
    features: tuple[str, ...] = ()  # LLVM's, each with + or -
    where: str = field(default="", compare=False)
    glibc: Version | None = None  # the oldest that the library must load with


@dataclass(frozen=True)
class GpuTarget:
    architectures: tuple[int, ...]  # 90 for sm_90; none for OpenCL
    libraries: tuple[str, ...] = ()  # the vendor's, which get the operators that they have
    cuda_graph: bool = False
    where: str = field(default="", compare=False)
    kind: Literal["cuda", "opencl"] = "cuda"


@dataclass(frozen=True)
class Toolchain:
    """How to compile and link C. Without `cc` or `env_script` it is the bundled compiler."""

    name: str = "zig"
    cc: tuple[str, ...] = ()
    cxx: tuple[str, ...] = ()
    sysroot: Path | None = None
    cflags: tuple[str, ...] = ()
    ldflags: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    env_script: Path | None = None  # its name may have wildcards
    runner: tuple[str, ...] = ()  # the command prefix that runs a program of the target
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class Snippet:
    """C with placeholders, from the recipe."""

    label: str  # names it in messages, the C compiler's among them
    text: str
    success: str | None = None  # the value that it must give, if it gives a status
    where: str = field(default="", compare=False)


# An axis is a size, a name, "name..." for any number of axes, or None for any size.
ShapePattern = tuple[int | str | None, ...]


@dataclass(frozen=True)
class Rule:
    chain: tuple[str, ...]  # operators, as the recipe spells them
    call: Snippet
    dtypes: tuple[tuple[str, tuple[str, ...]], ...] = ()  # by tensor; "" stands for the others
    ranks: tuple[tuple[str, tuple[int, ...]], ...] = ()  # likewise
    shapes: tuple[tuple[str, ShapePattern], ...] = ()
    attrs: tuple[tuple[str, Any], ...] = field(default=(), hash=False)
    constants: tuple[str, ...] = ()
    broadcast: bool = False
    workspace: str = "0"
    capture: bool = False
    places: dict[str, str] = field(default_factory=dict, compare=False)  # each key's line

    @property
    def label(self) -> str:
        return self.call.label


@dataclass(frozen=True)
class VendorFile:
    path: Path
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class VendorLibrary:
    path: Path | None  # None for one that the linker finds by `name`
    name: str  # for a shared one with a path, that by which a loader asks for it
    shipped: bool  # whether it is copied into the bundle
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class PluginSource:
    path: Path | None  # None for an entry point
    name: str
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class Offload:
    name: str
    on_device: bool  # whether its pointers point into a GPU's memory
    rules: tuple[Rule, ...]
    plugin: PluginSource | None
    headers: tuple[Snippet, ...]
    include_dirs: tuple[Path, ...]
    cflags: tuple[str, ...]
    nvcc_flags: tuple[str, ...]
    sources: tuple[VendorFile, ...]
    libraries: tuple[VendorLibrary, ...]
    context: Snippet  # a C type
    init: Snippet | None
    shutdown: Snippet | None
    capture: bool
    optional: bool
    where: str = field(default="", compare=False)

    @property
    def plugin_label(self) -> str:
        return f"{self.name}.plugin"

    @property
    def places(self) -> dict[str, str]:
        """The recipe's line for each label."""
        snippets = [*(rule.call for rule in self.rules), self.init, self.shutdown, self.context]
        found = {snippet.label: snippet.where for snippet in [*snippets, *self.headers] if snippet}
        return found | ({self.plugin_label: self.plugin.where} if self.plugin else {})


# Those that a library might well be named after. Every header of glibc includes features.h.
_SYSTEM_HEADERS = (
    "complex", "error", "features", "limits", "link", "locale", "math", "memory", "poll", "regex",
    "sched", "search", "signal", "string", "strings", "threads", "time",
)  # fmt: skip


@dataclass(frozen=True)
class Files:
    """The names of a bundle's parts."""

    library: str
    header: str
    params: str
    graphs: tuple[tuple[str, str], ...]  # entry, file
    plan: str
    cmake: str
    pkg_config: str
    import_library: str | None = None  # of a DLL
    vendor_libraries: tuple[str, ...] = ()

    @property
    def all(self) -> list[str]:
        graphs = [file for _, file in self.graphs]
        imports = [self.import_library] if self.import_library else []
        libraries = [self.library, *imports, *self.vendor_libraries]
        for_tools = [self.plan, self.cmake, self.pkg_config, "manifest.json"]
        return [*libraries, self.header, self.params, *graphs, *for_tools]

    def header_warning(self) -> str:
        if self.header not in (f"{name}.h" for name in _SYSTEM_HEADERS):
            return ""
        return (
            f"with the bundle's folder in -I, its header would hide the C library's "
            f'<{self.header}>. Change "name", or "header" in "files".'
        )


@dataclass(frozen=True)
class Job:
    name: str  # of the library, and the prefix of its C API
    target_name: str
    target: CpuTarget
    toolchain: Toolchain
    opt_level: int
    entries: tuple[EntrySpec, ...]
    files: Files
    folder: Path  # the recipe's, where relative paths in flags start
    out: Path  # the bundle
    static: bool = False
    gpu: GpuTarget | None = None  # with it, `target` is the host
    offloads: tuple[Offload, ...] = ()
    tuning: Path | None = None  # the file of records, which need not exist yet
