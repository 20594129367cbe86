"""From a Program and its objects to the files of a bundle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tvmpack import bundle, provenance
from tvmpack.cache.own_code import OwnCode
from tvmpack.emit import build_systems, graph_json, handover, header, manifest, params, plan, source
from tvmpack.emit.needs import Needs
from tvmpack.integrity import Identity
from tvmpack.job import Job
from tvmpack.program import Program
from tvmpack.toolchain import vendor
from tvmpack.toolchain.linker import Linker
from tvmpack.triple import parse_version, version_text


def write_bundle(
    job: Job,
    program: Program,
    objects: Sequence[Path],
    linker: Linker,
    own_code: OwnCode,
    folder: Path,
    report: Callable[[str], None],
    keep: Callable[[str, Path], None] = lambda digest, path: None,
) -> params.ParamsLayout:
    """`keep` is given the params while the library is being linked."""
    if program.offloads:
        report("compiling offloads")
    parts = vendor.build_parts(job, linker, program.regions)
    parts.copy_into(folder)
    build_systems.write_files(job, folder)
    report("writing weights")
    # Only what is cached gains by it, and no byte may depend on whether there is a cache.
    apart = source.may_be_apart(program, job.static) and not linker.driver.is_customised
    # Writing, hashing and the C compiler all leave the interpreter free.
    with ThreadPoolExecutor(6) as background:
        units = []
        if apart:
            runtime = source.runtime_text(program)
            units.append(background.submit(own_code.compile, "runtime_unit.c", runtime))
        weights = handover.HandedOver(program, linker.work)
        written = background.submit(weights.write, folder / job.files.params)
        header_text = header.header_text(program)
        (linker.work / source.HEADER_NAME).write_text(header_text, "utf-8")
        text = source.source_text(
            program, weights.layout, job.files.params, static=job.static, apart=apart
        )
        main = background.submit(own_code.compile, "library.c", text, header_text, not job.static)
        small = background.submit(_compile_identity, program, weights.layout, linker)

        def identify() -> Identity:
            identity = weights.identity()
            written.result()
            keep(identity.sha256, folder / job.files.params)
            return identity

        identity = background.submit(identify)

        (folder / job.files.header).write_text(header_text, "utf-8")
        graphs = dict(job.files.graphs)
        for name, text in graph_json.graph_texts(program):
            (folder / graphs[name]).write_text(text, "utf-8")
        (folder / job.files.plan).write_text(plan.plan_text(program), "utf-8")
        report("linking")
        exports = source.exported_symbols(program, static=job.static)
        compiled = [unit.result() for unit in (main, *units)]
        hidden = [*objects, small.result(), *parts.objects]
        needs = linker.link(job, compiled, hidden, exports, folder, parts.flags)
    needs, compiler = _with_vendors(needs, parts), linker.driver.version()
    hashed, origin = identity.result(), provenance.describe(job, program)
    text = manifest.manifest_text(job, program, folder, compiler, needs, hashed, origin)
    (folder / bundle.MANIFEST).write_text(text, "utf-8")
    return weights.layout


def _compile_identity(program: Program, layout: params.ParamsLayout, linker: Linker) -> Path:
    path = linker.work / "params_identity.c"
    path.write_text(source.params_identity_text(program, layout), "utf-8")
    return linker.compile(path)


def _with_vendors(needs: Needs, parts: vendor.VendorParts) -> Needs:
    """The device need not have what the bundle brings, but must have what that needs."""
    libraries = sorted({*needs.libraries, *parts.needed} - set(parts.shipped))
    glibc = max(parse_version(needs.glibc) if needs.glibc else (), parts.glibc)
    return replace(needs, libraries=tuple(libraries), glibc=version_text(glibc) or None)
