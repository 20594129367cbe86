"""Keep a search between runs: its winners in the records, and what it has tried in the cache."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from tvmpack import tuning_records
from tvmpack.cache.shared import Cache
from tvmpack.errors import InputError
from tvmpack.machine import digest_of
from tvmpack.tuning.search import History, Search

_HISTORIES = TypeAdapter(dict[str, History])


class Ledger:
    """`purpose` is all else that a time depends on, such as the threads and the sizes."""

    def __init__(self, path: Path, machine: str, purpose: object, cache: Cache) -> None:
        self._path, self._cache = path, cache
        self._note = f"notes/{digest_of(f'tuning {path} {machine} {purpose} {cache.tools}')}"
        self.found = tuning_records.read(path)
        if self.found.is_foreign:
            message = f"{path} is no file of tuning records, and tuning would write to it"
            raise InputError(message, remedy='Name a new file in the recipe\'s "tuning".')
        self._written = self.found.of(machine)
        histories = {}
        if cache.store and (content := cache.store.get(self._note)):
            with suppress(ValueError):
                histories = _HISTORIES.validate_json(content)
        self.search = Search(machine, self._written, histories)

    def save(self) -> None:
        """Only what has changed, since another run may be writing to the same file."""
        for rejection in self.search.rejections:
            self._cache.warn(str(rejection))
        own, written = self.search.records, self._written
        changed = [record for key, record in own.items() if written.get(key) != record]
        dropped = [record.key for key, record in written.items() if key not in own]
        if changed or dropped or not self._path.exists():
            tuning_records.update(self._path, changed, dropped)
        self._written = dict(own)
        if self._cache.store:
            with self._cache.writing():
                self._cache.store.put(self._note, _HISTORIES.dump_json(self.search.histories))
