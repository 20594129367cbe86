"""Each run has a cache of its own, and each test builds its own bundles. Kernels are shared."""

import shutil
import signal
from pathlib import Path

import pytest
from cuda_emulator import Emulator

from tvmpack.cache import LAYOUT
from tvmpack.machine import cache_folder

# These take minutes, so that a worker that began one last would finish alone.
SLOWEST = ("test_runners", "test_onnx_operators", "test_configs", "test_cross", "test_commands")


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def run_cache(tmp_path_factory):
    own = tmp_path_factory.mktemp("cache")
    # The stubs of each libc and Wine's prefix take many seconds to make, and are not our work.
    for name in ("zig", "wine"):
        lasting = Path(cache_folder(), name)
        lasting.mkdir(parents=True, exist_ok=True)
        (own / name).symlink_to(lasting)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVMPACK_CACHE", str(own))
        patch.delenv("TVMPACK_REMOTE_CACHE", raising=False)
        yield own / LAYOUT


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background jobs start with SIGINT ignored, and children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup ignores


@pytest.fixture(autouse=True)
def no_cached_bundles(run_cache):
    for name in ("jobs", "blobs", "notes"):
        shutil.rmtree(run_cache / name, ignore_errors=True)


@pytest.fixture
def no_cached_kernels(run_cache):
    shutil.rmtree(run_cache / "kernels", ignore_errors=True)


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    """The `Emulator`. Within a test that is `emulated`, it has become a `Gpu`."""
    return Emulator(tmp_path_factory.mktemp("emulator"))
