"""Runs strict mypy on the source, and import-linter on its layers.

Neither can see the mapping of three folders into one package, so both are given a tree of links.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def linked_package() -> Path:
    package = ROOT / "build" / "links" / "ggufsmith"
    package.mkdir(parents=True, exist_ok=True)
    for link in package.iterdir():
        link.unlink()
    for target in (*(ROOT / "convert").iterdir(), ROOT / "archs", ROOT / "quant"):
        if target.name != "__pycache__":
            (package / target.name).symlink_to(target)
    return package


def main() -> int:
    package = linked_package()
    environment = {**os.environ, "MYPYPATH": str(package.parent)}
    types = [sys.executable, "-m", "mypy", str(package), *sorted(map(str, (ROOT / "tools").glob("*.py")))]
    layers = [str(Path(sys.executable).with_name("lint-imports")), "--no-cache", "--no-logo"]
    codes = [
        subprocess.run(types, cwd=ROOT, env=environment, check=False).returncode,
        subprocess.run(
            layers,
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": "1"},
            check=False,
        ).returncode,
    ]
    return max(codes)


if __name__ == "__main__":
    sys.exit(main())
