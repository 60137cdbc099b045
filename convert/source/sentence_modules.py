"""The modules that sentence-transformers runs after a model, as its modules.json lists them."""

from collections.abc import Iterator
from typing import Any

from ggufsmith.archs.config import shown
from ggufsmith.archs.modules import POOLINGS, Dense, Modules
from ggufsmith.base.context import Context
from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.source.repository import Repository, check_inside
from ggufsmith.source.stored import Stored
from ggufsmith.source.weights import read_weight_files

MODULES_JSON = "modules.json"
# Before version 5.4, each mode had a flag of its own.
_FLAG = "pooling_mode_"
_FLAGGED_MODES = {"mean_tokens": "mean", "cls_token": "cls"}
# llama.cpp normalises by default, and dropout does nothing outside training.
_NEED_NOTHING = ("Transformer", "Normalize", "Dropout")


def read_modules(repository: Repository, ctx: Context) -> Modules:
    if not repository.has(MODULES_JSON):
        return Modules()
    pooling, dense = None, []
    answers: tuple[int, ...] = ()
    for kind, folder in _listed(repository):
        if kind == "Pooling":
            pooling = _pooling(*_config(repository, folder), ctx)
        elif kind == "Dense":
            dense.append(_dense(folder, *_config(repository, folder)))
        elif kind == "LogitScore":
            answers = _answers(*_config(repository, folder), ctx)
        elif kind not in _NEED_NOTHING:
            ctx.note(
                f"{repository.files.describe(MODULES_JSON)} lists a module of the type {shown(kind)}, which "
                "llama.cpp cannot run. The file's output is not this model's until you apply that yourself."
            )
    _note_preparation(repository, ctx)
    return Modules(pooling, tuple(dense), answers)


def dense_tensors(repository: Repository, dense: Dense, ctx: Context) -> dict[str, Stored]:
    names = [f"{dense.folder}/{name}" for name in ("model.safetensors", "pytorch_model.bin")]
    name = next(filter(repository.has, names), None)
    if name is None:
        raise SourceError(f"{repository.files.describe(names[0])} is missing; copy or download it")
    tensors = read_weight_files(repository, [name], ctx).tensors
    if "linear.weight" not in tensors:
        raise SourceError(f"{repository.files.describe(name)} has no linear.weight; save the model again")
    return {f"{dense.folder}.{name}": tensor for name, tensor in tensors.items()}


def _listed(repository: Repository) -> Iterator[tuple[str, str]]:
    """Each module's class and folder."""
    origin, entries = repository.files.describe(MODULES_JSON), repository.files.json(MODULES_JSON)
    for entry in entries if isinstance(entries, list) else [None]:
        if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
            raise SourceError(
                f"{origin} must list modules, each with a type and a path; save the model again"
            )
        yield entry["type"].rpartition(".")[2], check_inside(entry.get("path", ""), origin)


def _config(repository: Repository, folder: str) -> tuple[dict[str, Any], str]:
    name = f"{folder}/config.json"
    config = repository.files.json_object(name) if folder else None
    if config is None:
        raise SourceError(
            f"{repository.files.describe(name)} is missing, though {MODULES_JSON} lists that module; "
            "copy or download the model with its subfolders"
        )
    return config, repository.files.describe(name)


def _pooling(config: dict[str, Any], origin: str, ctx: Context) -> str:
    flagged = [key.removeprefix(_FLAG) for key, value in config.items() if key.startswith(_FLAG) and value]
    stated = config.get("pooling_mode") or [_FLAGGED_MODES.get(flag, flag) for flag in flagged]
    mode = " and ".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if mode not in POOLINGS:
        raise UnsupportedError(
            f"{origin}: the pooling mode is {mode[:80] or 'not given'}, and llama.cpp has only "
            f"{', '.join(POOLINGS)}, one at a time. To pool by yourself, remove {MODULES_JSON}: "
            "llama.cpp then gives a vector for each token"
        )
    if config.get("include_prompt") is False and mode != "lasttoken":
        ctx.note(
            f"{origin} leaves the prompt out of the pooling, which llama.cpp cannot: "
            "the vectors of texts with a prompt differ from the model's own."
        )
    return mode


def _answers(config: dict[str, Any], origin: str, ctx: Context) -> tuple[int, ...]:
    stated = (config.get(f"{answer}_token_id") for answer in ("true", "false"))
    ids = tuple(number for number in stated if type(number) is int and number >= 0)
    if len(ids) == 2:
        return ids
    ctx.note(
        f"{origin} does not name both a true and a false token, and llama.cpp can only weigh one against the "
        "other. The file does not give this model's scores."
    )
    return ()


def _dense(folder: str, config: dict[str, Any], origin: str) -> Dense:
    inputs, outputs = config.get("in_features"), config.get("out_features")
    if type(inputs) is not int or type(outputs) is not int or min(inputs, outputs) < 1:
        raise SourceError(f"{origin} must give in_features and out_features; save the model again")
    # The defaults are a bias and tanh.
    is_linear = str(config.get("activation_function")).endswith("Identity")
    has_more = config.get("bias", True) or config.get("use_residual")
    return Dense(folder, inputs, outputs, is_linear and not has_more)


def _note_preparation(repository: Repository, ctx: Context) -> None:
    """What sentence-transformers does to a text before its tokenizer sees it."""
    files = repository.files
    if (files.json_object("sentence_bert_config.json") or {}).get("do_lower_case"):
        ctx.note(
            "sentence-transformers lowers the case of each text for this model. Do so for llama.cpp too."
        )
    settings = files.json_object("config_sentence_transformers.json") or {}
    prompts = settings.get("prompts")
    if prompt := isinstance(prompts, dict) and prompts.get(str(settings.get("default_prompt_name"))):
        ctx.note(f"sentence-transformers puts {prompt!r:.200} before each text. Do so for llama.cpp too.")
