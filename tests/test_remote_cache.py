"""Machines share bundles and kernels through a folder or S3, and do without when that is down."""

import shutil

import numpy as np
import pytest
from cached_project import contents, explained, write_model, write_tiny
from servers import s3_server

import tvmpack
from tvmpack.builder import Builder
from tvmpack.cache import direct
from tvmpack.cache.shared import Cache
from tvmpack.recipe import load_jobs

PROFILE = "PYTHONPROFILEIMPORTTIME"


@pytest.fixture
def fresh_machine(tmp_path, run_cache):
    """Gives a new checkout, and empties the local cache."""

    def checkout(name):
        shutil.rmtree(run_cache, ignore_errors=True)
        return write_tiny(tmp_path / name)

    return checkout


def build(folder, remote):
    cache = Cache(remote=str(remote))
    results, failures = Builder(cache).build_all(load_jobs(folder / "recipe.yaml"))
    assert not failures
    return results["cpu"].how, results["cpu"].kernels, cache.warnings


def test_s3_serves_a_fresh_checkout_and_may_go_down(fresh_machine):
    option = ("--remote-cache", "s3://builds/team")
    with s3_server("builds") as (server, env):
        first = fresh_machine("first")
        explanation = explained(first, *option, env=env)
        assert explanation["result"] == "built" and "warning" not in explanation["stderr"]
        # A setting of fsspec's own means that only fsspec can read it.
        for own in ({"FSSPEC_S3_DEFAULT_CACHE_TYPE": "none"}, {}):
            second = fresh_machine(f"second{len(own)}")
            explanation = explained(second, *option, env=env | own | {PROFILE: "1"})
            assert explanation["result"] == "from the remote cache"
            assert (" s3fs.core\n" in explanation["stderr"]) == bool(own)
            assert contents(second / "dist") == contents(first / "dist")
        write_model(second, 8)
        assert explained(second, *option, env=env)["kernels"] == {"cached": 1, "compiled": 0}
        assert tvmpack.load(second / "dist/cpu")["scale"](np.ones(4, "float32"))[0] == 7
        server.kill()
        server.wait()
        explanation = explained(second, *option, "--out", "other", env=env)
    assert explanation["result"] == "from the cache"
    assert explanation["stderr"].count("warning: cannot read the remote cache s3://builds") == 1


def test_a_large_file_comes_from_s3_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(direct, "_PART_BYTES", 1000)
    with s3_server("builds") as (_, env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        bucket, _ = direct.reader("s3://builds")
        for size in (0, 1000, 2501):
            bucket._store.put("blob", content := np.random.default_rng(size).bytes(size))
            bucket.get_file("blob", str(tmp_path / "copy"))
            assert (tmp_path / "copy").read_bytes() == content


def test_a_folder_is_filled_from_local_hits_and_is_repaired(fresh_machine, tmp_path):
    first, remote = fresh_machine("first"), tmp_path / "shared [1]"
    remote.write_text("not a folder")
    how, _, [warning] = build(first, remote)
    assert how == "built" and "the build goes on" in warning
    remote.unlink()
    assert build(first, remote) == ("up to date", (0, 0), [])
    for blob in remote.glob("*/blobs/*"):
        blob.write_bytes(blob.read_bytes()[:-1] + b"\xff")
    assert build(fresh_machine("second"), remote) == ("built", (0, 1), [])
    third = fresh_machine("third")
    assert build(third, remote) == ("from the remote cache", (0, 0), [])
    assert contents(third / "dist") == contents(first / "dist")
    assert build(third, "nothing://user:secret@here")[2] == [
        "cannot read the remote cache nothing://here, so the build goes on:"
        " Protocol not known: nothing"
    ]
