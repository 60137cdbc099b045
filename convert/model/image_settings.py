"""What a projector's declaration needs from the files beside config.json."""

from collections.abc import Mapping
from typing import Any

from ggufsmith.archs import registry
from ggufsmith.archs.config import PREPROCESSOR, TOKEN_IDS
from ggufsmith.base.context import Context
from ggufsmith.errors import SourceError
from ggufsmith.source.checkpoint import Checkpoint
from ggufsmith.source.files import Files
from ggufsmith.vocab.readers import read_vocabulary
from ggufsmith.vocab.tokenizer_config import Settings


def with_image_settings(checkpoint: Checkpoint, pre_tokenizer: str | None, ctx: Context) -> dict[str, Any]:
    """The config, with the image processor's settings and the ids of the tokens that the family names."""
    config, files = checkpoint.config, checkpoint.files
    family = registry.find(config, "projector").tokenizer
    ids = {}
    if family.roles:
        vocabulary = read_vocabulary(Settings(files, config, family, pre_tokenizer, ctx.muted()))
        known = vocabulary.ids | {token.text: token.id for token in vocabulary.added}
        if lacking := [text for text in family.roles.values() if text not in known]:
            raise SourceError(
                f"{vocabulary.origin} lacks {lacking[0]}, which the projector needs. "
                "Use the model's own tokenizer."
            )
        ids = {role: known[text] for role, text in family.roles.items()}
    return {**config, PREPROCESSOR: _image_processor(files), TOKEN_IDS: ids}


def _image_processor(files: Files) -> Mapping[str, Any] | None:
    """transformers 5 saves it within the processor's file, and prefers that to the older file."""
    nested = (files.json_object("processor_config.json") or {}).get("image_processor")
    return nested if isinstance(nested, Mapping) else files.json_object(f"{PREPROCESSOR}.json")
