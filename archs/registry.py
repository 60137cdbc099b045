"""Finds the architecture of a config, among ours and those that other packages register."""

import importlib
import pkgutil
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from ggufsmith.archs import families, vision
from ggufsmith.archs.config import shown, text_model_config
from ggufsmith.archs.declaration import COMPANIONS, MAIN_KINDS, Architecture, FileKind
from ggufsmith.archs.drafts import draft_of
from ggufsmith.archs.traits import Tokenizer
from ggufsmith.errors import SourceError, UnsupportedError

ENTRY_POINT_GROUP = "ggufsmith.architectures"

# llama.cpp loads these, and computes something else than transformers does.
_COMPUTED_DIFFERENTLY = {
    ("PhimoeForCausalLM", "phimoe"): (
        "Phi-MoE picks and weighs its experts with SparseMixer, where llama.cpp takes a plain softmax"
    ),
}


def _declared_in(holder: object) -> list[Architecture]:
    if isinstance(holder, Architecture):
        return [holder]
    return [value for value in vars(holder).values() if isinstance(value, Architecture)]


@cache
def built_in() -> tuple[Architecture, ...]:
    modules = (
        importlib.import_module(f"{package.__name__}.{name}")
        for package in (families, vision)
        for name in sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    )
    found = (known for module in modules for known in _declared_in(module))
    # The first that fits is taken, so those with a condition come first.
    return tuple(sorted(found, key=lambda known: not known.only_if))


def _with_usual_tokenizer(plugged: Architecture) -> Architecture:
    """A plug-in under the name of a built-in family has that family's tokenizer, unless it states one."""
    usual = next((known for known in built_in() if known.name == plugged.name), plugged)
    return replace(plugged, tokenizer=usual.tokenizer) if plugged.tokenizer == Tokenizer() else plugged


@cache
def _plug_ins() -> tuple[tuple[Architecture, ...], tuple[str, ...]]:
    """What other packages register, and why some of it did not load."""
    from importlib.metadata import entry_points  # Slow, and most runs never get here.

    found: list[Architecture] = []
    failures: list[str] = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            declared = _declared_in(entry.load())
            if not declared:
                raise TypeError("it declares no architecture")
            found += map(_with_usual_tokenizer, declared)
        except Exception as error:  # Other people's code may raise anything.
            failures.append(f"the plug-in {entry.name} ({entry.value}) did not load: {error!r}")
    return tuple(found), tuple(failures)


def architectures() -> Iterator[Architecture]:
    """Ours first, so that a plug-in cannot change how a known model converts."""
    yield from built_in()
    yield from _plug_ins()[0]


def named(name: object) -> Iterator[Architecture]:
    """The declarations that write this `general.architecture`."""
    return (
        known
        for known in architectures()
        if isinstance(name, str) and name in (known.name, *known.other_names)
    )


def plug_in_failures() -> tuple[str, ...]:
    return _plug_ins()[1]


def supported() -> list[tuple[str, str]]:
    """Each Hugging Face class with its name in llama.cpp."""
    return sorted(
        {
            (name, known.name)
            for known in architectures()
            if known.file_kind in (*MAIN_KINDS, "projector")
            for name in known.classes
        }
    )


def _class_key(name: str) -> str:
    """The same for a model, its base model without a head, and the name that FSDP saves it under."""
    name = name.removeprefix("FSDP").lower()
    return f"{name.removesuffix('model')}forcausallm" if name.endswith("model") else name


