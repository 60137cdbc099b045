"""Which tokens end generation in llama.cpp, and the keys that make it stop on the others.

llama.cpp reads no list of stop tokens. It stops on the tokens under six keys, and on some by their text.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ggufsmith.vocab.kinds import KINDS
from ggufsmith.vocab.stored import keyed_ids
from ggufsmith.vocab.vocabulary import KEYS

# Ollama's own engine stops on eos and on this list, which must be of i32, and on nothing else.
STOP_LIST = "tokenizer.ggml.eos_token_ids"
STOP_KEYS = (KEYS.EOS_ID, KEYS.EOT_ID, KEYS.EOM_ID, KEYS.FIM_PAD_ID, KEYS.FIM_REP_ID, KEYS.FIM_SEP_ID)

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

# Where one of these keys is absent, llama.cpp fills it with any one token of these texts.
_FOUND_BY_TEXT = {
    KEYS.FIM_PAD_ID: ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    KEYS.FIM_REP_ID: ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    KEYS.FIM_SEP_ID: ("<|file_sep|>",),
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
    """Tokens that llama.cpp takes off its list again, whatever the keys say."""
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


def llama_cpp_stop_ids(metadata: Mapping[str, Any]) -> set[int]:
    """The tokens on which llama.cpp is sure to end generation, for a file with this metadata."""
    tokens = metadata.get(KEYS.LIST, ())
    keys = keyed_ids(metadata, STOP_KEYS)
    kind = KINDS.get(str(metadata.get(KEYS.MODEL)))
    if kind and kind.default_eos is not None and kind.default_eos < len(tokens):
        keys.setdefault(KEYS.EOS_ID, kind.default_eos)
    return _stopping(keys, {text: number for number, text in enumerate(tokens)})


def stated_stop_ids(metadata: Mapping[str, Any]) -> list[int]:
    """The same without the markers of code infilling, eos first: the list for a generation_config.json."""
    tokens = metadata.get(KEYS.LIST, ())
    keyed = list(keyed_ids(metadata, STOP_KEYS).values())
    stopping = llama_cpp_stop_ids(metadata)
    by_text = [number for number in sorted(stopping) if tokens[number] in _STOP_TEXTS]
    return [number for number in dict.fromkeys(keyed + by_text) if number in stopping]


def stop_keys(
    stops: Sequence[int], keys: Mapping[str, int], tokens: Sequence[str], ids: Mapping[str, int]
) -> tuple[dict[str, int], list[str]]:
    """`keys`, with as many more as it takes for llama.cpp to stop on `stops`, and the tokens left without."""
    keys = dict(keys)
    # The infilling keys serve as spares only where they displace nothing and change no prompt.
    spares = [KEYS.FIM_PAD_ID] if any(text in ids for text in _FIM_PREFIXES) else list(_FOUND_BY_TEXT)
    spares = [key for key in spares if not any(text in ids for text in _FOUND_BY_TEXT[key])]
    free = [key for key in (KEYS.EOT_ID, KEYS.EOM_ID, *spares) if key not in keys]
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
        key = KEYS.EOT_ID if tokens[number] in _TURN_ENDS and KEYS.EOT_ID not in keys else KEYS.EOM_ID
        if number not in keys.values() and tokens[number] not in lost:
            keys.setdefault(key, number)
    return keys, lost
