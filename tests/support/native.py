"""C kernels built for 64-bit ARM with a driver from tests/native, and run there or under qemu-user."""

import atexit
import functools
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
C_SOURCE = ROOT / "quant" / "csrc"
_ON_ARM = platform.machine().lower() in ("aarch64", "arm64")
_FLAGS = (
    "-std=c11",
    "-O3",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-pthread",
    "-Wall",
    "-Wextra",
    "-Werror",
)


def _tool(name, package):
    found = shutil.which(name)
    assert found, f"{name} is missing: install Debian's {package}"
    return found


def _call(command, input=b""):
    # The sanitizers preload their runtime for Python's sake, and qemu cannot run under it.
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    done = subprocess.run(list(map(str, command)), input=input, capture_output=True, env=environment)
    assert done.returncode == 0, (
        f"exit status {done.returncode}: {done.stderr.decode(errors='replace')[-3000:]}"
    )
    return done.stdout


@functools.cache
def build(driver, *sources):
    """The program made of tests/native/`driver` and `sources`, which are relative to quant/csrc."""
    folder = Path(tempfile.mkdtemp(prefix="ggufsmith-native-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    program = folder / Path(driver).stem
    compiler = ["cc"] if _ON_ARM else [_tool("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"), "-static"]
    files = [ROOT / "tests" / "native" / driver, *(C_SOURCE / source for source in sources)]
    _call([*compiler, *_FLAGS, f"-I{C_SOURCE}", *files, "-lm", "-o", program])
    return program


def run(program, *args, input=b"", cpu="max"):
    """The program's standard output. `cpu` is one of qemu's, and an ARM machine runs it on its own."""
    emulator = [] if _ON_ARM else [_tool("qemu-aarch64", "qemu-user"), "-cpu", cpu]
    return _call([*emulator, program, *args], input)
