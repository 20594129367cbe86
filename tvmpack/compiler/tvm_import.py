"""Import TVM, which takes most of a second, and so only once something needs it."""

from __future__ import annotations

import faulthandler
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Its FFI would take seconds to import PyTorch. Its distributed runtime fails to import in any case.
_LEFT_OUT = ("torch", "tvm.runtime.disco")


def import_tvm() -> None:
    if "tvm" in sys.modules or "torch" in sys.modules:
        return
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(_LEFT_OUT))
    gc.disable()  # all that it makes is kept
    try:
        with _quick_registry():
            import tvm  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
        for name in _LEFT_OUT:
            del modules[name]
    # After TVM's own handler, so that --debug shows both stacks of a crash.
    if faulthandler.is_enabled():
        faulthandler.disable()
        faulthandler.enable()


@contextmanager
def _quick_registry() -> Iterator[None]:
    """The same answers, sooner.

    Fifty modules each list all native functions. Others raise and catch native errors, the first
    of which reads the debug information of every loaded library for its backtrace.
    """
    from tvm_ffi import registry

    find, list_all = registry.get_global_func, registry.list_global_func_names
    listed: list[str] = []

    def names() -> list[str]:
        if find("ffi.FunctionListGlobalNamesFunctor")()(-1) != len(listed):
            listed[:] = list_all()
        return listed

    def function(name: str, *args: Any, **keywords: Any) -> Any:
        return _GUARDS[name](find) if name in _GUARDS else find(name, *args, **keywords)

    registry.get_global_func, registry.list_global_func_names = function, names
    try:
        yield
    finally:
        registry.get_global_func, registry.list_global_func_names = find, list_all
        if api := sys.modules.get("tvm.ir._ffi_api"):
            vars(api).update({name.removeprefix("ir."): find(name) for name in _GUARDS})


def _guarded_get(find: Callable[[str], Any]) -> Callable[[str], Any]:
    known: set[str] = set()

    def get(operator: str) -> Any:
        if operator not in known and len(names := find("ir.ListOpNames")()) != len(known):
            known.update(names)
        if operator not in known:
            raise AttributeError(f"the operator {operator} is not registered")
        return find("ir.GetOp")(operator)

    return get


def _guarded_register(find: Callable[[str], Any]) -> Callable[[str, str, Any, int], None]:
    def register(operator: str, attribute: str, value: Any, level: int) -> None:
        is_name = attribute == "TScriptPrinterName"
        if not is_name or find("ir.OpGetAttr")(find("ir.GetOp")(operator), attribute) != value:
            find("ir.RegisterOpAttr")(operator, attribute, value, level)

    return register


_GUARDS = {"ir.GetOp": _guarded_get, "ir.RegisterOpAttr": _guarded_register}
