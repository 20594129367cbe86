"""Import other runtimes so that they report nothing. By default both call their makers."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import Any


def onnxruntime() -> Any:
    # Only the variable, read when the library starts, also stops its first event and its uploader.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module = import_module("onnxruntime")
    module.disable_telemetry_events()
    return module


def openvino() -> Any:
    # It sends an event as it is imported, unless this package cannot be.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_module("openvino")
