"""Tiny checkpoints converted once for the whole test run."""

import ggufsmith
from support import tiny


def converted(family, outtype="f32", **options):
    """The GGUF file and its source. Both are shared between tests: copy them to change them."""
    source = tiny.checkpoint(family, **options)
    path = source.parent / f"converted-{outtype}.gguf"
    if not path.exists():
        ggufsmith.convert(source, path, outtype)
    return path, source


def without_padding(family, path):
    """An f32 file that lacks the rows which only pad the embedding and the head."""
    live = tiny.model(family)
    live.resize_token_embeddings(len(tiny.tokenizer()))
    return ggufsmith.convert(live, path, "f32", tokenizer=tiny.tokenizer()).path


def with_sentencepiece(folder):
    """An f32 file, and its source, whose only tokenizer is a tokenizer.model."""
    from support import vocabularies

    tiny.model("llama", vocab_size=1024, bos_token_id=1).save_pretrained(folder / "source")
    (folder / "source" / "tokenizer.model").write_bytes(vocabularies.sentencepiece_model())
    return ggufsmith.convert(folder / "source", folder / "m.gguf", "f32").path, folder / "source"


def tensors_in(folder):
    from safetensors.torch import load_file

    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
