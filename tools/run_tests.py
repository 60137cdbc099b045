"""Sets up all that the tests need, inside the checkout, and runs them. Arguments go to pytest.

It needs only Python and a C compiler. On Debian and Ubuntu it also installs the Arm cross-compiler and qemu.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
LLAMA_CPP = ROOT / ".cache" / "llama.cpp"
LLAMA_BIN_VARIABLE = "GGUFSMITH_LLAMA_BIN"
ARM_TOOLS = {
    "qemu-aarch64": ["qemu-user"],
    "aarch64-linux-gnu-gcc": ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"],
}


def run(*command: str | Path) -> None:
    print("+", *command, flush=True)
    if code := subprocess.run(command, cwd=ROOT, check=False).returncode:
        sys.exit(f"That command ended with status {code}.")


def install_arm_tools() -> None:
    packages = [package for tool, names in ARM_TOOLS.items() if not shutil.which(tool) for package in names]
    if not packages:
        return
    if not shutil.which("apt-get"):
        print(f"The NEON tests will fail without {' and '.join(ARM_TOOLS)}.", file=sys.stderr)
        return
    apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
    run(*apt, "update", "-qq")
    run(*apt, "install", "-y", "-qq", *packages)


def install_python_packages() -> None:
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    # This also rebuilds the C extensions, so the tests never run stale ones.
    run(PYTHON, "-m", "pip", "install", "--quiet", "--editable", ".[test]")


def install_llama_cpp() -> None:
    if LLAMA_BIN_VARIABLE in os.environ:
        return
    finished = LLAMA_CPP / "installed"
    if not finished.exists():
        run(PYTHON, "tools/install_llama_cpp.py", LLAMA_CPP)
        finished.touch()
    os.environ[LLAMA_BIN_VARIABLE] = str(LLAMA_CPP / ("Library/bin" if sys.platform == "win32" else "bin"))


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this is the script that an older Python would meet first)
        sys.exit("ggufsmith needs Python 3.11 or later.")
    install_arm_tools()
    install_python_packages()
    install_llama_cpp()
    os.environ["PATH"] = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"
    # Tiny models gain nothing from torch's threads, which spin when tests run side by side.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    run(PYTHON, "-m", "pytest", *sys.argv[1:])


if __name__ == "__main__":
    main()
