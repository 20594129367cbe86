"""Load an offload's plugin, and show it operators and regions in the types of `tvmpack.offload`."""

from __future__ import annotations

import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from tvmpack import offload
from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.steps import Operator
from tvmpack.compiler.offload.code import Frame, Written
from tvmpack.dims import Poly
from tvmpack.dtypes import DTYPES, itemsize
from tvmpack.emit import offload_source
from tvmpack.errors import InputError, suggest
from tvmpack.job import PluginSource


class LoadedPlugin:
    def __init__(self, source: PluginSource, label: str) -> None:
        self._source, self._label = source, label
        with self._reporting():
            self._plugin: offload.Plugin = self._find()()
        for method in ("accepts", "source"):
            if not callable(getattr(self._plugin, method, None)):
                raise self._error(f'has no method "{method}"', "See tvmpack.offload.Plugin.")

    def accepts(self, operator: Operator) -> bool:
        """Raises Decline."""
        frame = Frame(list(dict.fromkeys(filter(None, operator.inputs))), operator.outputs)
        with self._reporting(offload.Decline):
            answer: object = self._plugin.accepts(_shown_operator(frame, operator))
        if isinstance(answer, str):
            raise self._error('returned text from "accepts"', "To give a reason, raise Decline.")
        return bool(answer)

    def write(self, frame: Frame, operators: Sequence[Operator]) -> Written:
        region = offload.Region(
            tuple(_shown_operator(frame, operator) for operator in operators),
            tuple(_shown_tensor(frame, buffer) for buffer in frame.inputs),
            tuple(_shown_tensor(frame, buffer) for buffer in frame.outputs),
        )
        with self._reporting():
            made: object = self._plugin.source(region)
        code = offload.Code(made) if isinstance(made, str) else made
        if not isinstance(code, offload.Code) or not isinstance(code.body, str):
            problem = f'returned a {type(made).__name__} from "source"'
            raise self._error(problem, "Return C as text, or a tvmpack.offload.Code.")
        words = set(re.findall(r"\w+", code.body))
        for output in region.outputs:
            if output.pointer not in words:
                problem = f"wrote C that leaves out the region's output {output.pointer}"
                raise self._error(problem, "It must write each of region.outputs.")
        for name in [*frame.variables, region.workspace] if frame.in_buffers else ():
            if name in words and f"{name}_offset" not in words:
                problem = f"wrote C that uses the cl_mem {name} without its offset"
                raise self._error(problem, "Other tensors share the buffer: pass its byte_offset.")
        # They share no memory, since the plugin may run its operators in any way.
        used = [buffer for buffer, pointer in frame.temporaries.items() if pointer in words]
        definitions = code.definitions and offload_source.marked(self._label, code.definitions)
        return Written(
            offload_source.marked(self._label, f"{{ {code.body}\n}}"),
            definitions,
            {buffer: slot for slot, buffer in enumerate(used)},
            [buffer.size * itemsize(buffer.dtype) for buffer in used],
            frame.bytes_of(str(code.workspace), self._source.where),
        )

    def _find(self) -> Any:
        path, name = self._source.path, self._source.name
        if path is None:
            installed = metadata.entry_points(group=offload.ENTRY_POINTS)
            if name not in installed.names:
                remedy = suggest(name, sorted(installed.names), "installed plugins")
                raise self._error("is not installed", f"{remedy} A file is written file.py:Class.")
            return installed[name].load()
        spec = importlib.util.spec_from_file_location(f"tvmpack_plugin_{len(sys.modules)}", path)
        if spec is None or spec.loader is None:
            raise self._error(f"is in {path}, which is not a Python file", "End its name in .py.")
        # Compiled files are told apart by whole seconds, so a quick edit could be missed.
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(path.parent))
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if not hasattr(module, name):
            classes = [n for n, value in vars(module).items() if isinstance(value, type)]
            raise self._error(f"is not in {path}", suggest(name, classes, "classes there"))
        return getattr(module, name)

    def _error(self, problem: str, remedy: str = "", detail: str = "") -> InputError:
        message = f'the plugin "{self._source.name}" {problem}'
        return InputError(message, where=self._source.where, detail=detail, remedy=remedy)

    @contextmanager
    def _reporting(self, *passed: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, (InputError, *passed)):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            own = [f for f in frames if Path(f.filename) == self._source.path] or frames
            place = f"{own[-1].filename}:{own[-1].lineno}   {own[-1].line}"
            problem = f"raised {type(error).__name__}: {str(error).strip()[-600:]}"
            raise self._error(problem, detail=place) from error


def _shown_tensor(frame: Frame, buffer: Buffer) -> offload.Tensor:
    value = None if buffer.data is None else buffer.data.view()
    if value is not None:
        value.flags.writeable = False
    return offload.Tensor(
        frame.pointer(buffer),
        buffer.dtype,
        DTYPES[buffer.dtype].c_type,
        tuple(map(frame.size, buffer.shape)),
        frame.size(buffer.size),
        value,
        f"{frame.pointer(buffer)}_offset" if frame.in_buffers else None,
    )


def _shown_operator(frame: Frame, operator: Operator) -> offload.Operator:
    def shown(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(shown, value))
        return frame.size(value) if isinstance(value, Poly) else value

    return offload.Operator(
        operator.name,
        "bias_add" if operator.bias_stage else operator.kind,
        tuple(_shown_tensor(frame, buffer) if buffer else None for buffer in operator.inputs),
        tuple(_shown_tensor(frame, buffer) for buffer in operator.outputs),
        {name: shown(value) for name, value in operator.attrs.items()},
    )
