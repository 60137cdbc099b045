"""Installs conda-forge's llama.cpp into a folder, with or without conda on the machine.

py-rattler, the conda project's own library, does the work that conda would.
"""

import argparse
import asyncio
import os
from pathlib import Path

import rattler

# The build that the tests' tolerances and the docs' limits were established on.
PACKAGE = "llama.cpp ==9222 cpu*"


async def install(prefix: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"], [PACKAGE], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="the programs land in its bin folder")
    asyncio.run(install(parser.parse_args().prefix.absolute()))
    # One of rattler's threads can crash the interpreter while it shuts down.
    os._exit(0)


if __name__ == "__main__":
    main()
