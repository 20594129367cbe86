"""Lowered entries of models, for `compiler/entry_cache.py`. Only this machine's cache has them.

Their weights are not stored again: an item says where they are in a cached bundle's params.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tvmpack import messages
from tvmpack.cache.lookup import Lookup
from tvmpack.cache.record import Record
from tvmpack.cache.shared import Cache
from tvmpack.job import EntrySpec, Job, PythonSource
from tvmpack.reads import Reads

if TYPE_CHECKING:
    from tvmpack.program import Program, Weight


class Entries:
    """Those of one job."""

    def __init__(self, cache: Cache, job: Job, lookup: Lookup) -> None:
        self._cache, self._job, self._lookup = cache, job, lookup
        self._store = cache.store if cache.keeps_bundles and not job.offloads else None
        self._specs = {s.name: s for s in job.entries if not isinstance(s.source, PythonSource)}
        self._data: dict[str, memoryview] = {}  # by digest
        # By name: the compiler's own part, its weights' digests, and what lowering it read.
        self._items: dict[str, tuple[bytes, Sequence[str], Reads]] = {}

    def find(self) -> dict[str, bytes]:
        """The compiler's part of each that still holds, with its weights read and checked."""
        for name, spec in self._specs.items() if self._store else ():
            assert self._store
            head, _, content = (self._store.get(self._item(spec)) or b"").partition(b"\n")
            if not head:
                continue
            text, blob, places = json.loads(head)
            record = Record.parse(text.encode())
            if record and not any(self._lookup.facts.differences(record)):
                if self._read(blob, places):
                    self._items[name] = content, list(places), record.reads
                else:
                    self._lookup.met_damage = True
        return {name: content for name, (content, _, _) in self._items.items()}

    def add(self, name: str, content: bytes, digests: Sequence[str], reads: Reads) -> None:
        self._items[name] = content, digests, reads

    def complete(self, program: Program, reads: Reads) -> Program:
        """With the data of the weights that were found. What their entries once read is added."""
        from tvmpack.program import KeptWeight

        def whole(weight: Weight) -> Weight:
            if isinstance(weight, KeptWeight):
                return weight.filled(self._data[weight.digest])
            return weight

        for _, _, own in self._items.values():
            reads.update(own)
        return replace(program, weights=tuple(map(whole, program.weights)))

    def keep(self, weights: Sequence[Weight], offsets: Sequence[int]) -> None:
        """Once the bundle has been kept. `offsets` are those of the weights in its params."""
        lookup = self._lookup
        if not self._store or not lookup.record or lookup.not_kept:
            return
        [blob] = [file.digest for file in lookup.record.made if file.name == self._job.files.params]
        places = {w.digest: (at, w.data.nbytes) for w, at in zip(weights, offsets, strict=True)}
        for name, (content, digests, reads) in self._items.items():
            record = replace(lookup.record, is_tied=True, found=lookup.found_by(reads))
            head = [record.content.decode(), blob, {digest: places[digest] for digest in digests}]
            with self._cache.writing():
                item = json.dumps(head).encode() + b"\n" + content
                self._store.put(self._item(self._specs[name]), item)

    def _item(self, spec: EntrySpec) -> str:
        return f"notes/{self._lookup.key.of_entry(spec)}"

    def _read(self, blob: str, places: Mapping[str, Any]) -> bool:
        assert self._store
        wanted = {digest: place for digest, place in places.items() if digest not in self._data}
        parts = messages.new_buffers([size for _, size in wanted.values()])
        with suppress(OSError), self._store.blob(blob).open("rb") as file:
            for (digest, (offset, size)), data in zip(wanted.items(), parts, strict=True):
                file.seek(offset)
                if file.readinto(data) < size or hashlib.sha256(data).hexdigest() != digest:
                    return False
                self._data[digest] = data
            return True
        return False
