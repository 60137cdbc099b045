"""Which tokens end generation in llama.cpp, and the keys that make it stop on the others.

GGUF has no list of stop tokens. The engine stops on the tokens under six keys, and on some by their text.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggufsmith.vocab.vocabulary import BYTE_LEVEL, PREFIX, ROLE_KEYS, SENTENCEPIECE, quoted

EOS = ROLE_KEYS["eos"]
EOT = PREFIX + "eot_token_id"
EOM = PREFIX + "eom_token_id"
_FIM_PAD = PREFIX + "fim_pad_token_id"
_FIM_REPOSITORY = PREFIX + "fim_rep_token_id"
_FIM_SEPARATOR = PREFIX + "fim_sep_token_id"
STOP_KEYS = (EOS, EOT, EOM, _FIM_PAD, _FIM_REPOSITORY, _FIM_SEPARATOR)
DEFAULT_EOS = {BYTE_LEVEL: 11, SENTENCEPIECE: 2}

_TURN_ENDS = (
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "[EOT]",
)
TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "</s>", "<eos>", "[EOS]")
_OTHER_ENDS = (
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<EOT>",
    "_<EOT>",
    "<|tool_response>",
)
_STOP_TEXTS = frozenset(_TURN_ENDS + TEXT_ENDS + _OTHER_ENDS)

# Where one of these keys is absent, the engine fills it with any one token of these texts.
_FOUND_BY_TEXT = {
    _FIM_PAD: ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    _FIM_REPOSITORY: ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    _FIM_SEPARATOR: ("<|file_sep|>",),
}
_FIM_PREFIXES = (
    "<|fim_prefix|>",
    "<fim-prefix>",
    "<fim_prefix>",
    "<｜fim▁begin｜>",
    "<PRE>",
    "▁<PRE>",
    "<|code_prefix|>",
    "<|prefix|>",
)


def _exempted(ids: Mapping[str, int]) -> set[int]:
    """Tokens that the engine takes off its list again, whatever the keys say."""
    exempt = set()
    has_call = "<|call|>" in ids or "<|calls|>" in ids
    if "<|end|>" in ids and has_call and ("<|return|>" in ids or "<|flush|>" in ids):
        exempt.add(ids["<|end|>"])
    if "</s>" in ids and "<|tool_response>" in ids:
        exempt.add(ids["</s>"])
    return exempt


def _stopping(keys: Mapping[str, int], ids: Mapping[str, int]) -> set[int]:
    stopping = {ids[text] for text in _STOP_TEXTS if text in ids} | set(keys.values())
    for key, texts in _FOUND_BY_TEXT.items():
        found = [ids[text] for text in texts if text in ids]
        if key not in keys and len(found) == 1:
            stopping.add(found[0])
    return stopping - _exempted(ids)


def keyed_ids(metadata: Mapping[str, Any], keys: Sequence[str]) -> dict[str, int]:
    """Those of `keys` that hold the id of one of the file's tokens."""
    count = len(metadata.get(PREFIX + "tokens", ()))
    values = {key: metadata.get(key) for key in keys}
    return {
        key: int(value)
        for key, value in values.items()
        if isinstance(value, int | np.integer) and 0 <= value < count
    }


def engine_stop_ids(metadata: Mapping[str, Any]) -> set[int]:
    """The tokens on which llama.cpp is sure to end generation, for a file with this metadata."""
    tokens = metadata.get(PREFIX + "tokens", ())
    keys = keyed_ids(metadata, STOP_KEYS)
    default = DEFAULT_EOS.get(str(metadata.get(PREFIX + "model")))
    if default is not None and default < len(tokens):
        keys.setdefault(EOS, default)
    return _stopping(keys, {text: number for number, text in enumerate(tokens)})


def stated_stop_ids(metadata: Mapping[str, Any]) -> list[int]:
    """The same without the markers of code infilling, eos first: the list for a generation_config.json."""
    tokens = metadata.get(PREFIX + "tokens", ())
    keyed = list(keyed_ids(metadata, STOP_KEYS).values())
    stopping = engine_stop_ids(metadata)
    by_text = [number for number in sorted(stopping) if tokens[number] in _STOP_TEXTS]
    return [number for number in dict.fromkeys(keyed + by_text) if number in stopping]


def stop_keys(
    stops: Sequence[int],
    keys: Mapping[str, int],
    tokens: Sequence[str],
    ids: Mapping[str, int],
    notes: list[str],
) -> dict[str, int]:
    """`keys`, with as many more as it takes for the engine to stop on all of `stops`."""
    keys = dict(keys)
    # The infilling keys serve as spares only where they displace nothing and change no prompt.
    spares = [_FIM_PAD] if any(text in ids for text in _FIM_PREFIXES) else list(_FOUND_BY_TEXT)
    spares = [key for key in spares if not any(text in ids for text in _FOUND_BY_TEXT[key])]
    free = [key for key in (EOT, EOM, *spares) if key not in keys]
    lost = []
    for number in stops:
        if number in _stopping(keys, ids):
            continue
        if free and number not in _exempted(ids):
            keys[free.pop(0)] = number
        else:
            lost.append(tokens[number])
    # Other programs read only the keys, so a token that llama.cpp knows by its text takes one if it can.
    for number in sorted(stops, key=lambda number: tokens[number] != "<|eom_id|>"):
        key = EOT if tokens[number] in _TURN_ENDS and EOT not in keys else EOM
        if number not in keys.values() and tokens[number] not in lost:
            keys.setdefault(key, number)
    if lost:
        notes.append(
            f"llama.cpp will not stop on {quoted(lost, shown=8)}: no GGUF key is left that could carry "
            "them. Give them to it as stop strings (--reverse-prompt with --special, or `stop` in a request)."
        )
    return keys
