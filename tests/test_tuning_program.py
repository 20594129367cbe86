"""The C that checks and times candidates."""

import ctypes
import subprocess

import numpy as np
import pytest
from support import ROOT, require_program

from tvmpack.arrays import numpy_type
from tvmpack.loader.dlpack import borrow

MACROS = {
    "NAME": '"a"',
    "LIBRARY": '"a"',
    "PARAMS": '"a"',
    "TARGET": '"a"',
    "LINKED": 0,
    "TRIALS": 1,
}
SOURCE = """#include "main.c"
double compared(const DLTensor *a, const DLTensor *b) { return difference(a, b); }
"""


@pytest.fixture(scope="module")
def difference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trials")
    (folder / "bundle.h").write_text(
        "".join(f"#define BUNDLE_{k} {v}\n" for k, v in MACROS.items())
    )
    (folder / "own.c").write_text(SOURCE)
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-iquote", "."]
    flags += ["-iquote", ROOT / "tvmpack/runtime/program", "own.c", "-lm", "-o", "own.so"]
    subprocess.run([require_program("gcc"), *flags], cwd=folder, check=True)
    function = ctypes.CDLL(str(folder / "own.so")).compared
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_void_p] * 2

    def compared(dtype, *values):
        tensors = [borrow(np.array(own, numpy_type(dtype)), False) for own in values]
        return function(*(address for address, _ in tensors))

    return compared


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_floats_differ_relative_to_the_largest(difference, dtype):
    assert difference(dtype, [1.5, -8, -np.inf, np.nan], [1, -8, -np.inf, np.nan]) == 1 / 16
    assert difference(dtype, [2**-20, -0.0], [2**-19, 0]) == 0.5
    for wrong in (np.nan, np.inf):
        assert difference(dtype, [1, wrong], [1, 1]) == np.inf
        assert difference(dtype, [1, 1], [1, wrong]) == np.inf
    assert difference(dtype, [np.inf], [-np.inf]) == difference(dtype, [1], [1, 1]) == np.inf


def test_a_mask_hides_no_fault_and_integers_differ_as_they_are(difference):
    assert difference("float32", [1, -3e38], [2, -3e38]) == 0.5
    assert difference("int8", [-128, 3], [127, 3]) == difference("uint8", [0], [255]) == 255
    assert difference("int32", [-2], [1]) == 3
    assert difference("int64", [2**62], [2**62 + 1]) == difference("bool", [True], [False]) == 1
