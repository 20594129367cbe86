"""One entry as the page shows it: boxes and edges, and tensors with their places and lives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvmpack.bench.bench_file import Recorded
from tvmpack.dtypes import itemsize
from tvmpack.errors import InputError
from tvmpack.plan_file import Entry
from tvmpack.report import layout, sizes

View = dict[str, Any]


@dataclass
class EntryView:
    name: str
    plan: Entry
    report: dict[str, Any]  # its part of what `inspect` gives
    dims: Mapping[str, int]
    profile: Recorded | None

    def view(self, kernel_numbers: Mapping[str, int]) -> View:
        tensors = self._tensors()
        boxes, sources = self._boxes(tensors, kernel_numbers)
        drawing = layout.draw(sources)
        for number, (box, (x, y)) in enumerate(zip(boxes, drawing.boxes, strict=True)):
            box.update(id=number, x=x, y=y)
        slots = list(map(self._bytes, self.plan.slots))
        starts = itertools.accumulate(slots, initial=0)
        return {
            "name": self.name,
            "dims": list(self.dims.items()),
            "width": drawing.width,
            "height": drawing.height,
            "boxes": boxes,
            "edges": [{"from": a, "to": b, "points": p} for (a, b), p in drawing.paths.items()],
            "tensors": tensors,
            "slots": [{"start": s, "bytes": n} for s, n in zip(starts, slots, strict=False)],
            "live": self._live(tensors),
            "weight_bytes": sum(t["bytes"] for t in tensors if t["home"] == "weight"),
            "profile": self.profile and _profile_view(self.profile),
        }

    def _bytes(self, size: str) -> int:
        return max(sizes.value(size, self.dims) or 0, 0)

    def _shape(self, shape: list[int | str]) -> list[int | str]:
        values = (sizes.value(size, self.dims) for size in shape)
        return [size if n is None else n for size, n in zip(shape, values, strict=True)]

    def _tensors(self) -> list[View]:
        tensors: list[View] = [
            t.model_dump() | {"shape": self._shape(t.shape), "bytes": self._bytes(t.bytes)}
            for t in self.plan.tensors
        ]
        for position, call in enumerate(self.plan.calls):
            for tensor in (tensors[number] for number in (*call.reads, *call.writes)):
                if tensor["slot"] is not None:
                    tensor.setdefault("life", [position, position])[1] = position
        # What a loop reads from outside, it reads in every turn.
        for first, last in self.plan.loops:
            for life in (tensor["life"] for tensor in tensors if "life" in tensor):
                if life[0] < first <= life[1] < last:
                    life[1] = last
        return tensors

    def _live(self, tensors: list[View]) -> list[int]:
        """The bytes in use during each call. Of two branches' results, only one exists."""
        held: list[dict[int, int]] = [{} for _ in self.plan.calls]
        for tensor in tensors:
            first, last = tensor.get("life", (0, -1))
            for slots in held[first : last + 1]:
                slots[tensor["slot"]] = max(slots.get(tensor["slot"], 0), tensor["bytes"])
        return [sum(slots.values()) for slots in held]

    def _boxes(
        self, tensors: list[View], kernel_numbers: Mapping[str, int]
    ) -> tuple[list[View], list[list[int]]]:
        """With, for each, the boxes that it reads. Weights have none."""
        boxes: list[View] = []
        sources: list[list[int]] = []

        def add(box: View, reads: list[int], writes: list[int]) -> None:
            sources.append(sorted({tensors[n]["box"] for n in reads if "box" in tensors[n]}))
            for number in writes:
                tensors[number]["box"] = len(boxes)
            boxes.append(box)

        for number, tensor in enumerate(tensors):
            if tensor["home"] == "input":
                add({"kind": "input", "name": tensor["name"], "tensor": number}, [], [number])
        for position, (call, ms) in enumerate(zip(self.plan.calls, self._times(), strict=True)):
            box = call.model_dump() | {
                "kind": "call",
                "position": position,
                "kernel": kernel_numbers[call.kernel],
                "scratch": self._bytes(call.scratch),
                "declined": self._declined(call.nodes),
                "ms": ms,
            }
            add(box, call.reads, call.writes)
        for output, numbers in zip(self.report["outputs"], self.plan.outputs, strict=True):
            shape = self._shape(output["shape"])
            known = [size for size in shape if isinstance(size, int)]
            size = math.prod(known) * itemsize(output["dtype"]) if known == shape else None
            tensors.append(output | {"shape": shape, "bytes": size, "home": "output"})
            add({"kind": "output", "name": output["name"], "tensor": len(tensors) - 1}, numbers, [])
        return boxes, sources

    def _declined(self, nodes: list[str]) -> list[str]:
        declined = self.report["placement"]["declined"] if self.report["placement"] else []
        return [f"{d['node']}: {d['reason']} ({d['rule']})" for d in declined if d["node"] in nodes]

    def _times(self) -> list[float | None]:
        names = [call.kernel for call in self.plan.calls]
        if not self.profile:
            return [None] * len(names)
        kernels = {kernel.kernel: kernel for kernel in self.profile.kernels or []}
        each = self.profile.call_ms
        # A call in a branch may never have run.
        always = {call.kernel for call in self.plan.calls if not call.within}
        if not always <= set(kernels) <= set(names) or (each and len(each) != len(names)):
            raise InputError(
                f'the profile of "{self.name}" is of other kernels than the bundle has',
                remedy='Record it again, with "tvmpack bench BUNDLE --profile --json".',
            )
        # Older profiles have only each kernel's sum.
        shares = {name: kernel.total_ms / names.count(name) for name, kernel in kernels.items()}
        return each or list(map(shares.get, names))


def _profile_view(profile: Recorded) -> View:
    note = f"on {profile.threads} thread{'s' * (profile.threads != 1)}"
    return {"median_ms": profile.median_ms, "note": note + ", emulated" * profile.emulated}
