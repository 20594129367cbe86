"""Hand a graph's operators to offloads, before any pass has changed them or their weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from tvmpack.compiler.ir.expr import Buffer
from tvmpack.compiler.ir.graph import Graph
from tvmpack.compiler.ir.steps import Foreign, Operator, Origin, Step
from tvmpack.compiler.offload import code, regions
from tvmpack.compiler.offload.match import Match, Matcher, Model, is_kind
from tvmpack.compiler.offload.plugin import LoadedPlugin
from tvmpack.errors import InputError
from tvmpack.job import EntrySpec, Job, Offload
from tvmpack.offload import Decline
from tvmpack.program import Declined, Placed, Placement, Region

_REASONS_SHOWN = 20


class Placer:
    """For all the entries of one job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._matchers = {o.name: [Matcher(o, rule) for rule in o.rules] for o in job.offloads}
        self._plugins = {
            o.name: LoadedPlugin(o.plugin, o.plugin_label) for o in job.offloads if o.plugin
        }
        self._used: set[str] = set()
        self._declined: list[Declined] = []
        self._kinds: set[str] = set()

    def place(self, spec: EntrySpec, graph: Graph) -> Placement:
        """Replaces the steps of each region by one. The graph must have no dead steps."""
        model = Model(graph)
        matches, declined = self._choose(model)
        self._used.update(match.offload.name for match in matches)
        self._declined += declined
        self._kinds.update(operator.kind for operator in model.operators)
        matches = [match for match in matches if spec.only_rule in (None, match.label)]
        owners = _substitute(graph, model, matches)
        readers, placed = graph.readers(), list[Placed]()
        groups, graph.steps = regions.merged(graph.steps, owners), []
        for group in groups:
            steps = [step for step in group if isinstance(step, Foreign) and step in owners]
            if not steps:
                graph.steps += group
                continue
            number = placed[-1].region + 1 if placed else 0
            for match in (step.function for step in steps):
                placed.append(Placed(match.offload.name, match.label, number, (*_nodes(match),)))
            graph.steps.append(self._region(steps, readers, graph.model.tensors))
        taken = {operator for match in matches for operator in match.operators}
        kept = [
            op.name + " (bias)" * bool(op.bias_stage)
            for op in model.operators
            if op not in taken and (not op.bias_stage or op.bias_stage in graph.steps)
        ]
        return Placement(tuple(placed), tuple(declined), tuple(kept))

    def require_each_offload_used(self) -> None:
        for offload in self._job.offloads:
            if offload.name in self._used or offload.optional:
                continue
            near = [d for d in self._declined if d.offload == offload.name]
            lines = list(dict.fromkeys(f"{d.node}: {d.reason} ({d.rule})" for d in near))
            if len(lines) > _REASONS_SHOWN:
                lines[_REASONS_SHOWN:] = [f"and {len(lines) - _REASONS_SHOWN} more"]
            kinds = ", ".join(sorted(self._kinds)) or "none that a rule can name"
            raise InputError(
                f'the offload "{offload.name}" takes no operator for "{self._job.target_name}"',
                where=offload.where,
                detail="\n".join(lines) or f"The operators are: {kinds}.",
                remedy='Change its rules, or allow this with "optional: true".',
            )

    def _choose(self, model: Model) -> tuple[list[Match], list[Declined]]:
        """The longest match wins, then the first: by offload, by rule, and then in the model."""
        candidates, misses = [], list[tuple[Operator, int, Declined]]()
        for offload in self._job.offloads:
            for label, operator, length, result in self._attempts(offload, model):
                if isinstance(result, Match):
                    candidates.append(result)
                else:
                    declined = Declined(offload.name, label, operator.name, result)
                    misses.append((operator, length, declined))
        winners: dict[Operator, Match] = {}
        for match in sorted(candidates, key=lambda match: -len(match.operators)):
            rival = next((winners[op] for op in match.operators if op in winners), None)
            first, offload = match.operators[0], match.offload
            if rival is None:
                winners.update(dict.fromkeys(match.operators, match))
            elif first not in winners or rival.offload is not offload:
                reason = f"{rival.label} takes {', '.join(_nodes(rival))}"
                declined = Declined(offload.name, match.label, first.name, reason)
                misses.append((first, 0, declined))
        used = {match.offload.name for match in winners.values()}
        order = {operator: position for position, operator in enumerate(model.operators)}
        # Once an operator is taken, only a rule that would have done more is worth a word.
        worth = [
            declined
            for operator, length, declined in sorted(misses, key=lambda miss: order[miss[0]])
            if operator not in winners
            or length > len(winners[operator].operators)
            or declined.offload not in used
        ]
        return list(dict.fromkeys(winners.values())), worth

    def _attempts(
        self, offload: Offload, model: Model
    ) -> Iterator[tuple[str, Operator, int, Match | str]]:
        """A rule's label, the first operator, the rule's length, and a match or why not."""
        firsts = [operator for operator in model.operators if not operator.bias_stage]
        for matcher in self._matchers[offload.name]:
            label, length = matcher.rule.label, len(matcher.chain)
            for operator in (op for op in firsts if is_kind(op, matcher.chain[0])):
                try:
                    yield label, operator, length, matcher.match(model, operator)
                except Decline as reason:
                    yield label, operator, length, str(reason)
        plugin, label = self._plugins.get(offload.name), offload.plugin_label
        for operator in firsts if plugin else ():
            try:
                if plugin and plugin.accepts(operator):
                    yield label, operator, 1, Match(offload, None, [operator], operator.inputs)
                    if (bias := model.bias_of(operator)) and plugin.accepts(bias):
                        inputs = operator.inputs + bias.inputs[1:]
                        yield label, operator, 2, Match(offload, None, [operator, bias], inputs)
            except Decline as reason:
                yield label, operator, 1, str(reason)

    def _region(
        self, steps: Sequence[Foreign], readers: dict[Buffer, list[Step]], named: Collection[Buffer]
    ) -> Foreign:
        matches: list[Match] = [step.function for step in steps]
        offload, inside = matches[0].offload, set(steps)
        written = [buffer for step in steps for buffer in step.writes]
        reads = dict.fromkeys(buffer for step in steps for buffer in step.reads)
        frame = code.Frame(
            [buffer for buffer in reads if buffer not in written],
            [buffer for buffer in written if not inside.issuperset(readers.get(buffer, []))],
            offload.on_device and bool(self._job.gpu and self._job.gpu.kind == "opencl"),
        )
        # Its temporaries are gone by its end, and a wrong call should be told from the others.
        has_parts = bool(matches[0].rule) and len(steps) > 1
        shown = tuple(buffer for buffer in written if has_parts and buffer in named)
        if matches[0].rule:
            result = code.from_rules(frame, steps, shown)
        else:
            operators = [operator for match in matches for operator in match.operators]
            result = self._plugins[offload.name].write(frame, operators)
        body, memory = frame.finish(result)
        capture = all((match.rule or offload).capture for match in matches)
        on_gpus_host = bool(self._job.gpu) and not offload.on_device
        in_arena = memory != 0 and not on_gpus_host
        region = Region(
            offload.name, body, result.definitions, offload.on_device, capture, in_arena
        )
        call = code.RegionCall(region, tuple(frame.sizes), memory if on_gpus_host else 0, shown)
        writes = frame.outputs + [Buffer("workspace", "uint8", (memory,))] * in_arena
        origins = tuple(origin for step in steps for origin in step.origins)
        return Foreign(call, frame.inputs, writes, origins, checks_shapes=False)


def _nodes(match: Match) -> list[str]:
    return list(dict.fromkeys(operator.name for operator in match.operators))


def _substitute(graph: Graph, model: Model, matches: Sequence[Match]) -> dict[Step, object]:
    """Put one step in the place of each match. Returns those, with what may share a region."""
    owners: dict[Step, object] = {}
    position = {step: number for number, step in enumerate(graph.steps)}
    replacements: dict[Step, list[Step]] = {}
    for match in matches:
        last = match.operators[-1]
        reads = list(dict.fromkeys(filter(None, match.inputs)))
        origins = tuple(Origin(operator.kind, operator.name) for operator in match.operators)
        step = Foreign(match, reads, list(match.outputs), origins)
        owners[step] = (match.offload.name, match.rule is None)
        bias = model.bias_of(last)
        steps: list[Step] = [step, bias.bias_stage] if bias and bias.bias_stage else [step]
        results = {buffer for step in steps for buffer in step.writes}
        writers = [s for s in last.steps if s in position and results.intersection(s.writes)]
        replacements.update({writer: [] for writer in writers})
        replacements[max(writers, key=position.__getitem__)] = steps
    graph.steps = [new for step in graph.steps for new in replacements.get(step, [step])]
    graph.remove_dead_steps()
    return owners
