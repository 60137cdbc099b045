"""The two texts that ship in the package, and how calibration comes to use the first."""

import collections
import re
import unicodedata
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path

import gguf
import huggingface_hub
import pytest

import ggufsmith
from ggufsmith.base.context import Context
from ggufsmith.calibration.sensitivity import surveyed_chunks
from ggufsmith.calibration.settings import CalibrationOptions
from ggufsmith.calibration.tokens import calibration_tokens, default_tokens
from ggufsmith.cli.main import main
from ggufsmith.commands.evaluate.chunks import DEFAULT_TOKENS_OF_A_KIND
from ggufsmith.model.loading import ModelOptions, load_model
from ggufsmith.runner.text import builtin_ids, load_tokenizer, load_tokens
from ggufsmith.runner.texts import builtin
from ggufsmith.runner.texts.records import Chat
from ggufsmith.runner.texts.sources import OpenText
from ggufsmith.source.checkpoint import SourceOptions
from ggufsmith.source.files import FolderFiles
from support import tiny
from support.opening import noting

PURPOSES = ("calibration", "evaluation")
ALL = 10**7
# Letters and digits, so that layout and punctuation count for nothing. That is some 15 words of English.
PASSAGE = 72
AGENT_TEMPLATE = (
    "{% for tool in tools or [] %}<tool>{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}<{{ message.role }}>"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<call>{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}"
)

kinds_of = cache(builtin.kinds_of)


@pytest.fixture(scope="module")
def real():
    names = ["tokenizer*.json", "special_tokens_map.json"]
    folder = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=names)
    return load_tokenizer(FolderFiles(Path(folder)))


@pytest.fixture(scope="module")
def lengths(real):
    """The kind and the tokens of each record, in the order in which calibration takes them."""
    kinds = {words(record): kind for kind, records in kinds_of("calibration").items() for record in records}
    return [
        (kinds[words(each)], len(builtin_ids([each], real, ALL))) for each in builtin.calibration_records()
    ]


def words(record):
    return record.as_text if isinstance(record, Chat) else record.text


def shares(lengths, tokens):
    counts = collections.Counter()
    for kind, length in lengths:
        counts[kind] += min(length, tokens - counts.total())
    return {kind: count / counts.total() for kind, count in counts.items()}


def loaded(family="llama", **overrides):
    return load_model(tiny.checkpoint(family, **overrides), SourceOptions(), ModelOptions(), Context())


def test_the_calibration_text_is_long_and_over_a_third_chats(lengths):
    assert sum(length for _, length in lengths) >= 100_000
    assert shares(lengths, ALL)["chats"] > 1 / 3


@pytest.mark.parametrize(("tokens", "tolerance"), [(8192, 0.08), (16384, 0.05), (65536, 0.03)])
def test_any_prefix_is_as_mixed_as_the_whole(lengths, tokens, tolerance):
    assert shares(lengths, tokens) == pytest.approx(shares(lengths, ALL), abs=tolerance)


def test_each_kind_of_the_evaluation_text_fills_its_default_share(real):
    for kind, records in kinds_of("evaluation").items():
        assert len(builtin_ids(records, real, ALL)) >= DEFAULT_TOKENS_OF_A_KIND, kind


@pytest.mark.parametrize(("purpose", "least"), [("calibration", 10), ("evaluation", 6)])
def test_many_scripts(purpose, least):
    text = "".join(map(words, kinds_of(purpose)["languages"]))
    scripts = collections.Counter(unicodedata.name(letter).split()[0] for letter in filter(str.isalpha, text))
    assert sum(count >= 100 for count in scripts.values()) >= least


def test_no_passage_recurs_in_another_piece_of_either_text():
    """Within one piece, a quotation or a corrected program rightly repeats."""
    owners, repeated = {}, {}
    for purpose in PURPOSES:
        for kind, records in kinds_of(purpose).items():
            for number, record in enumerate(records, 1):
                piece, letters = f"{purpose}/{kind} {number}", re.sub(r"[\W_]", "", words(record).lower())
                for start in range(len(letters) - PASSAGE + 1):
                    passage = letters[start : start + PASSAGE]
                    if owners.setdefault(passage, piece) != piece:
                        repeated[owners[passage], piece] = passage
    assert repeated == {}


