"""Weights on their way to the params file: in blocks, on threads and through a pipe."""

import ctypes
import hashlib
import io
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import xxhash

from tvmpack import messages
from tvmpack.compiler.ir import winograd
from tvmpack.emit import RUNTIME_FOLDER
from tvmpack.emit.params import ParamsFile
from tvmpack.program import Weight


@pytest.mark.parametrize("m", [2, 4])
@pytest.mark.parametrize(("channels", "columns"), [(1, 1), (300, 250), (2, 40_000)])
def test_winograd_weights_are_right_in_every_block(m, channels, columns):
    filters = np.random.default_rng(0).standard_normal((columns, channels, 3, 3), "float32")
    g = winograd.matrices(m).weights
    expected = np.einsum("ai,bj,kcij->abck", g, g, filters, optimize=True)
    found = winograd.transformed_weights(filters.transpose(2, 3, 1, 0), m)
    np.testing.assert_allclose(found, expected.reshape(found.shape), rtol=1e-7, atol=1e-12)


def _arrays():
    random = np.random.default_rng(0)
    sizes = (0, 1, 7, 64, 600_003)
    return [*(random.integers(0, 256, n, "uint8") for n in sizes), random.random((3, 5))]


def test_what_is_known_before_writing_is_true_of_the_file(tmp_path):
    arrays = _arrays()
    weights = [Weight("w" * (n + 1), array, str(n)) for n, array in enumerate(arrays[::-1])]
    file = ParamsFile(SimpleNamespace(weights=weights))
    file.write(tmp_path / "params")
    content = (tmp_path / "params").read_bytes()
    assert file.identity() == (len(content), hashlib.sha256(content).hexdigest())
    for weight, offset in zip(weights, file.layout.offsets, strict=True):
        assert offset % 64 == 0
        assert content.startswith(weight.data.tobytes(), offset)
    assert file.layout.checksum == xxhash.xxh64_intdigest(content)


def test_the_runtimes_checksum_is_xxh64_at_every_length(tmp_path):
    source = '#include <stdint.h>\n#include <string.h>\n#include "checksum.c"\n'
    source += "uint64_t of(const char *bytes, size_t size) { return tp_checksum(bytes, size); }"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", f"-I{RUNTIME_FOLDER}"]
    command = ["gcc", *flags, "-xc", "-", "-o", tmp_path / "of.so"]
    subprocess.run(command, input=source, text=True, check=True)
    function = ctypes.CDLL(str(tmp_path / "of.so")).of
    function.restype, function.argtypes = ctypes.c_uint64, [ctypes.c_char_p, ctypes.c_size_t]
    content = np.random.default_rng(0).bytes(100_003)
    for size in (*range(130), len(content)):
        assert function(content, size) == xxhash.xxh64_intdigest(content[:size])


def test_arrays_cross_the_pipe_whole_or_not_at_all():
    arrays, pipe = [*_arrays(), np.arange(6.0).reshape(2, 3).T, np.arange(9)[::2]], io.BytesIO()
    for value in (arrays[0], "between", arrays):
        messages.send(pipe, value)
    for content in (pipe.getvalue(), pipe.getvalue()[:-1]):
        received = io.BytesIO(content)
        assert messages.receive(received).shape == (0,)
        assert messages.receive(received) == "between"
        if content != pipe.getvalue():
            with pytest.raises(EOFError):
                messages.receive(received)
            continue
        for found, sent in zip(messages.receive(received), arrays, strict=True):
            np.testing.assert_array_equal(found, sent, strict=True)
