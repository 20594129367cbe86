"""Have PyTorch's exporter write a program as ONNX, keeping the names that its author knows."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from tvmpack.errors import CompileError
from tvmpack.model_files import torch_file
from tvmpack.model_files.torch_file import Archive
from tvmpack.model_files.torch_loading import load, refusal, root_cause


@dataclass(frozen=True)
class Translation:
    path: Path
    operators: dict[str, str]  # PyTorch's, for each ONNX node
    assertions: list[str]  # on the inputs' sizes, which the exporter leaves out


def translate(source: Path, path: Path, where: str) -> Translation:
    archive = torch_file.read(source, where)
    program = load(archive, where)
    torch = import_module("torch")

    assertions = _assertions(program, archive)
    try:
        result: Any = torch.onnx.export(program, dynamo=True, verbose=False)
    except Exception as error:  # PyTorch raises from several unrelated hierarchies
        if missing := _without_translation(program):
            raise refusal(archive, where, missing) from None
        raise CompileError(
            f"PyTorch cannot translate {source.name} to ONNX",
            where=where,
            detail=root_cause(error),
            remedy="Rewrite that part of the module, or export only the part before it.",
        ) from None
    _refuse_mutation(result.exported_program, archive, where)
    operators = _name_nodes(result.model)
    _name_outputs(result.model.graph, program, archive)
    result.save(path, external_data=True)
    return Translation(path, operators, assertions)


def _assertions(program: Any, archive: Archive) -> list[str]:
    tests = [n.args[0] for n in program.graph.nodes if str(n.target).startswith("aten._assert_sca")]
    values = [test.meta.get("val") for test in tests if hasattr(test, "meta")]
    conditions = [value.node.expr for value in values if hasattr(value, "node")]
    return [str(c) for c in conditions if all(str(s) in archive.symbols for s in c.free_symbols)]


def _without_translation(program: Any) -> dict[str, list[str]]:
    """The exporter stops at the first. Its private functions can find them all."""
    found: dict[str, list[str]] = {}
    try:
        _core, _dispatching, _registration = (
            import_module(f"torch.onnx._internal.exporter.{name}")
            for name in ("_core", "_dispatching", "_registration")
        )

        registry = _registration.ONNXRegistry.from_torchlib()
        prepared = _core._prepare_exported_program_for_export(program, registry=registry)
        for module in prepared.graph_module.modules():
            for node in module.graph.nodes:
                is_call = node.op == "call_function" and node.target is not operator.getitem
                if is_call and _dispatching.dispatch(node, registry)[0] is None:
                    found.setdefault(str(_original_target(node)), []).append(node.name)
    except Exception:
        return {}
    return found


def _original_target(node: Any) -> Any:
    """The operator that the module called, which a decomposition may have replaced."""
    return node.meta.get("original_aten") or node.target


def _refuse_mutation(program: Any, archive: Archive, where: str) -> None:
    """The exporter would drop the update, so every call after the first would be wrong."""
    specs = program.graph_signature.output_specs
    if changed := [str(spec.target) for spec in specs if "MUTATION" in spec.kind.name]:
        raise CompileError(
            f"{archive.path.name} changes its buffers or inputs in place",
            where=where,
            detail=", ".join(changed[:8]),
            remedy="Call eval() before exporting. Take state as an input, and return it anew.",
        )


def _name_nodes(model: Any) -> dict[str, str]:
    """After PyTorch's nodes, with a number where one became several."""
    operators: dict[str, str] = {}
    counts: dict[str, int] = {}
    for node in model.graph.all_nodes():
        # The exporter records "%name : [num_users=1] = call_function[target=torch.ops.aten.x](...".
        record = node.metadata_props.get("pkg.torch.onnx.fx_node", "")
        name = record.partition(" ")[0].lstrip("%") or node.name.removeprefix("node_")
        target = record.partition("target=")[2].partition("]")[0].removeprefix("torch.ops.")
        counts[name] = counts.get(name, -1) + 1
        node.name = f"{name}/{counts[name]}" if counts[name] else name
        operators[node.name] = target or node.op_type
    return operators


def _name_outputs(graph: Any, program: Any, archive: Archive) -> None:
    ir, torch = import_module("onnxscript").ir, import_module("torch")

    specs = [s for s in program.graph_signature.output_specs if s.kind.name == "USER_OUTPUT"]
    results = zip(archive.outputs, specs, strict=True)
    constant = torch.export.graph_signature.ConstantArgument
    names = [name for name, spec in results if not isinstance(spec.arg, constant)]
    for value, name in zip(graph.inputs, archive.inputs, strict=True):
        value.name = name
    for value in (value for node in graph.all_nodes() for value in node.outputs):
        value.name = (
            f"{value.name} inside" if value.name in (*names, *archive.inputs) else value.name
        )
    taken = {*archive.inputs, *graph.initializers}
    for position, (name, value) in enumerate(zip(names, list(graph.outputs), strict=True)):
        while name in taken:
            name += "_out"
        taken.add(name)
        copy = ir.node("Identity", [value], name=name)
        graph.append(copy)
        (output,) = copy.outputs
        output.name, output.type, output.shape = name, value.type, value.shape
        graph.outputs[position] = output
