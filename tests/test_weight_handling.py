"""Weights on their way to the params file: in blocks, on threads and through a pipe."""

import hashlib
import io
from types import SimpleNamespace

import numpy as np
import pytest

from tvmpack import messages
from tvmpack.compiler.ir import winograd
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
    words = np.frombuffer(content + bytes(-len(content) % 64), "<u8").tolist()
    sums = []
    for terms in (words, [word >> 32 for word in words]):
        sums += [sum(terms), sum(term * distance for distance, term in enumerate(terms[::-1], 1))]
    assert file.layout.checksum == tuple(value % 2**64 for value in sums)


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
