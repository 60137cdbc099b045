"""What an embedding or reranking model takes from outside its config.json, and the keys that follow."""

import hashlib
import json
import re
from dataclasses import asdict, replace
from typing import Any

from gguf import Keys

from ggufsmith.archs import Tokenizer, registry
from ggufsmith.archs.declaration import Declared
from ggufsmith.archs.modules import MODULES_KEY, POOLING_KEY, RANK, Modules
from ggufsmith.base.context import Context
from ggufsmith.errors import SourceError, UsageError
from ggufsmith.source.checkpoint import Checkpoint, SourceOptions
from ggufsmith.source.sentence_modules import dense_tensors, read_modules
from ggufsmith.vocab.readers import read_vocabulary
from ggufsmith.vocab.tokenizer_config import Settings

DENSE_FLAG = "--sentence-transformers-dense-modules"
_RERANKER_TITLE = re.compile(rb"^# +\S*reranker", re.IGNORECASE | re.MULTILINE)


def with_modules(checkpoint: Checkpoint, reading: SourceOptions, ctx: Context, *, dense: bool) -> Checkpoint:
    """Enters the pooling in the config and, with `dense`, the Dense modules' weights among the tensors."""
    family = registry.find(checkpoint.config).tokenizer
    # A model in memory has no identity, and its only repository is its tokenizer's or adapter's.
    repository = checkpoint.repositories[0] if checkpoint.identity else None
    modules = read_modules(repository, ctx) if repository else Modules()
    if family.rerank_template and not (modules.pooling or modules.answers) and _is_reranker(checkpoint):
        modules = replace(modules, answers=_answers(checkpoint, family, reading, ctx))
    if dense and not modules.dense:
        raise UsageError(
            f"The checkpoint has no modules.json that lists Dense modules. Leave out {DENSE_FLAG}."
        )
    if modules == Modules():
        return checkpoint
    tensors = dict(checkpoint.tensors)
    if dense and repository:
        for module in modules.dense if tensors else ():
            tensors |= dense_tensors(repository, module, ctx)
    elif modules.dense:
        ctx.note(
            f"The file lacks the model's Dense modules ({', '.join(each.folder for each in modules.dense)}), "
            f"so its vectors are not the model's own. {DENSE_FLAG} adds them where llama.cpp can run them."
        )
        modules = replace(modules, dense=())
    config = {**checkpoint.config, MODULES_KEY: asdict(modules)}
    if repository is None:
        return replace(checkpoint, config=config)
    state = json.dumps([checkpoint.identity, config[MODULES_KEY], repository.state()])
    return replace(
        checkpoint,
        config=config,
        tensors=tensors,
        identity=hashlib.sha256(state.encode()).hexdigest(),
        inputs=tuple(dict.fromkeys((*checkpoint.inputs, *repository.inputs()))),
    )


def _is_reranker(checkpoint: Checkpoint) -> bool:
    """Its config is a text generator's, so only its name or its card's title tells."""
    if "reranker" in f"{checkpoint.name} {checkpoint.config.get('_name_or_path')}".lower():
        return True
    try:
        return _RERANKER_TITLE.search(checkpoint.files.bytes("README.md") or b"") is not None
    except SourceError:
        return False


def _answers(
    checkpoint: Checkpoint, family: Tokenizer, reading: SourceOptions, ctx: Context
) -> tuple[int, ...]:
    ids = read_vocabulary(
        Settings(checkpoint.files, checkpoint.config, family, reading.pre_tokenizer, ctx.muted())
    ).ids
    return (ids["yes"], ids["no"]) if "yes" in ids and "no" in ids else ()


def tokenizer_keys(declared: Declared, keys: dict[str, Any]) -> dict[str, Any]:
    """Those that llama.cpp keeps with the vocabulary, though they depend on the model."""
    added: dict[str, Any] = {}
    if keys.get(f"{declared.architecture}.attention.causal") is False:
        types = declared.tensors.get("token_types.weight")
        added[Keys.Tokenizer.TOKEN_TYPE_COUNT] = 1 if types is None else types.shape[0]
    template, key = declared.tokenizer.rerank_template, Keys.Tokenizer.CHAT_TEMPLATE_N.format(name="rerank")
    if template and key not in keys and keys.get(f"{declared.architecture}.{POOLING_KEY}") == RANK:
        added[key] = template
        added[Keys.Tokenizer.CHAT_TEMPLATES] = [*keys.get(Keys.Tokenizer.CHAT_TEMPLATES, ()), "rerank"]
    return added
