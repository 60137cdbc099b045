"""Rewrites the table of models in docs/models.md from the registry."""

import argparse
import re
from pathlib import Path

from ggufsmith.archs import Architecture, registry

HEADER = "| A published model | Classes in `config.json` | Name in llama.cpp | Runs in build 9222 |\n"


def row(known: Architecture) -> str:
    classes = ", ".join(f"`{name}`" for name in known.classes)
    return f"| {known.hub_id} | {classes} | `{known.name}` | {'no' if known.newer_build else 'yes'} |\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=Path(__file__).parents[1] / "docs/models.md")
    page = parser.parse_args().page
    families = [known for known in registry.built_in() if known.file_kind == "text"]
    families.sort(key=lambda known: known.classes[0].lower())
    table = HEADER + "|---|---|---|---|\n" + "".join(map(row, families))
    text, found = re.subn(rf"{re.escape(HEADER)}(\|.*\n)*", table, page.read_text(encoding="utf-8"))
    if found != 1:
        parser.error(f"{page} must have one table that starts with {HEADER}")
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
