"""Tell a fault from a refusal: anything but one of tvmpack's messages, or taking too long."""

import io
import signal
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from tvmpack.errors import InternalError, TvmpackError

CPU_SECONDS = 5


class Hang(BaseException):
    """No handler of the reader's can swallow it."""


def _stop(*_):
    raise Hang(f"more than {CPU_SECONDS} s")


def attempt(step, *arguments):
    """A refusal by one reader must not hide the input from the next."""
    try:
        return step(*arguments)
    except InternalError:
        raise
    except TvmpackError:
        return None


def fault(parser, content):
    """The exception that reading `content` should not have raised, or None."""
    before = signal.signal(signal.SIGVTALRM, _stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            attempt(parser.read, content)
    except (Exception, Hang) as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    return None


def signature(error):
    """Faults of one type in one function count as one."""
    frames = traceback.extract_tb(error.__traceback__)
    last = ([f for f in frames if "tvmpack" in Path(f.filename).parts[-4:-1]] or frames)[-1]
    return f"{type(error).__name__}-{Path(last.filename).stem}-{last.name.strip('<>')}"
