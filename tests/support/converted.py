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


def tensors_in(folder):
    from safetensors.torch import load_file

    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
