"""WordPiece and Unigram vocabularies, and real models that have them, in the real llama.cpp."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import ggufsmith
from ggufsmith.errors import UnsupportedError
from support import encoders

TEXT = "The Café's naïve  Über-chef ate 火车站在哪里? 東京タワーへ行く 🚀🙂 ½ ｆｕｌｌ Привет,\nx=3.14 "
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
real_tokenizer = cache(AutoTokenizer.from_pretrained)


def downloaded(hub_id):
    return Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]))


def converted(folder, tmp_path, **options):
    notes, path = [], tmp_path / "model.gguf"
    ggufsmith.convert(folder, path, outtype="f32", on_note=notes.append, **options)
    return path, " ".join(notes)


@pytest.mark.parametrize("hub_id", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_a_real_model_gives_the_ids_and_the_vector_of_transformers(hub_id, tmp_path):
    folder = downloaded(hub_id)
    path, _ = converted(folder, tmp_path)
    ids, vector = encoders.embed(path, TEXT)
    path.unlink()
    assert ids == AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    expected = encoders.run(AutoModel.from_pretrained(folder), ids).last_hidden_state[0].mean(0).numpy()
    assert vector @ expected / np.linalg.norm(vector) / np.linalg.norm(expected) > 0.9999


def test_a_real_reranker_scores_a_pair_as_transformers_does_without_token_types(tmp_path):
    folder, pair = downloaded(RERANKER), ("How many live in Berlin?", "Berlin has 3.5 million inhabitants.")
    path, notes = converted(folder, tmp_path)
    ids, score = encoders.rank(path, *pair)
    path.unlink()
    assert ids == AutoTokenizer.from_pretrained(folder)(*pair)["input_ids"]
    expected = encoders.run(AutoModelForSequenceClassification.from_pretrained(folder), ids).logits
    assert score == pytest.approx(expected.item(), abs=0.01)
    assert "Do not rerank with this file" in notes


@pytest.mark.parametrize(
    ("hub_id", "class_name", "size", "files"),
    [
        ("FacebookAI/xlm-roberta-base", "XLMRobertaTokenizer", 250002, ["tokenizer.json"]),
        ("FacebookAI/xlm-roberta-base", "XLMRobertaTokenizer", 250002, ["sentencepiece.bpe.model"]),
        ("FacebookAI/roberta-base", "RobertaTokenizer", 50265, ["tokenizer.json"]),
        ("FacebookAI/roberta-base", "RobertaTokenizer", 50265, ["vocab.json", "merges.txt"]),
    ],
)
def test_real_tokenizers_of_roberta_give_the_ids_of_a_pair(hub_id, class_name, size, files, tmp_path):
    published = Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.txt", "*.model"]))
    folder = tmp_path / "tiny"
    encoders.model("RobertaForSequenceClassification", vocab_size=size).save_pretrained(folder)
    for name in files:
        shutil.copy(published / name, folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": class_name}))
    pair = (TEXT.strip(), "서울역은 어디입니까? नमस्ते")
    ids, _ = encoders.rank(converted(folder, tmp_path)[0], *pair)
    assert ids == real_tokenizer(published)(*pair)["input_ids"]


@pytest.mark.parametrize("lowers", [True, False])
@pytest.mark.parametrize("file", ["tokenizer.json", "vocab.txt"])
def test_wordpiece_follows_its_case_or_warns(lowers, file, tmp_path):
    tokenizer, text = encoders.wordpiece(do_lower_case=lowers), "The Café 火车 the Experts!"
    folder = encoders.save(encoders.model("BertModel"), tmp_path / "tiny", tokenizer=tokenizer)
    if file == "vocab.txt":
        (folder / "tokenizer.json").unlink()
        (folder / file).write_text("\r\n".join(sorted(tokenizer.vocab, key=tokenizer.vocab.get)), "utf-8")
    path, notes = converted(folder, tmp_path)
    expected = tokenizer(text)["input_ids"]
    assert encoders.embed(path, text, newer=True)[0] == expected
    assert (encoders.embed(path, text)[0] == expected) == lowers == ("keeps capitals" not in notes)


def test_an_added_word_is_found_in_any_case(tmp_path):
    tokenizer, text = encoders.wordpiece(), "the Covid <b> covid"
    tokenizer.add_tokens(["covid", "<b>"])
    path, notes = converted(
        encoders.save(encoders.model("BertModel"), tmp_path / "m", tokenizer=tokenizer), tmp_path
    )
    assert encoders.embed(path, text)[0] == tokenizer(text)["input_ids"]
    assert "only at the start of a word" in notes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "only BERT's"),
        ({"post_processor": None}, r"no \[CLS\] and \[SEP\]"),
        (
            {"model": {"type": "Unigram", "unk_id": 0, "vocab": [["[UNK]", 0]]}},
            "cannot apply.*BertNormalizer",
        ),
    ],
)
def test_steps_that_llama_cpp_lacks_are_refused(change, message, tmp_path):
    folder = encoders.save(encoders.model("BertModel"), tmp_path / "tiny")
    saved = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    (folder / "tokenizer.json").write_text(json.dumps(saved | change))
    with pytest.raises(UnsupportedError, match=message):
        converted(folder, tmp_path)
