"""A library inside someone's long-lived Python process: its lock, signals, workers and rebuilds."""

import copy
import ctypes
import multiprocessing
import os
import shutil
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pool_worker
import pytest
from support import build, model

import tvmpack
from tvmpack.loader import shared_library

X = np.arange(200_000, dtype="float32") - 5
# It goes on for as long as `go` is true, which another thread can end.
SPIN = """g (bool[1] go, int64 most) => (int64 turns) {
    turns = Loop(most, yes, zero) <body = b (int64 i, bool c, int64 n) => (bool more, int64 next) {
        at = Sub(n, n)  more = Gather(go, at)  next = Add(n, one) }> }"""
FOR_EVER = np.int64(2**31 - 2)


def functions(operator="Neg"):
    scalars = {"yes": np.True_, "zero": np.int64(0), "one": np.int64(1)}
    text = f"g (float[n] x) => (float[n] y) {{ t = Mul(x, w)  y = {operator}(t) }}"
    return {
        "f": model(text, w=np.float32(len(operator))),
        # So that the params differ too.
        "g": model("g (float[64] x) => (float[64] y) { y = Mul(x, w) }", w=X[:64] * len(operator)),
        "spin": model(SPIN, **scalars),
    }


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return build(tmp_path_factory.mktemp("embedding"), functions())["native"].path


@pytest.fixture
def lib(bundle):
    with tvmpack.load(bundle, 3) as library:
        yield library


def spin_until(lib, action):
    """`action` comes from another thread during the call, which only that thread can end."""
    go, clock = np.ones(1, bool), time.pthread_getcpuclockid(threading.get_ident())

    def meanwhile():
        start = time.clock_gettime(clock)
        while time.clock_gettime(clock) < start + 0.03:
            time.sleep(0.005)
        action()
        go[0] = False

    helper = threading.Thread(target=meanwhile)
    helper.start()
    try:
        return lib["spin"](go, FOR_EVER)
    finally:
        helper.join()


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def interrupts():
    """A job in the background starts with them ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_other_threads_run_during_a_call(lib):
    assert 0 < spin_until(lib, lambda: None) < FOR_EVER


def test_an_interrupt_is_raised_when_the_call_ends(lib, interrupts):
    lib["f"](X)
    with pytest.raises(KeyboardInterrupt):
        spin_until(lib, interrupt)
    np.testing.assert_array_equal(lib["f"](X), -3 * X)


def test_an_interrupt_is_not_lost_in_a_callback(lib, interrupts):
    with pytest.raises(KeyboardInterrupt), lib.tracing(lambda *_: None):
        spin_until(lib, interrupt)
    np.testing.assert_array_equal(lib["f"](X), -3 * X)


@pytest.fixture
def during_a_call():
    """Gives a function that has a signal's handler do something as a call of `lib` ends."""

    def run(lib, action):
        signal.signal(signal.SIGUSR1, lambda *_: action())
        main = threading.main_thread().ident
        spin_until(lib, lambda: signal.pthread_kill(main, signal.SIGUSR1))

    before = signal.getsignal(signal.SIGUSR1)
    yield run
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_signals_handler_may_call_raise_and_close(lib, during_a_call, is_traced):
    answers = []
    with lib.tracing(lambda *_: None) if is_traced else nullcontext():
        during_a_call(lib, lambda: answers.append(lib["f"](X)))
        with pytest.raises(ZeroDivisionError):
            during_a_call(lib, lambda: 1 / 0)
        during_a_call(lib, lib.close)
    np.testing.assert_array_equal(answers, [-3 * X])
    with pytest.raises(tvmpack.BundleError, match="has been closed"):
        lib["f"](X)
    lib.close()
    assert not lib._close.alive


def test_a_callback_cannot_call_its_library_or_free_it(lib):
    with lib.tracing(lambda *_: lib["f"](X)), pytest.raises(tvmpack.BundleError, match="callback"):
        lib["f"](X)
    with lib.tracing(lambda *_: lib.close()):
        np.testing.assert_array_equal(lib["f"](X), -3 * X)


