"""Sets up all that the tests need, inside the checkout, and runs them. Arguments go to pytest.

It needs only Python, Make, and compilers for C and C++. On Debian and Ubuntu it also installs the Arm
cross-compiler and qemu.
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
CACHE = ROOT / ".cache"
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


def provide_llama_cpp(variable: str, script: str, prefix: Path, programs: str = "bin") -> None:
    """Points the variable at a build's programs, which the script makes once, unless it is set already."""
    if variable in os.environ:
        return
    finished = prefix / "installed"
    if not finished.exists():
        run(PYTHON, script, prefix)
        finished.touch()
    os.environ[variable] = str(prefix / programs)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this is the script that an older Python would meet first)
        sys.exit("ggufsmith needs Python 3.11 or later.")
    install_arm_tools()
    install_python_packages()
    conda_programs = "Library/bin" if sys.platform == "win32" else "bin"
    provide_llama_cpp(
        "GGUFSMITH_LLAMA_BIN", "tools/install_llama_cpp.py", CACHE / "llama.cpp", conda_programs
    )
    provide_llama_cpp(
        "GGUFSMITH_NEWER_LLAMA_BIN", "tools/build_newer_llama_cpp.py", CACHE / "llama.cpp-newer"
    )
    os.environ["PATH"] = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"
    # Tiny models gain nothing from torch's threads, which spin when tests run side by side.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    run(PYTHON, "-m", "pytest", *sys.argv[1:])


if __name__ == "__main__":
    main()
