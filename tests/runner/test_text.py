import json

import pytest

from ggufsmith.calibration.settings import CalibrationSettings
from ggufsmith.errors import SourceError, UsageError
from ggufsmith.runner.text import load_tokens
from ggufsmith.source.files import FolderFiles, MemoryFiles
from support import llama, tiny
from support.opening import noting

CHAT = [{"role": "user", "content": llama.TEXT}, {"role": "assistant", "content": "Yes."}]


@pytest.fixture(scope="module")
def files():
    return FolderFiles(tiny.checkpoint("llama"))


def load(path, files, tokens=None, context=512, notes=None):
    return load_tokens(path, files, tokens=tokens, context=context, ctx=noting(notes))


def ids_of(text):
    return tiny.tokenizer()(text, add_special_tokens=False)["input_ids"]


def test_plain_text_is_cut_end_to_end(text, files):
    notes = []
    chunks = load(text, files, tokens=200, context=64, notes=notes)
    assert chunks.shape == (3, 64)
    assert chunks.ravel().tolist() == ids_of(text.read_text(encoding="utf-8"))[:192]
    assert "rounded down to 3 chunks of 64" in notes[0]


def test_every_chunk_starts_with_bos_if_the_tokenizer_adds_one(text, tmp_path):
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    special = [("<|im_start|>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|im_start|> $A", special_tokens=special)
    tokenizer.save_pretrained(tmp_path)
    chunks = load(text, FolderFiles(tmp_path), tokens=128, context=64)
    plain = ids_of(text.read_text(encoding="utf-8"))
    assert chunks.tolist() == [[tokenizer.bos_token_id, *plain[first : first + 63]] for first in (0, 64)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_short_text_as_editors_save_it_is_used_whole(encoding, files, tmp_path):
    path = tmp_path / "short.txt"
    path.write_text(f"{llama.TEXT}\nEnd.", encoding=encoding, newline="\r\n")
    notes = []
    assert load(path, files, notes=notes).tolist() == [ids_of(f"{llama.TEXT}\nEnd.")]
    assert "gives only" in notes[0]


@pytest.mark.parametrize("name", ["records.jsonl", "records.txt"])
def test_json_lines_of_texts_and_chats(name, files, tmp_path):
    shared = [{"from": "human", "value": llama.TEXT}, {"from": "gpt", "value": "Yes."}]
    records = [{"text": "One."}, "Two.", {"messages": CHAT}, CHAT, {"conversations": shared}]
    path = tmp_path / name
    path.write_text("\n\n".join(map(json.dumps, records)), encoding="utf-8")
    tokenizer = tiny.tokenizer()
    end = [tokenizer.eos_token_id]
    chat = ids_of(tokenizer.apply_chat_template(CHAT, tokenize=False))
    assert load(path, files, context=4096).tolist() == [
        ids_of("One.") + end + ids_of("Two.") + end + 3 * chat
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "cannot read the text"),
        ("a.txt", b" \n\n", "is empty"),
        ("a.txt", b"Too short.", "32 are needed"),
        ("a.txt", b"caf\xe9 " * 99, "not Unicode text"),
        ("a.txt", b"GGUF\3\0\0\0" * 99, "not Unicode text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not a JSON value"),
        ("a.jsonl", b'{"prompt": "a"}', "line 1 must be"),
        ("a.jsonl", b'{"messages": [{"content": "a"}]}', 'no "role"'),
        ("a.jsonl", b'{"text": "\\ud800"}', "not Unicode text"),
    ],
)
def test_bad_texts_are_refused(name, content, message, files, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SourceError, match=message):
        load(tmp_path / name, files)


def test_more_tokens_than_the_text_has_are_refused(text, files):
    with pytest.raises(SourceError, match="1,000,000 are needed"):
        load(text, files, tokens=10**6)


def test_a_chat_needs_a_template(files, tmp_path):
    path = tmp_path / "chat.jsonl"
    path.write_text(json.dumps({"messages": CHAT}), encoding="utf-8")
    with pytest.raises(SourceError, match="no chat template"):
        load(path, MemoryFiles({"tokenizer.json": files.bytes("tokenizer.json")}))


def test_wrong_settings_are_listed_together():
    with pytest.raises(UsageError) as raised:
        CalibrationSettings(text="a.txt", tokens=3, context=1, expert_coverage="most", device="gpu")
    assert len(raised.value.problems) == 4
