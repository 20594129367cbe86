"""The command line. Commands parse, call and print; the work is done elsewhere."""

import gc
import os
import sys

from tvmpack.cache import shortcut


def main() -> None:
    _open_closed_streams()
    if sys.argv[1:2] != ["build"] or not shortcut.replay():
        gc.set_threshold(20_000)  # imports make many objects, and little garbage
        sys.setswitchinterval(0.001)  # a thread that hashes or copies needs Python only briefly
        if sys.argv[1:2] == ["build"] and (changed := shortcut.expected_changes()) is not None:
            from tvmpack.forking import start_early

            start_early(with_onnx=any(".onnx" in path for path in changed))
        from tvmpack.cli import app

        try:
            app.main()
        finally:
            gc.freeze()  # or Python would search them all for garbage as it ends


def _open_closed_streams() -> None:
    """Else the next file to be opened would take the number of one, and get its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
