"""A strict reader and executor of TVM's classic graph JSON and params, which ended with 0.19.

No package offers the real one. This shares no code with tvmpack, so it can judge what that writes.
"""

import ctypes
import io
import json
import math
import re
import struct

import numpy as np

_KINDS = {"i": 0, "u": 1, "f": 2}
_DLTENSOR_HANDLE = 7


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


def read_params(data):
    """Each tensor by name, and the offset of each one's data."""
    stream = io.BytesIO(data)

    def take(layout):
        return struct.unpack(f"<{layout}", stream.read(struct.calcsize(f"<{layout}")))

    assert take("2Q") == (0xF7E58D4F05049CB7, 0)
    names = [stream.read(*take("Q")).decode() for _ in range(*take("Q"))]
    assert take("Q") == (len(set(names)),)
    tensors, offsets = {}, {}
    for name in names:
        assert take("2Q2i") == (0xDD5E40F096B4A13F, 0, 1, 0)
        ndim, code, bits, lanes = take("i2BH")
        assert lanes == 1
        shape, dtype = take(f"{ndim}q"), f"<{list(_KINDS)[code]}{bits // 8}"
        assert 0 not in shape or shape[0] == 0
        (size,), offsets[name] = take("q"), stream.tell()
        tensors[name] = np.frombuffer(stream.read(size), dtype).reshape(shape)
    assert not stream.read()
    return tensors, offsets


def read_graph(text):
    assert set(re.findall(r"\\(.)", text)) <= set('rnt"\\')
    graph = json.loads(text)
    *keys, last = graph
    assert (sorted(keys), last) == (
        ["arg_nodes", "attrs", "heads", "node_row_ptr", "nodes"],
        "metadata",
    )
    nodes, rows, counts = graph["nodes"], graph["node_row_ptr"], []
    assert graph["arg_nodes"] == list(range(len(graph["arg_nodes"])))
    for number, node in enumerate(nodes):
        if number in graph["arg_nodes"]:
            assert node == {"op": "null", "name": str(node["name"]), "inputs": []}
            counts.append(1)
            continue
        assert sorted(node) == ["attrs", "inputs", "name", "op"] and node["op"] == "tvm_op"
        attributes = node["attrs"]
        assert all(isinstance(value, str) for value in attributes.values())
        assert (int(attributes["num_inputs"]), attributes["flatten_data"]) == (
            len(node["inputs"]),
            "0",
        )
        assert all(output < counts[source] and not v for source, output, v in node["inputs"])
        counts.append(int(attributes["num_outputs"]))
    assert rows == [sum(counts[:i]) for i in range(len(nodes) + 1)]
    assert all(output < counts[source] and not v for source, output, v in graph["heads"])
    kinds = {"dltype": "list_str", "shape": "list_shape", "storage_id": "list_int"}
    assert {key: kind for key, (kind, _) in graph["attrs"].items()} == kinds
    assert all(len(items) == rows[-1] for _, items in graph["attrs"].values())
    storage = set(graph["attrs"]["storage_id"][1])
    assert storage == set(range(len(storage)))
    return graph


class GraphExecutor:
    def __init__(self, graph_text, library_path, params):
        self.graph, self.library = read_graph(graph_text), ctypes.CDLL(str(library_path))
        self.errors = []
        self._set_error = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self.errors.append)
        self._allocate()
        self.arguments = {self.graph["nodes"][i]["name"]: i for i in self.graph["arg_nodes"]}
        for name, tensor in read_params(params)[0].items():
            if name in self.arguments:
                self.set_input(name, tensor)

    def _allocate(self):
        lists = (self.graph["attrs"][key][1] for key in ("shape", "dltype", "storage_id"))
        entries, sizes = list(zip(*lists, strict=True)), {}
        for shape, dtype, storage in entries:
            size = math.prod(shape) * np.dtype(dtype).itemsize
            sizes[storage] = max(sizes.get(storage, 0), size)
        # All ones is NaN, which shows up anything that is read before it is written.
        pool = {storage: np.full(size, 255, "uint8") for storage, size in sizes.items()}
        self.tensors = [np.ndarray(shape, dtype, pool[s]) for shape, dtype, s in entries]

    def _tensor(self, node, output, _=0):
        return self.tensors[self.graph["node_row_ptr"][node] + output]

    def set_input(self, name, array):
        target = self._tensor(self.arguments[name], 0)
        assert (target.size, target.dtype) == (array.size, array.dtype)
        target[...] = array.reshape(target.shape)

    def run(self, inputs):
        for name, array in inputs.items():
            self.set_input(name, array)
        for number, node in enumerate(self.graph["nodes"]):
            if node["op"] == "tvm_op" and node["attrs"]["func_name"] != "__nop":
                arrays = [self._tensor(*source) for source in node["inputs"]]
                count = int(node["attrs"]["num_outputs"])
                arrays += [self._tensor(number, output) for output in range(count)]
                self.call(node["attrs"]["func_name"], arrays)
        return [self._tensor(*head).copy() for head in self.graph["heads"]]

    def call(self, name, arrays, code=_DLTENSOR_HANDLE):
        tensors, count = [_describe(array) for array in arrays], len(arrays)
        values = (ctypes.c_uint64 * count)(*map(ctypes.addressof, tensors))
        codes = (ctypes.c_int * count)(*[code] * count)
        result, result_code = ctypes.c_uint64(), ctypes.c_int()
        slot = ctypes.c_void_p.in_dll(self.library, "__TVMAPISetLastError")
        slot.value = ctypes.cast(self._set_error, ctypes.c_void_p).value
        pointers = ctypes.byref(result), ctypes.byref(result_code), None
        if self.library[name](values, codes, count, *pointers):
            raise RuntimeError(self.errors.pop().decode())


def _describe(array):
    # Those releases spelt bool as an unsigned integer of one bit.
    code, bits = (1, 1) if array.dtype == bool else (_KINDS[array.dtype.kind], array.itemsize * 8)
    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
    return DLTensor(array.ctypes.data, (1, 0), array.ndim, code, bits, 1, shape)
