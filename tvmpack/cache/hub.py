"""A hub's branch moves and its commits do not, so a job is built and cached for a commit."""

from __future__ import annotations

import re
from dataclasses import replace

from tvmpack.job import HubSource, Job, model_source
from tvmpack.reads import Reads


def pinned(job: Job) -> Job:
    """Asks the hub about each model that names no commit."""
    commits: dict[HubSource, HubSource] = {}
    entries = list(job.entries)
    for position, entry in enumerate(entries):
        source = entry.source
        if isinstance(source, HubSource) and not re.fullmatch(
            "[0-9a-f]{40}", source.revision or ""
        ):
            if source not in commits:
                commit = _commit(source, entry.where)
                commits[source] = replace(source, revision=commit)
            entries[position] = replace(entry, source=commits[source])
    return replace(job, entries=tuple(entries))


def downloaded(job: Job) -> Job:
    """With files of this machine in place of the hub's."""
    entries = list(job.entries)
    for position, entry in enumerate(entries):
        if isinstance(entry.source, HubSource):
            from tvmpack.model_files.onnx_file import locate

            path = locate(entry.source, entry.where)
            entries[position] = replace(entry, source=model_source(path))
    return replace(job, entries=tuple(entries))


def forget_downloads(job: Job, reads: Reads) -> None:
    """The commit stands for the files that the hub's client keeps of it."""
    for source in (entry.source for entry in job.entries):
        if isinstance(source, HubSource):
            name = f"/models--{source.repo.replace('/', '--')}/"
            for cache in {path.partition(name)[0] for path in reads.paths if name in path}:
                for folder in (f"{cache}{name[:-1]}", f"{cache}/.locks"):
                    reads.forget_inside(folder)


def _commit(source: HubSource, where: str) -> str:
    from tvmpack.model_files.onnx_file import download

    # The client keeps a file as snapshots/COMMIT/PATH, and knows the commit when it is offline.
    path = download(source, source.file, where)
    return path.parents[source.file.strip("/").count("/")].name