def _identity(config: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The config's class names and model types."""
    if not isinstance(config, Mapping):
        raise SourceError("config.json must hold an object")
    classes = config.get("architectures") or []
    classes = [classes] if isinstance(classes, str) else classes
    if not isinstance(classes, list | tuple) or not all(isinstance(name, str) for name in classes):
        raise SourceError(
            f"config.json: architectures is {shown(classes)}, but must be a list of class names"
        )
    types = [config.get("model_type"), text_model_config(config).get("model_type")]
    model_types = [name for name in types if isinstance(name, str) and name]
    if not classes and not model_types:
        raise SourceError(
            "config.json has neither architectures nor model_type: add one from the original config"
        )
    return list(classes), model_types


def declarations_of(config: Mapping[str, Any]) -> Iterator[Architecture]:
    """Those of every kind of file that this config's checkpoint can give.

    By class name. The model type decides only if no class is named, since another class is other code.
    """
    kinds = set()
    for known in _matching(config, *_identity(config)):
        kinds.add(known.file_kind)
        yield known
    if kinds == {"projector"} and isinstance(inner := text_model_config(config).get("model_type"), str):
        # Such a class wraps any text model.
        yield from (known for known in _matching(config, [], [inner]) if known.file_kind == "text")


def _matching(
    config: Mapping[str, Any], classes: list[str], model_types: list[str]
) -> Iterator[Architecture]:
    keys = {_class_key(name) for name in classes}
    for known in architectures():
        if known.only_if and not config.get(known.only_if):
            continue
        by_type = not classes and set(model_types).intersection(known.model_types)
        if by_type or keys.intersection(map(_class_key, known.classes)):
            yield known
            if known.has_draft:
                yield draft_of(known)


def find(config: Mapping[str, Any], file_kind: FileKind | None = None) -> Architecture:
    """The declaration of this kind of file or, without one, of the model's main file."""
    others = []
    for known in declarations_of(config):
        if known.file_kind in ((file_kind,) if file_kind else MAIN_KINDS):
            return known
        others.append(known.file_kind)
    classes, model_types = _identity(config)
    if not others:
        raise UnsupportedError(_why_not(classes, model_types), *plug_in_failures())
    if file_kind is None and others == ["projector"]:
        inner = shown(text_model_config(config).get("model_type"))
        raise UnsupportedError(
            f"config.json: the text model of {(classes or model_types)[0][:200]} has the model_type {inner}, "
            "which is not supported. Check text_config, or write only the projector with --mmproj",
            *plug_in_failures(),
        )
    given = ", ".join(dict.fromkeys(others))
    advice = f"Ask for a kind that it gives: {given}"
    if file_kind in COMPANIONS:
        flag, _, part = COMPANIONS[file_kind]
        advice = f"It has no {part} that ggufsmith converts, so leave out {flag}. It gives: {given}"
    raise UnsupportedError(
        f"config.json: {(classes or model_types)[0][:200]} gives no {file_kind or 'text'} file. {advice}",
        *plug_in_failures(),
    )


def _why_not(classes: list[str], model_types: list[str]) -> str:
    import difflib

    name = (classes or model_types)[0][:200]
    for (class_name, model_type), why in _COMPUTED_DIFFERENTLY.items():
        if _class_key(name) == _class_key(class_name) or model_type in model_types:
            return f"{name} is refused, because its file would load and give wrong results: {why}"
    known = list(architectures())
    same_type = [one.classes[0] for one in known if set(model_types).intersection(one.model_types)]
    names = {
        _family_in(n): n
        for one in reversed(known)
        for n in (one.classes if classes else one.model_types)[::-1]
    }
    # Another version of a family is another model, and no slip of the pen.
    alike = [n for n in names if re.findall(r"\d", n) == re.findall(r"\d", _family_in(name))]
    nearest = same_type or [names[n] for n in difflib.get_close_matches(_family_in(name), alike, 1, 0.85)]
    hint = f" The nearest is {nearest[0]}." if nearest else ""
    return (
        f"config.json: the architecture {name!r} is not supported.{hint} "
        "If llama.cpp runs it, write a bf16 file with llama.cpp's own convert_hf_to_gguf.py, and give that "
        "to `ggufsmith quantize`. --print-supported-models lists ours, and a plug-in can add one"
    )


def _family_in(name: str) -> str:
    """Without the ending that unrelated classes share."""
    return re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$|_", "", name).lower()
