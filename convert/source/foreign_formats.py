"""Names the formats that are not read, so that an intact checkpoint is never called damaged."""

import re
from collections.abc import Iterable, Mapping

from ggufsmith.errors import UnsupportedError

FROM_FLOATS = "convert from the float checkpoint"
_AS_TRANSFORMERS = "convert the model's copy in transformers' format"
_GGUF = "GGUF", "`ggufsmith quantize` takes such a file"
_MLX_QUANTIZED = "MLX's quantized format", f"undo it with `mlx_lm.convert --dequantize`, or {FROM_FLOATS}"

# Each format's telltale, its name, and the way out.
_BY_FILE_NAME = {
    r"(^params\.json|^consolidated.*\.(pth|safetensors))$": (
        "Meta's or Mistral's own format",
        _AS_TRANSFORMERS,
    ),
    r"\.distcp$": ("PyTorch's distributed checkpoint format", "join them with `accelerate merge-weights`"),
    r"^model_world_size_\d+_rank_": ("FSDP's shards of ranks", "join them, and save with `save_pretrained`"),
    r"^zero_to_fp32\.py$|_model_states\.pt$": (
        "DeepSpeed's ZeRO format",
        "join them with its zero_to_fp32.py",
    ),
    r"^flax_model.*\.msgpack$": ("Flax's format", _AS_TRANSFORMERS),
    r"\.(h5|keras)$": ("TensorFlow's or Keras's format", _AS_TRANSFORMERS),
    r"\.onnx$": ("ONNX", _AS_TRANSFORMERS),
    r"^openvino_model\.": ("OpenVINO's format", _AS_TRANSFORMERS),
    r"\.nemo$": ("NeMo's format", _AS_TRANSFORMERS),
    r"\.pdparams$": ("PaddlePaddle's format", _AS_TRANSFORMERS),
    r"^rank\d+\.(engine|safetensors)$": ("TensorRT-LLM's format", _AS_TRANSFORMERS),
    r"^(mlc-chat-config|ndarray-cache)\.json$": ("MLC's format", _AS_TRANSFORMERS),
    r"^weights.*\.npz$": ("MLX's npz format", _AS_TRANSFORMERS),
    r"^qmodel\.pt$": ("HQQ's format", FROM_FLOATS),
    r"\.gguf$": _GGUF,
}
_BY_TENSOR_NAME = {
    r"\.q_invperm$": ("ExLlamaV2's EXL2 format", FROM_FLOATS),
    r"\.trellis$": ("ExLlamaV3's EXL3 format", FROM_FLOATS),
    r"\.W_q$": ("HQQ's format", FROM_FLOATS),
    r"\.codebooks$": ("AQLM's format", FROM_FLOATS),
    r"\.weight\._data": ("Quanto's format", FROM_FLOATS),
    r"\._weight_qdata$": ("torchao's format", FROM_FLOATS),
    r"\.biases$": _MLX_QUANTIZED,
}
_BY_FIRST_BYTES = {
    (b"GGUF",): _GGUF,
    (b"lmgg", b"fmgg", b"tjgg"): ("the GGML format that came before GGUF", _AS_TRANSFORMERS),
    (b"\x89HDF",): ("HDF5", _AS_TRANSFORMERS),
}


def _refusal(holder: object, name: str, advice: str) -> UnsupportedError:
    return UnsupportedError(
        f"{holder} holds weights in {name}, which cannot be read as a checkpoint; {advice}"
    )


def _refuse(holder: object, names: Iterable[str], formats: Mapping[str, tuple[str, str]]) -> None:
    lines = "\n".join(names)
    for pattern, known in formats.items():
        if re.search(pattern, lines, re.MULTILINE):
            raise _refusal(holder, *known)


def refuse_foreign_files(holder: object, names: Iterable[str]) -> None:
    """For a folder in which no checkpoint was found."""
    _refuse(holder, names, _BY_FILE_NAME)


def refuse_foreign_tensors(names: Iterable[str]) -> None:
    """For tensors of which some could not be decoded."""
    _refuse("the source", names, _BY_TENSOR_NAME)


def refuse_foreign_start(start: bytes, holder: object) -> None:
    for magic, known in _BY_FIRST_BYTES.items():
        if start.startswith(magic):
            raise _refusal(holder, *known)


def mlx_refusal() -> UnsupportedError:
    return _refusal("the source", *_MLX_QUANTIZED)
