"""The small files beside the weights: config, tokenizer, chat templates, model card."""

import re
from abc import ABC, abstractmethod
from builtins import bytes as Bytes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ggufsmith.base.text import decode_json, decode_text, json_object
from ggufsmith.errors import SourceError, reported_as

# The largest published tokenizer.json has about 35 MB.
MAX_FILE_BYTES = 256 << 20
TEMPLATE_FOLDER = "additional_chat_templates"
_MODEL_FILES = ("config.json", "README.md")
# The model's own if it has them, and else those that were saved with the tokenizer.
_EITHER = ("generation_config.json", "preprocessor_config.json", "processor_config.json")
_HOLDS_TOKENS = re.compile("token|vocab|tekken|template")


class Files(ABC):
    """Files by name, wherever they are. Each reader gives None for a file that is absent."""

    @abstractmethod
    def names(self) -> list[str]:
        """Sorted names of the top level and of the folder of chat templates."""

    @abstractmethod
    def bytes(self, name: str) -> Bytes | None: ...

    @abstractmethod
    def describe(self, name: str) -> str:
        """How a message names this file."""

    def text(self, name: str) -> str | None:
        data = self.bytes(name)
        return None if data is None else decode_text(data, self.describe(name))

    def json(self, name: str) -> Any:
        data = self.bytes(name)
        return None if data is None else decode_json(data, self.describe(name))

    def json_object(self, name: str) -> dict[str, Any] | None:
        data, code_page = self.bytes(name), not _HOLDS_TOKENS.search(name)
        return None if data is None else json_object(data, self.describe(name), code_page=code_page)


class FolderFiles(Files):
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def names(self) -> list[str]:
        with reported_as(SourceError, OSError, about=f"cannot list {self.path}"):
            entries = [*self.path.iterdir(), *self.path.glob(f"{TEMPLATE_FOLDER}/*")]
            return sorted(entry.relative_to(self.path).as_posix() for entry in entries if entry.is_file())

    def bytes(self, name: str) -> Bytes | None:
        path = self.path / name
        with reported_as(SourceError, OSError, about=f"cannot read {path}"):
            return read_bytes(path) if path.is_file() or path.is_symlink() else None

    def describe(self, name: str) -> str:
        return str(self.path / name)


class MemoryFiles(Files):
    def __init__(self, contents: Mapping[str, Bytes]) -> None:
        self._contents = dict(contents)

    def names(self) -> list[str]:
        return sorted(self._contents)

    def bytes(self, name: str) -> Bytes | None:
        return self._contents.get(name)

    def describe(self, name: str) -> str:
        return name


class WithTokenizer(Files):
    """A checkpoint's files with another's tokenizer. The two tokenizers are never mixed."""

    def __init__(self, model: Files, tokenizer: Files) -> None:
        self._model = model
        self._tokenizer = tokenizer

    def names(self) -> list[str]:
        held = {files: set(files.names()) for files in (self._model, self._tokenizer)}
        everything = held[self._model] | held[self._tokenizer]
        return sorted(name for name in everything if name in held[self._holder(name)])

    def bytes(self, name: str) -> Bytes | None:
        return self._holder(name).bytes(name)

    def describe(self, name: str) -> str:
        return self._holder(name).describe(name)

    def _holder(self, name: str) -> Files:
        if name in _EITHER:
            return self._model if name in self._model.names() else self._tokenizer
        return self._model if name in _MODEL_FILES else self._tokenizer


def read_bytes(path: str | Path) -> Bytes:
    path = Path(path)
    if path.is_symlink() and not path.exists():
        raise SourceError(f"{path} is a link to a file that is gone; copy or download it again")
    with reported_as(SourceError, OSError, about=f"cannot read {path}"), path.open("rb") as file:
        check_small(path.stat().st_size, str(path))
        data = file.read()
    refuse_lfs_pointer(data, str(path))
    return data


def read_text(path: str | Path) -> str:
    return decode_text(read_bytes(path), str(path))


def read_json(path: str | Path) -> Any:
    return decode_json(read_bytes(path), str(path))


def check_small(size: int, where: str) -> None:
    if size > MAX_FILE_BYTES:
        raise SourceError(f"{where} has {size:,} bytes, and the limit for such a file is {MAX_FILE_BYTES:,}")


def refuse_lfs_pointer(start: Bytes, where: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise SourceError(f"{where} is a git-lfs pointer, not the file itself; run `git lfs pull` there")
