"""transformers' class that gives a family's logits."""

from typing import Any

import transformers


def text_generator(config: Any, **options: Any) -> Any:
    """A new model of the config's text part. Some families have a head only beside their vision tower."""
    text = config.get_text_config()
    if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(text, **options)
    return without_towers(transformers.AutoModelForImageTextToText.from_config(config, **options))


def without_towers(whole: Any) -> Any:
    for name, part in list(whole.model.named_children()):
        if part is not whole.get_decoder():
            delattr(whole.model, name)
    return whole
