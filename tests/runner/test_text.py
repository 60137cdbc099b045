import itertools
import json
import re

import pytest

import ggufsmith
from ggufsmith.calibration.settings import CalibrationSettings
from ggufsmith.errors import SourceError, UsageError
from ggufsmith.runner.text import load_tokens, token_ids
from ggufsmith.runner.texts.sources import open_text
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
        ("a.txt", b"GGUF\3\0\0\0" * 99, "a GGUF file"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not a JSON value"),
        ("a.jsonl", b'{"a": "b c", "d": "e f"}', "line 1 has the fields a, d"),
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


def with_template(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    "turn",
    [
        "{% if m.role in ('user', 'assistant') %}{{ m.content }}{% endif %}",
        "{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}{{ m.content }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{{ m.role }}: {{ m.content }}",
    ],
)
def test_no_template_drops_words_unnoticed(turn):
    call = {"function": {"name": "Charlie", "arguments": '{"city": "Delta"}'}}
    messages = [
        {"role": "system", "content": "Alfa"},
        {"role": "user", "content": [{"type": "text", "text": "Bravo"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Echo"},
    ]
    notes = []
    ctx, tokenizer = noting(notes), with_template("{% for m in messages %}" + turn + " {% endfor %}")
    text = open_text([{"messages": messages, "tools": [{"name": "Foxtrot"}]}], ctx)
    rendered = tokenizer.decode(token_ids(text, tokenizer, 999, ctx))
    words = ["Alfa", "Bravo", "Charlie", "Delta", "Echo"]
    assert re.findall("|".join([*words, "'type'"]), rendered) == words
    assert "roles are merged" in notes[0]
    assert '"tools"' in notes[1]


def test_a_template_that_keeps_nothing_is_refused():
    with pytest.raises(SourceError, match="ignores a message of the role user"):
        token_ids(open_text([CHAT], noting(None)), with_template("Hello"), 99, noting(None))


def test_a_prompt_and_its_completion_need_no_template():
    tokenizer, text = (
        with_template(None),
        open_text([{"prompt": "It is", "completion": " so."}], noting(None)),
    )
    assert token_ids(text, tokenizer, 99, noting(None)) == [*ids_of("It is so."), tokenizer.eos_token_id]


def test_an_endless_source_is_read_only_as_far_as_needed(files):
    long = llama.TEXT * 50
    assert load(itertools.repeat(long), files, tokens=64).tolist() == [ids_of(long)[:64]]


def test_every_command_takes_a_list_and_an_iterator(tmp_path):
    source, records = tiny.checkpoint("llama"), [llama.TEXT, CHAT]
    made = ggufsmith.convert(
        source, tmp_path / "a.gguf", "q4_0", calibration=iter(records), calibration_tokens=32
    )
    matrix = ggufsmith.calibrate(source, tmp_path / "imatrix.gguf", text=records, tokens=32)
    scored = ggufsmith.evaluate(sorted(tmp_path.glob("*.gguf")), source, text=iter(records), tokens=32)
    assert ggufsmith.inspect(made.path).metadata["ggufsmith.calibration.tokens"] == matrix.tokens == 32
    assert ([score.path for score in scored.scores], scored.context) == ([made.path], 32)


def test_a_template_that_writes_the_date_gives_the_same_tokens_every_day():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %B %Y') }}" + tiny.CHAT_TEMPLATE
    ids = token_ids(open_text([CHAT], noting(None)), tokenizer, 1000, noting(None))
    assert tokenizer.decode(ids).startswith("16 June 2025<|im_start|>user")
