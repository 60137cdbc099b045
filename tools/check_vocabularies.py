"""Checks our conversion of real vocabularies against the token ids that llama.cpp's own tests expect.

    python tools/check_vocabularies.py LLAMA_CPP/models [NAME ...] [--llama-bin DIR]

Each ggml-vocab-NAME.gguf is rebuilt as a Hugging Face folder, which names no pre-tokenizer, and converted by
ggufsmith. The expected ids must then come from llama-tokenize on our file, and from the tokenizers library on
the folder, which shows that the folder is the real tokenizer. Exits 1 if any text gives other ids.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer

import ggufsmith
from ggufsmith.base.context import Context
from ggufsmith.gguf_io.header import read_header
from ggufsmith.vocab.export import tokenizer_files

NAMES = ("qwen2", "llama-bpe", "gpt-2", "deepseek-coder", "llama-spm")
_SEPARATOR = "\n__ggml_vocab_test__\n"


def expectations(vocabulary: Path) -> list[tuple[str, list[int]]]:
    texts = Path(f"{vocabulary}.inp").read_bytes().decode().split(_SEPARATOR)[:-1]
    lines = Path(f"{vocabulary}.out").read_text(encoding="ascii").splitlines()
    return [(text, [int(word) for word in line.split()]) for text, line in zip(texts, lines, strict=True)]


def rebuild(vocabulary: Path, folder: Path) -> int:
    """Writes the Hugging Face form, and returns the id of a control token that can part the texts."""
    metadata = read_header(vocabulary).metadata
    for name, content in tokenizer_files(metadata, Context()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    tokens = metadata["tokenizer.ggml.tokens"]
    assert isinstance(tokens, list)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": len(tokens),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
        "rms_norm_eps": 1e-5,
    }
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    return int(next(token["id"] for token in reversed(added) if token["special"]))


def engine_ids(program: str, path: Path, texts: list[str], divider: str, divider_id: int) -> list[list[int]]:
    """One run serves all texts, since the engine tokenizes what lies between control tokens separately."""
    prompt = path.with_suffix(".txt")
    prompt.write_bytes(divider.join(texts).encode())
    flags = ["--ids", "--no-bos", "--no-escape", "--log-disable"]
    output = subprocess.run(
        [program, "-m", path, "-f", prompt, *flags], capture_output=True, check=True
    ).stdout
    runs: list[list[int]] = [[]]
    for number in json.loads(output.splitlines()[-1]):
        if number == divider_id:
            runs.append([])
        else:
            runs[-1].append(number)
    return runs


def agrees(label: str, cases: list[tuple[str, list[int]]], results: list[list[int]]) -> bool:
    wrong = [text for (text, expected), ids in zip(cases, results, strict=True) if ids != expected]
    print(f"  {label}: {len(cases) - len(wrong)} of {len(cases)} texts", *(f"{text!r:.60}" for text in wrong))
    return not wrong


def check(vocabulary: Path, program: str, folder: Path) -> bool:
    print(vocabulary.name)
    cases = expectations(vocabulary)
    texts = [text for text, _ in cases]
    divider_id = rebuild(vocabulary, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    results = [
        agrees("tokenizers", cases, [tokenizer.encode(text, add_special_tokens=False).ids for text in texts])
    ]

    # A SentencePiece folder is converted with both files, and with each alone.
    forms = [["tokenizer.json"]]
    if (folder / "tokenizer.model").exists():
        forms += [["tokenizer.model"], ["tokenizer.json", "tokenizer.model"]]
    contents = {name: (folder / name).read_bytes() for name in forms[-1]}
    for form in forms:
        for name, content in contents.items():
            (folder / name).unlink(missing_ok=True)
            if name in form:
                (folder / name).write_bytes(content)
        path = folder / "ours.gguf"
        ggufsmith.convert(folder, path, "f32", vocab_only=True)
        ids = engine_ids(program, path, texts, tokenizer.id_to_token(divider_id), divider_id)
        name = str(read_header(path).metadata["tokenizer.ggml.pre"])
        results.append(agrees(f"llama.cpp, from {' and '.join(form)}, as {name}", cases, ids))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, help="the models folder of a llama.cpp source tree")
    parser.add_argument("names", nargs="*", default=NAMES, help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--llama-bin", default=os.environ.get("GGUFSMITH_LLAMA_BIN"), help="default: PATH")
    args = parser.parse_args()
    program = shutil.which("llama-tokenize", path=args.llama_bin)
    if program is None:
        parser.error("llama-tokenize was not found: give its folder with --llama-bin")
    results = []
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            results.append(check(args.models / f"ggml-vocab-{name}.gguf", program, Path(folder)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
