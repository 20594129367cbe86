"""Have zig make the C libraries that the tests link with, which takes minutes of one core.

CI runs it beside its installs, which leave a core idle. It needs no package but ziglang.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from tvmpack.toolchain import bundled
from tvmpack.triple import Triple

# With the flags of `runners/program.py`.
PROGRAMS = {
    "x86_64-windows-gnu": "-lshell32",
    "armv7a-linux-musleabihf": "-static",
    "x86_64-linux-musl": "-static",
    "aarch64-linux-musl": "-static",
    "riscv64-linux-musl": "-static",
}


def warm(triple):
    with tempfile.TemporaryDirectory() as work:
        Path(work, "main.c").write_text("int main(void) { return 0; }\n")
        command = [*bundled.command(Triple.parse(triple)), "-O2", "-s", "main.c", PROGRAMS[triple]]
        environment = os.environ | bundled.variables(Path(work))
        run = partial(subprocess.run, cwd=work, env=environment, stderr=subprocess.DEVNULL)
        if run([*command, bundled.WITHOUT_HELPERS]).returncode:
            run(command, check=True)


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(warm, sys.argv[1:] or PROGRAMS))
