"""A package's digest is remembered between runs, but never past a change of what is installed."""

import os
import time

import pytest

from tvmpack.cache import packages
from tvmpack.cache.files import Files
from tvmpack.cache.store import Store


@pytest.fixture
def site(tmp_path, monkeypatch):
    (tmp_path / "site" / "vendor").mkdir(parents=True)
    (tmp_path / "site" / "vendor" / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("TVMPACK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "site"


def install(site, distribution, line):
    record = site / f"{distribution}.dist-info" / "RECORD"
    record.parent.mkdir(exist_ok=True)
    record.write_text(f"{line}\n")
    os.utime(record, (1, 1))
    time.sleep(0.05)  # a newer file is never remembered
    return record


def digest(store):
    found = packages.Packages(Files(store))
    return found.digest("vendor"), found.evidence["vendor"]


def test_each_change_shows(site):
    steps = [
        lambda: install(site, "vendor-1", "vendor/__init__.py,sha256=a,0"),
        lambda: install(site, "vendor-1", "vendor/__init__.py,sha256=b,0"),
        lambda: install(site, "plugin-1", "vendor/plugin.py,sha256=c,0"),
        lambda: (site / "vendor-1.dist-info" / "RECORD").unlink(),
    ]
    seen = set()
    for step in steps:
        step()
        assert digest(Store()) == digest(Store()) == digest(None)
        seen.add(digest(Store())[0])
    assert len(seen) == len(steps)


def test_records_are_read_once(site, monkeypatch):
    install(site, "vendor-1", "vendor/__init__.py,sha256=a,0")
    first = digest(Store())
    monkeypatch.delattr(packages, "_record_digest")
    assert digest(Store()) == first
