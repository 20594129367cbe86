"""Outputs whose shapes depend on the data: the call writes them, and Python returns views."""

from __future__ import annotations

import ctypes
import dataclasses
import math
import sys
from typing import Any

import numpy as np

from tvmpack.loader.dlpack import DLTensor


class Description:
    """A copy of a `DLTensor` that a call may change. PyTorch's own points into its tensor."""

    def __init__(self, address: int) -> None:
        self._tensor = tensor = DLTensor.from_buffer_copy(DLTensor.from_address(address))
        sizes = ctypes.c_int64 * tensor.ndim
        self._shape = sizes(*tensor.shape[: tensor.ndim])
        self._given = tensor.strides[: tensor.ndim] if tensor.strides else None
        self._strides = None if self._given is None else sizes(*self._given)
        tensor.shape = self._shape
        if self._strides is not None:
            tensor.strides = self._strides
        self.address = ctypes.addressof(tensor)

    def view_of(self, output: Any) -> Any:
        """The part of `output` that the call has filled."""
        shape, torch = tuple(self._shape), sys.modules.get("torch")
        if shape == tuple(output.shape):
            return output
        if dataclasses.is_dataclass(output) and not isinstance(output, type):  # an OpenclTensor
            strides = None if self._strides is None else tuple(self._strides)
            return dataclasses.replace(output, shape=shape, strides=strides)
        is_torch = torch and isinstance(output, torch.Tensor)
        if not is_torch and not hasattr(output, "reshape"):
            output = np.from_dlpack(output)
        if self._strides is not None and self._strides[:] == self._given:
            return output[tuple(map(slice, shape))]
        return output.reshape(-1)[: math.prod(shape)].reshape(shape)
