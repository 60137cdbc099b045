"""Runs strict mypy on the source. mypy cannot see the folder mapping, so it is given a tree of links."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> int:
    tree = ROOT / "build" / "mypy"
    package = tree / "ggufsmith"
    package.mkdir(parents=True, exist_ok=True)
    for link in package.iterdir():
        link.unlink()
    for target in (*(ROOT / "convert").iterdir(), ROOT / "archs", ROOT / "quant"):
        (package / target.name).symlink_to(target)
    environment = {**os.environ, "MYPYPATH": str(tree)}
    scripts = sorted(map(str, (ROOT / "tools").glob("*.py")))
    command = [sys.executable, "-m", "mypy", str(package), *scripts]
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
