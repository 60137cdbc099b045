"""Takes a model's name apart as GGUF's naming convention does.

The gguf package has these rules too, and the tests hold ours to them. Importing it would cost a tenth of a
small conversion's time, and a new release of it could rename everybody's files.
"""

import re
from dataclasses import dataclass

_VERSION = re.compile(r"(v|iter)?\d+(\.\d+)*", re.IGNORECASE)
_ENCODING = re.compile(r"i?q\d(_\w)*|b?fp?(16|32)", re.IGNORECASE)
_SIZE = re.compile(r"(a|\d+x)?\d+([._]\d+)?[kmbt]\d?|small|mini|medium|large|x?xl", re.IGNORECASE)
_TUNING = re.compile(r"chat|instruct|vision|lora", re.IGNORECASE)
_UNITS = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}


@dataclass(frozen=True)
class NameParts:
    """`ibm/granite-3.1-2b-instruct-v2` has all of these. The fields are named as GGUF's keys."""

    name: str
    organization: str | None = None
    basename: str | None = None
    finetune: str | None = None
    version: str | None = None
    size_label: str | None = None


def titled(text: str) -> str:
    """Words for hyphens, with capitals for all but versions and sizes."""
    words = text.replace("-", " ").split()
    return " ".join(
        word.title() if word.islower() and not re.fullmatch(r"v\d+(\.\d+)*|\d.*", word) else word
        for word in words
    )


def name_parts(model_id: str, parameters: int) -> NameParts:
    """`parameters`, unless 0, tells a size such as 8B from a context length such as 128k."""
    if " " in model_id:
        return NameParts(model_id)
    organization, name = model_id.split("/", 1) if "/" in model_id else (None, model_id)
    if organization is not None and organization.startswith("."):
        organization = None
    words = [
        _classified(word, index == 0, parameters) for index, word in enumerate(filter(None, name.split("-")))
    ]
    if any(kind == "size_label" and not word.isalpha() for word, kind in words):
        words = [(word, "" if kind == "size_label" and word.isalpha() else kind) for word, kind in words]

    # The base name is the leading run of plain words and numbers, less the numbers at its end.
    end = next(
        (
            index
            for index, (word, kind) in enumerate(words)
            if kind != "version" and (kind or not word[0].isalpha())
        ),
        len(words),
    )
    if end == len(words):
        while end and words[end - 1][1] == "version":
            end -= 1

    def joined(*kinds: str) -> list[str]:
        return [word for word, kind in words[end:] if kind in kinds]

    finetune, version, size = joined("finetune", ""), joined("version"), dict.fromkeys(joined("size_label"))
    base = [word for word, _ in words[:end]] if finetune or version or size else []
    return NameParts(
        name, organization, *("-".join(part) or None for part in (base, finetune, version, size))
    )


def _classified(word: str, is_first: bool, parameters: int) -> tuple[str, str]:
    if _VERSION.fullmatch(word):
        return word, "version"
    if _ENCODING.fullmatch(word):
        return word, "encoding"
    if not is_first and _TUNING.fullmatch(word):
        return word, "finetune"
    if is_first or not _SIZE.fullmatch(word):
        return word, ""
    word = word.replace("_", ".")
    if word[-1].isdecimal():
        word = f"{word[:-2]}.{word[-1]}{word[-2]}"  # 7b1 stands for 7.1B
    number, unit = word[:-1], word[-1].upper()
    if not number[-1].isdecimal():
        return word, "size_label"
    is_plain = re.fullmatch(r"\d+(\.\d+)?", number)
    if (
        parameters
        and is_plain
        and abs(float(number) * _UNITS.get(unit, 0) - parameters) > 7 * parameters // 8
    ):
        return number + unit.lower(), "finetune"
    return number + unit, "size_label"


def size_label(total: int, shared: int, per_expert: int, experts: int) -> str:
    """Such as 135M, or 32x89M for 32 experts of which one, with the shared weights, makes 89 million."""
    count = shared + per_expert if experts else total
    unit = next((unit for unit in "TBM" if count > _UNITS[unit]), "K")
    scaled = count * (1 / _UNITS[unit])
    decimals = 2 if round(scaled) == 0 else 1 if round(scaled) < 10 else 0
    return f"{f'{experts}x' if experts else ''}{scaled:.{decimals}f}{unit}"
