"""The keys of a recipe and the values that they take. Editors get a JSON Schema from this too."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from tvmpack.dims import MAX_DIM
from tvmpack.errors import suggest
from tvmpack.recipe.document import Document, Key
from tvmpack.recipe.flags import compiler_flags, shell_words


def _whole(value: Any) -> int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,30}\s*", value):
        return int(value)
    return value if type(value) is int else None


def _axis(value: Any) -> int | str | None:
    size = _whole(value)
    if size == -1 or str(value).lower() in ("?", "none", "null", "~"):
        return None
    if size is not None and 0 <= size <= MAX_DIM:
        return size
    if size is None and isinstance(value, str) and re.fullmatch(r"[^\W\d][\w.:/+ -]*", value):
        return value
    raise ValueError(f"an axis must be a size, a dimension's name or -1, not {value!r}")


def _axes(text: str) -> list[str]:
    """Names may hold an x or a space, so those part axes only where that is plain."""
    text = " ".join(text.strip().strip("()[]").split()).rstrip(",")
    crosses = r"[×*]| x |(?<=[0-9?]) ?x|x ?(?=[0-9?-])|(?<=[0-9])X(?=[0-9])|(?<=[A-Z])x(?=[A-Z])"
    parts = re.split("," if "," in text else crosses, text) if text else []
    if len(parts) == 1 and "," not in text:
        parts = re.split(r"(?<=[\w?]) (?=(?:[0-9]+|\?|-1)(?: |$))", text)
    return [part.strip() for part in parts]


def _shape(value: Any) -> Any:
    # YAML takes [1x3x224] for a list of one.
    if isinstance(value, list) and len(value) == 1 and re.match(r"-?[1-9]", str(value[0])):
        value = value[0] if isinstance(value[0], str) else value
    value = _axes(value) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise ValueError("it must be a list of axes, such as [batch, 3, 224, 224]")
    return [_axis(axis) for axis in value]


def _range(value: Any) -> Any:
    size = _whole(value)
    span = re.fullmatch(r"\s*([0-9]{1,30})\s*\.\.\s*([0-9]{1,30})\s*", str(value))
    if size == -1 or value in (None, "?"):
        return (0, MAX_DIM)
    if size is None and span is None:
        raise ValueError(f"it must be a number, or a range such as 1..32, not {value!r}")
    low, high = (int(span[1]), int(span[2])) if span else (size or 0, size or 0)
    if not 0 <= low <= high <= MAX_DIM:
        raise ValueError(f"it must lie between 0 and {MAX_DIM}, with the smaller end first")
    return (low, high)


def _words(value: Any) -> Any:
    return shell_words(value) if isinstance(value, str) else value


def _names(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if type(value) in (int, float) else value


def _status(value: Any) -> Any:
    words = {"yes": True, "on": True, "no": False, "off": False}
    return value if isinstance(value, bool) else words.get(str(value), str(value))


def _number(value: Any) -> Any:
    return str(value) if _whole(value) is None else _whole(value)


def _variables(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    for name in value:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f'"{name}" cannot name an environment variable')
    words = {True: "true", False: "false", None: ""}
    return {k: words[v] if v is None or isinstance(v, bool) else v for k, v in value.items()}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _by_tensor(value: Any) -> Any:
    """What is not given for each tensor holds for all of them."""
    given = value if isinstance(value, dict) else {"": value}
    return {tensor: _listed(_names(allowed)) for tensor, allowed in given.items()}


def _pattern(value: Any) -> Any:
    if not isinstance(value, list):
        raise ValueError("it must be a list of axes, such as [m, 64]")
    spans = [axis for axis in value if isinstance(axis, str) and axis.endswith("...")]
    if len(spans) > 1:
        raise ValueError('only one of its axes may end in "..."')
    axes = [axis if axis in spans else _axis(axis) for axis in value]
    for axis in axes:
        if isinstance(axis, str) and not re.fullmatch(r"([A-Za-z_]\w*)?(\.\.\.)?", axis, re.ASCII):
            raise ValueError(f'"{axis}" cannot name an axis')
    return axes


def _json(*types: str, **more: Any) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types), **more})


Shape = Annotated[
    list[int | str | None],
    BeforeValidator(_shape),
    _json("array", "string", items={"type": ["integer", "string", "null"]}),
]
Range = Annotated[tuple[int, int], BeforeValidator(_range), _json("integer", "string", "null")]
_TEXTS = _json("array", "string", items={"type": "string"})
Words = Annotated[list[str], BeforeValidator(_words), _TEXTS]
Flags = Annotated[list[str], BeforeValidator(compiler_flags), _TEXTS]
Names = Annotated[list[str], BeforeValidator(_names), _TEXTS]
Precision = Literal["exact", "tf32", "bf16", "fp16"]
OptLevel = Annotated[Literal[0, 1, 2, 3], BeforeValidator(_number)]
Variables = Annotated[dict[str, str], BeforeValidator(_variables)]
Glibc = Annotated[str | None, _json("string", "number")]
LibraryKind = Literal["shared", "static"]
TargetText = Annotated[Any, _json("string", "object")]
Paths = Annotated[list[str], BeforeValidator(_listed), _TEXTS]
Pattern = Annotated[list[int | str | None], BeforeValidator(_pattern)]
_BY_TENSOR = BeforeValidator(_by_tensor), _json("array", "string", "integer", "object")
Status = Annotated[
    bool | str,
    BeforeValidator(_status),
    _json("boolean", "string", "integer"),
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        json_schema_extra={"patternProperties": {"^x-": {}}},
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """A key with nothing after it counts as absent; an unknown one is named with its twin."""
        if not isinstance(data, dict):
            return {} if data is None else data
        for key in data:
            if key not in cls.model_fields and not key.startswith("x-"):
                remedy = suggest(key, cls.model_fields, "keys")
                raise PydanticCustomError("unknown_key", "", {"key": key, "remedy": remedy})
        return {k: v for k, v in data.items() if v is not None and not k.startswith("x-")}


class Variant(Section):
    model: str | None = Field(
        default=None, description="An ONNX file, or hf://owner/repo[@revision]/path."
    )
    revision: str | None = Field(
        default=None, description="The branch, tag or commit of an hf:// model."
    )
    python: str | None = Field(
        default=None, description="file.py:callable, giving TE, TIR or Relax."
    )
    args: dict[str, Any] = Field(default={}, description="The callable's keyword arguments.")
    inputs: dict[str, Shape] = Field(default={}, description="Shapes that the model leaves open.")
    dims: dict[str, Range] = Field(default={}, description="A number fixes one; 1..32 bounds it.")
    precision: Precision | None = Field(
        default=None, description="The least precision that is allowed."
    )


class Function(Variant):
    variants: dict[str, Variant] = Field(
        default={}, description="Entries that override these settings."
    )


class Target(Section):
    target: TargetText = Field(
        default=None,
        description='A TVM target, such as "llvm -mcpu=native", unless the toolchain has one.',
    )
    target_host: TargetText = Field(default=None, description="The target of the host code.")
    cpus: Names = Field(
        default=[], description="Compile for each; the library chooses when it opens."
    )
    archs: Names = Field(default=[], description="GPUs to compile for, such as [sm_80, sm_90].")
    cuda_graph: bool = Field(default=False, description="Replay each entry as a CUDA graph.")
    toolchain: str | None = Field(
        default=None, description="A key of toolchains, a preset or a file."
    )
    offload: Names = Field(default=[], description="Keys of offloads, the preferred one first.")
    glibc: Glibc = Field(default=None, description="The oldest glibc to run on, such as 2.28.")
    library: LibraryKind | None = Field(default=None, description="By default the recipe's.")
    opt_level: OptLevel = Field(default=3, description="0 keeps operators apart.")
    precision: Precision = Field(
        default="exact", description="The least precision that is allowed."
    )

    tuning: str | None = Field(default=None, min_length=1, description="By default the recipe's.")


class Toolchain(Section):
    description: str = Field(default="", description='What "tvmpack toolchains" shows.')
    extends: str | None = Field(
        default=None, description="A key of toolchains, a preset or a file."
    )
    target: TargetText = Field(default=None, description="The default of targets that use it.")
    glibc: Glibc = Field(default=None, description="The default of targets that use it.")
    cc: Words = Field(
        default=[], description="The C compiler's command; by default the bundled one."
    )
    cxx: Words = Field(default=[], description="The C++ compiler's command.")
    sysroot: str | None = Field(
        default=None, description="The root of the target's headers and libraries."
    )
    cflags: Flags = Field(default=[], description="More flags for compiling.")
    ldflags: Flags = Field(default=[], description="More flags for linking.")
    env: Variables = Field(default={}, description="Environment variables for the compiler.")
    env_script: str | None = Field(
        default=None, description="An SDK's script that sets CC, such as environment-setup-*."
    )
    runner: Words = Field(default=[], description="The command that runs the target's programs.")


class Call(Section):
    call: str = Field(min_length=1, description="C, with placeholders such as {in0}.")
    status: Status = Field(
        default=False,
        description="true if it gives 0 for success, or else the value that it gives.",
    )


class Rule(Call):
    match: Names = Field(min_length=1, description="An operator, or a chain of them.")
    name: str | None = Field(default=None, description="For reports; by default from the match.")
    dtypes: Annotated[dict[str, list[str]], _BY_TENSOR[0], _BY_TENSOR[1]] = Field(
        default={}, description="The types of all its tensors, or of each by name."
    )
    ranks: Annotated[dict[str, list[int]], _BY_TENSOR[0], _BY_TENSOR[1]] = Field(
        default={}, description="The ranks of its first input and its outputs, or of each by name."
    )
    shapes: dict[str, Pattern] = Field(default={}, description="Such as {in0: [m, k]}.")
    attrs: dict[str, Any] = Field(default={}, description="The values that attributes must have.")
    constants: Names = Field(default=[], description="Inputs that must be weights.")
    broadcast: bool = Field(default=False, description="The call broadcasts its inputs.")
    workspace: Annotated[str, _json("string", "integer")] = Field(
        default="0", description="The bytes at {workspace}, such as 4 * {out0.size}."
    )
    capture: bool | None = Field(default=None, description="By default the offload's.")


class VendorParts(Section):
    headers: Paths = Field(default=[], description="Included before the calls.")
    include_dirs: Paths = Field(default=[], description="Where the headers are.")
    sources: Paths = Field(default=[], description=".c, .cc or .cu files to compile in.")
    libraries: Paths = Field(default=[], description="Files; shared ones go into the bundle.")
    device_libraries: Paths = Field(
        default=[], description="Shared ones that the device has: files, or names as for -l."
    )
    cflags: Flags = Field(default=[], description="More flags for the calls, .c and .cc files.")
    nvcc_flags: Flags = Field(default=[], description="More flags for .cu files.")


def _as_call(value: Any) -> Any:
    return {"call": value} if isinstance(value, str) else value


Hook = Annotated[Call | None, BeforeValidator(_as_call), _json("string", "object")]


class Offload(VendorParts):
    memory: Literal["host", "device"] = Field(default="host", description="Where pointers point.")
    rules: list[Rule] = Field(default=[], description="The longest match wins, then the first.")
    plugin: str | None = Field(default=None, description="file.py:Class, or an entry point.")
    context: str = Field(default="void *", description="The C type of {context}.")
    init: Hook = Field(default=None, description="C that runs when a handle opens.")
    shutdown: str | None = Field(default=None, description="C that runs when it closes.")
    capture: bool = Field(default=False, description="A CUDA graph may replay the calls' work.")
    optional: bool = Field(default=False, description="It may take no operator.")
    targets: dict[str, VendorParts] = Field(default={}, description="Other files for a target.")


class Files(Section):
    library: str | None = Field(default=None, description="By default as the system names them.")
    import_library: str = "{name}.lib"
    header: str = "{name}.h"
    params: str = "{name}.params"
    graph: str = "{entry}.graph.json"


class Recipe(Section):
    """A tvmpack recipe."""

    name: str | None = Field(
        default=None, description="A C identifier; by default from the file's name."
    )
    out: str = Field(default="dist", description="The folder for the bundles.")
    library: LibraryKind = Field(default="shared", description="static gives a .a file.")
    functions: dict[str, Function] = Field(min_length=1)
    targets: dict[str, Target] = Field(
        default={"native": Target(target="llvm -mcpu=native")},
        min_length=1,
        description="One bundle each.",
    )
    toolchains: dict[str, Toolchain] = {}
    offloads: dict[str, Offload] = Field(default={}, description="Vendors' libraries to call.")
    files: Files = Field(default=Files(), description="Other names for a bundle's parts.")
    tuning: str | None = Field(
        default=None, min_length=1, description='The file of records that "tvmpack tune" writes.'
    )


S = TypeVar("S", bound=Section)
_PROBLEMS = {
    "model_type": "it must be a mapping of keys to values",
    "dict_type": "it must be a mapping of keys to values",
    "string_type": "it must be text",
    "bool_parsing": "it must be true or false",
    "bool_type": "it must be true or false",
    "int_parsing": "it must be a whole number",
    "int_type": "it must be a whole number",
    "string_too_short": "it must not be empty",
    "list_type": "it must be a list",
    "too_short": "it must not be empty",
}


def validate(section: type[S], document: Document, data: Any, at: Key = ()) -> S:
    """`data` is the part of `document` at the key `at`."""
    try:
        return section.model_validate(data)
    except ValidationError as failure:
        error = failure.errors()[0]
    key, context = (*at, *error["loc"]), error.get("ctx", {})
    name = ".".join(str(part) for part in key if part != "")
    if error["type"] == "unknown_key":
        inside = f" in {name}" if name else ""
        message = f'unknown key "{context["key"]}"{inside}'
        remedy = "Put a space after the colon." if ":" in context["key"] else context["remedy"]
        raise document.error((*key, context["key"]), message, remedy)
    if error["type"] == "missing":
        remedy = "Add it, as in functions: {classify: {model: model.onnx}}."
        remedy = remedy if name == "functions" else "Add it."
        raise document.error(key, f'the key "{name}" is missing', remedy)
    if error["type"] == "literal_error":
        raise document.error(key, f"bad {name}: it must be {context['expected']}")
    problem = _PROBLEMS.get(error["type"]) or str(context.get("error", error["msg"]))
    raise document.error(key, f"bad {name or 'recipe'}: {problem}")