@pytest.mark.parametrize("purpose", PURPOSES)
def test_no_piece_is_filler(purpose):
    for kind, records in kinds_of(purpose).items():
        for number, record in enumerate(records, 1):
            data = " ".join(words(record).split()).encode()
            assert len(zlib.compress(data)) > len(data) / 5, (kind, number)


@pytest.mark.parametrize("purpose", PURPOSES)
def test_prompts_reasoning_and_calls_go_through_the_models_template(purpose):
    tokenizer, chats = tiny.tokenizer(), kinds_of(purpose)["chats"]
    tokenizer.chat_template = AGENT_TEMPLATE
    text = tokenizer.decode(builtin_ids(chats, tokenizer, ALL))
    rendered = (tokenizer.apply_chat_template(each.messages, each.tools, tokenize=False) for each in chats)
    assert text == "".join(rendered)
    for mark in ("<system>", "<user>", "<assistant>", "<think>", "<call>", "<tool>"):
        assert mark in text


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}", "{{ messages[0].content }}"])
def test_chats_are_plain_text_where_no_template_takes_them(template, tmp_path):
    tokenizer, notes = tiny.tokenizer(), []
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    ids = load_tokens(None, FolderFiles(tmp_path), tokens=16384, context=512, ctx=noting(notes))
    chats = [each for each in builtin.calibration_records() if isinstance(each, Chat)]
    assert all(chat.as_text in tokenizer.decode(ids.ravel()) for chat in chats[:2])
    assert notes == []


def test_a_template_without_tools_causes_no_warning():
    notes = []
    ids = load_tokens(
        None, FolderFiles(tiny.checkpoint("llama")), tokens=65536, context=512, ctx=noting(notes)
    )
    assert "<|im_start|>assistant" in tiny.tokenizer().decode(ids.ravel())
    assert notes == []


def tokens_with(model, **options):
    settings = CalibrationOptions(calibration_tokens=16384, **options).calibration_settings()
    return calibration_tokens(model, settings, Context())


@pytest.mark.parametrize(("length", "used"), [(100, 101), (3000, 3001), (50_000, 8192)])
def test_a_users_text_is_mixed_in_whole_or_up_to_half(length, used):
    model, (mark,) = loaded(), tiny.tokenizer()("\x01")["input_ids"]
    alone = tokens_with(model, calibrate=True).ravel().tolist()
    assert mark not in alone
    mixed = tokens_with(model, calibrate=True, calibration=["\x01" * length]).ravel().tolist()
    assert len(mixed) == len(alone)
    assert mixed.count(mark) == min(length, used)
    assert mixed[used:] == alone[:-used]


def test_sensitivity_is_measured_on_both_of_the_mixed_texts():
    ids = tokens_with(loaded(), calibrate=True, calibration=["\x01" * 50_000])
    assert (surveyed_chunks(ids) == tiny.tokenizer()("\x01")["input_ids"]).mean() == pytest.approx(
        0.5, abs=0.1
    )


def test_without_calibrate_a_users_text_is_used_alone():
    assert (
        tokens_with(loaded(), calibration=["\x01" * 50_000]) == tiny.tokenizer()("\x01")["input_ids"]
    ).all()


def test_the_default_number_of_tokens_grows_with_the_experts():
    model = loaded("qwen3_moe", wide=True)
    counts = {"qwen3moe.expert_used_count": 8}
    defaults = [
        default_tokens(
            replace(model, metadata={**model.metadata, **counts, "qwen3moe.expert_count": experts})
        )
        for experts in (32, 128, 256)
    ]
    assert 16384 <= defaults[0] < defaults[1] < defaults[2]


def test_the_calibrate_command_falls_back_on_the_builtin_text(tmp_path):
    source = tiny.checkpoint("llama")
    assert main(["calibrate", str(source), "--outfile", str(tmp_path / "a.gguf"), "--tokens", "512"]) == 0
    given = OpenText("given", builtin.calibration_records())
    ggufsmith.calibrate(source, tmp_path / "b.gguf", text=given, tokens=512)
    fallen_back, explicit = (gguf.GGUFReader(tmp_path / name) for name in ("a.gguf", "b.gguf"))
    assert fallen_back.fields["imatrix.datasets"].contents() == ["the built-in text"]
    for first, second in zip(fallen_back.tensors, explicit.tensors, strict=True):
        assert (first.data == second.data).all()
