"""Lists and tables, as messages and reports show them."""

from collections.abc import Iterable, Sequence


def listed(items: Sequence[object], shown: int = 1, separator: str = ", ") -> str:
    """The first few items, and how many are left out."""
    more = f" (and {len(items) - shown:,} more)" if len(items) > shown else ""
    return separator.join(map(str, items[:shown])) + more


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, markdown: bool = False) -> str:
    """Aligned columns. One whose cells all start with a digit is aligned to the right."""
    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        width = max(map(len, [title, *cells]))
        numeric = all(cell[:1].isdigit() or cell in ("", "-") for cell in cells)
        rule = ["-" * (width - 1) + (":" if numeric else "-")] if markdown else []
        columns.append(
            [cell.rjust(width) if numeric else cell.ljust(width) for cell in (title, *rule, *cells)]
        )
    lines = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(line)} |" if markdown else "  ".join(line).rstrip() for line in lines)