def test_the_outer_callback_comes_back(lib):
    heard = []
    with lib.tracing(lambda *_: heard.append("outer")):
        with lib.tracing(lambda *_: heard.append("inner")):
            lib["f"](X)
        lib["f"](X)
    lib["f"](X)
    assert heard == ["inner"] * (len(heard) // 2) + ["outer"] * (len(heard) // 2) != []


def test_what_a_callback_raises_comes_out_of_the_call(lib):
    with lib.tracing(lambda *_: 1 / 0):
        with pytest.raises(ZeroDivisionError):
            lib["f"](X)
        assert lib.threads == 3
    np.testing.assert_array_equal(lib["f"](X), -3 * X)


def test_an_interrupt_while_reopening_leaves_no_freed_handle(lib, monkeypatch):
    monkeypatch.setattr(lib._api, "open", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        lib.reopen()
    with pytest.raises(tvmpack.ArgumentError, match="handle is NULL"):
        lib["f"](X)


def test_the_pool_leaves_signals_to_the_program_but_not_crashes(lib):
    before = set(os.listdir("/proc/self/task"))
    lib["f"](X)
    workers = set(os.listdir("/proc/self/task")) - before
    assert len(workers) == 2
    for worker in workers:
        # A thread starts with all signals blocked.
        for _ in range(1000):
            status = Path(f"/proc/self/task/{worker}/status").read_text()
            blocked = int(status.split("SigBlk:")[1].split()[0], 16) << 1
            if not blocked >> signal.SIGSEGV & 1:
                break
            time.sleep(0.01)
        assert [blocked >> s & 1 for s in (signal.SIGINT, signal.SIGTERM, signal.SIGSEGV)] == [
            1,
            1,
            0,
        ]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(bundle, method):
    pool_worker.load(bundle)
    pool_worker.call(X)
    # A forked worker uses its parent's, whose threads it does not have.
    setup = () if method == "fork" else (pool_worker.load, [bundle])
    with multiprocessing.get_context(method).Pool(2, *setup) as pool:
        results = pool.map_async(pool_worker.call, [X, X + 1, X[:5]]).get(120)
        with pytest.raises(tvmpack.ArgumentError, match='input "x" must be float32'):
            pool.apply_async(pool_worker.call, [X.astype("int32")]).get(120)
    for x, y in zip([X, X + 1, X[:5]], results, strict=True):
        np.testing.assert_array_equal(y, -3 * x)


def test_a_library_says_why_it_cannot_be_sent_to_a_worker(lib):
    for value in (lib, lib["f"]):
        with pytest.raises(TypeError, match=r"Call tvmpack\.load in each process"):
            copy.deepcopy(value)


def test_a_rebuild_disturbs_no_call_no_further_handle_and_no_load(tmp_path, monkeypatch):
    old = tvmpack.load(build(tmp_path, functions())["native"], 2)
    earlier = shutil.copytree(old.bundle.path, tmp_path / "earlier")
    is_built, answers = threading.Event(), set()

    def keep_calling():
        while not is_built.wait(0.02):
            answers.add(old["f"](X).tobytes())

    caller = threading.Thread(target=keep_calling)
    caller.start()
    try:
        rebuilt = build(tmp_path, functions("Relu"))["native"]
    finally:
        is_built.set()
        caller.join()
    assert answers | {old["f"](X).tobytes()} == {(-3 * X).tobytes()}
    np.testing.assert_array_equal(tvmpack.load(rebuilt)["f"](X), np.maximum(4 * X, 0))

    further = ctypes.c_void_p()
    old._api.check(old._api.open(None, None, ctypes.byref(further)))
    with mock.patch.object(old, "_handle", further):
        np.testing.assert_array_equal(old["f"](X), -3 * X)
    old._api.close(further)

    def load_and_be_replaced(bundle, load=shared_library.load):
        library = load(bundle)
        if earlier.exists():
            bundle.path.rename(tmp_path / "later")
            earlier.rename(bundle.path)
        return library

    monkeypatch.setattr(shared_library, "load", load_and_be_replaced)
    np.testing.assert_array_equal(tvmpack.load(rebuilt.path)["f"](X), -3 * X)
