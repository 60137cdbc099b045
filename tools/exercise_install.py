"""Uses each base dependency through the product, and prints a digest of every file that it writes.

check_install.py runs this in its own environment. The argument is a real model's id, whose tokenizer is used.
"""

import contextlib
import hashlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parent.parent
HUB_ID = "owner/tiny"
WIDTH = 32


def write_model(folder: Path, tokens: int) -> None:
    """A Llama of one layer. Its card and config are in encodings that have to be detected."""
    folder.mkdir()
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": tokens}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 64}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config | sizes | counts), "utf-16")
    (folder / "README.md").write_text("---\nlicense: mit\ntags: [tiny]\n---\n", "utf-8-sig")
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (tokens, WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    random = np.random.RandomState(0)
    weights = {
        f"model.{name}.weight": random.randn(*shape).astype(np.float16) for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")


def run(*arguments: str | Path, environment: dict[str, str] | None = None) -> None:
    command = [sys.executable, "-m", "ggufsmith", *arguments]
    done = subprocess.run(command, env=os.environ | (environment or {}), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"ggufsmith {' '.join(map(str, arguments))} failed:\n{done.stdout}{done.stderr}")


def from_the_hub(model: Path, work: Path) -> None:
    """Streamed, downloaded by Xet past a failed request, and then from the cache alone."""
    sys.path.append(str(ROOT / "tests"))
    with contextlib.closing(importlib.import_module("support.hub").Hub()) as hub:
        hub.xet = True
        hub.publish(HUB_ID, model)
        online = hub.environment(work / "cache") | {"HF_HUB_OFFLINE": "0"}
        flags = ("--outtype", "q8_0", "--outfile")
        run("convert", f"{hub.url}/{HUB_ID}", "--remote", *flags, work / "streamed.gguf", environment=online)
        hub.refusals["revision"].append(502)
        run("convert", HUB_ID, *flags, work / "downloaded.gguf", environment=online)
        if not any(request.kind == "xorbs" for request in hub.requests):
            sys.exit("The download did not use Xet.")
    run("verify", work / "streamed.gguf", HUB_ID, environment=online | {"HF_HUB_OFFLINE": "1"})


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        real = json.loads(Path(hf_hub_download(sys.argv[1], "config.json")).read_bytes())
        write_model(work / "bytes", real["vocab_size"])
        for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            shutil.copyfile(hf_hub_download(sys.argv[1], file), work / "bytes" / file)
        from_the_hub(work / "bytes", work)
        run("quantize", work / "downloaded.gguf", work / "smaller.gguf", "q4_0", "--allow-requantize")
        run("inspect", work / "smaller.gguf")

        write_model(work / "pieces", 400)
        sentencepiece.SentencePieceTrainer.train(
            input=ROOT / "README.md",
            model_prefix=work / "pieces" / "tokenizer",
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            minloglevel=2,
        )
        # Releases of the trainer may choose other pieces, so this file is verified but not compared.
        run("convert", work / "pieces", "--outfile", work / "pieces" / "model.gguf", "--verify")
        for path in sorted(work.glob("*.gguf")):
            print(path.name, hashlib.sha256(path.read_bytes()).hexdigest())


if __name__ == "__main__":
    main()
