"""The source's own embeddings or scores, from transformers in f32."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from ggufsmith.archs.modules import MODULES_KEY, Modules
from ggufsmith.archs.view import Source
from ggufsmith.base import system
from ggufsmith.errors import UnsupportedError, reported_as
from ggufsmith.model.loading import Model
from ggufsmith.runner.source_logits import quiet_transformers
from ggufsmith.runner.text import load_tokenizer
from ggufsmith.source.checkpoint import Checkpoint
from ggufsmith.source.view_reading import read_f32

# Four bytes a weight, and as many for the copy that it is loaded from.
_BYTES_A_WEIGHT = 8
_TOKENIZER_FILES = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
)


def source_ids(checkpoint: Checkpoint, text: str, *, framed: bool) -> list[int]:
    plainly = {"add_special_tokens": framed, "split_special_tokens": True}
    names = checkpoint.files.names()
    if "tokenizer.json" in names:
        return list(load_tokenizer(checkpoint.files)(text, **plainly)["input_ids"])
    about = "transformers cannot load the tokenizer"
    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        for name in names:
            if name in _TOKENIZER_FILES or name.endswith((".model", "added_tokens.json")):
                Path(folder, name).write_bytes(checkpoint.files.bytes(name) or b"")
        with reported_as(UnsupportedError, Exception, about=about):
            config = _config(checkpoint)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
        return list(tokenizer(text, **plainly)["input_ids"])


def source_embeddings(model: Model, ids: list[int], *, scores: bool, as_saved: bool) -> NDArray[np.float32]:
    """One row for the text or, from a model without pooling, one for each token."""
    checkpoint = model.checkpoint
    assert checkpoint is not None
    modules, batch = Modules.of(checkpoint.config), torch.tensor([ids])
    needed = _BYTES_A_WEIGHT * model.parameters
    if needed > (system.available_memory() or needed):
        raise UnsupportedError(
            f"transformers needs {needed / 1e9:.0f} GB for this model. Leave out --logits."
        )
    with quiet_transformers(), torch.no_grad():
        if not scores:
            rows = _loaded(checkpoint, transformers.MODEL_MAPPING, as_saved)(batch).last_hidden_state[0]
            pooled = {"mean": rows.mean(0, keepdim=True), "cls": rows[:1], "lasttoken": rows[-1:]}
            rows = pooled[modules.pooling] if modules.pooling else rows
            for dense in modules.dense:
                rows = rows @ _read(checkpoint, dense.weight).T
        elif modules.answers and "score.weight" not in checkpoint.tensors:
            classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if "vision_config" in checkpoint.config:
                classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            logits = _loaded(checkpoint, classes, as_saved)(batch).logits
            rows = logits[:, -1, list(modules.answers)]
        else:
            classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
            rows = _loaded(checkpoint, classes, as_saved)(batch).logits
        if scores and model.metadata.get(f"{model.architecture}.attention.causal", True):
            # llama.cpp gives a decoder's scores as probabilities.
            rows = (rows if rows.shape[1] > 1 else torch.cat([rows, torch.zeros_like(rows)], 1)).softmax(1)
    result: NDArray[np.float32] = rows.numpy()
    return result


def _config(checkpoint: Checkpoint) -> Any:
    settings = {
        key: value
        for key, value in checkpoint.config.items()
        if key not in (MODULES_KEY, "quantization_config")
    }
    return transformers.AutoConfig.for_model(**settings)


def _read(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    return torch.tensor(read_f32(Source(name, checkpoint.tensors[name].shape), checkpoint.tensors))


def _loaded(checkpoint: Checkpoint, classes: Any, as_saved: bool) -> Any:
    """transformers reads the folder itself where it can, and then shares nothing with our conversion."""
    folder = checkpoint.folder if as_saved and not checkpoint.config.get("quantization_config") else None
    names = (name for name in checkpoint.tensors if not name.endswith("_ids"))
    weights = None if folder else {name: _read(checkpoint, name) for name in names}
    with reported_as(UnsupportedError, Exception, about="transformers cannot load the source"):
        config = _config(checkpoint)
        live, loading = classes[type(config)].from_pretrained(
            folder,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
    if missing := sorted(name for name in loading["missing_keys"] if not name.startswith("pooler.")):
        raise UnsupportedError(f"transformers finds no {missing[0]} in the source. Leave out --logits.")
    return live.eval()
