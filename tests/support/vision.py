"""Tiny random models that see images, and their image embeddings in transformers and in libmtmd."""

import atexit
import json
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggufsmith.archs.config import PREPROCESSOR, TOKEN_IDS
from support import llama, native, tiny
from support.tiny_configs import NARROW

MEAN, STD = (0.4, 0.5, 0.3), (0.3, 0.2, 0.25)
ROW_END = "[IMG_BREAK]"
# What loading adds to a projector's config.
BESIDE = {PREPROCESSOR: {"do_normalize": False}, TOKEN_IDS: {"row_end": 1}}


class Family(NamedTuple):
    # The tiny text model that it holds, its tower, and the rest of its config.
    text: str
    tower: dict[str, Any]
    outer: dict[str, Any]
    # The height and width of a picture that needs no resizing.
    size: tuple[int, int] = (64, 64)
    # Where the text model has a type of its own: its rotary sections.
    sections: tuple[int, ...] = ()


_PLAIN = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
_SIGLIP = {**_PLAIN, "image_size": 64, "patch_size": 8, "layer_norm_eps": 3e-3}
_PIXTRAL = {**_PLAIN, "model_type": "pixtral", "image_size": 64, "patch_size": 8, "hidden_act": "silu"}
_GEMMA4 = {
    **_PLAIN,
    "head_dim": 16,
    "num_key_value_heads": 4,
    "patch_size": 4,
    "pooling_kernel_size": 2,
    "position_embedding_size": 40,
    "rms_norm_eps": 3e-3,
    "use_clipped_linears": True,
    "standardize": True,
}
_QWEN = {
    "depth": 4,
    "num_heads": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "out_hidden_size": NARROW.hidden,
}
_QWEN35 = {**_QWEN, "patch_size": 8, "num_position_embeddings": 64}
_QWEN3 = {**_QWEN35, "deepstack_visual_indexes": [1, 2]}
_QWEN2 = {"depth": 3, "num_heads": 4, "embed_dim": 64, "mlp_ratio": 3, "hidden_size": NARROW.hidden}

FAMILIES = {
    "qwen3_5": Family("qwen3_5_text", _QWEN35, {}),
    "qwen3_5_moe": Family("qwen3_5_moe_text", _QWEN35, {}),
    "qwen3_vl": Family("qwen3", _QWEN3, {}, sections=(6, 5, 5)),
    "qwen3_vl_moe": Family("qwen3_moe", _QWEN3, {}, sections=(6, 5, 5)),
    "idefics3": Family("llama", _SIGLIP, {"scale_factor": 4}),
    "smolvlm": Family("llama", _SIGLIP, {}),
    "gemma3": Family("gemma3_text", _SIGLIP, {"mm_tokens_per_image": 16}),
    "gemma4": Family("gemma4_text", _GEMMA4, {}, (128, 136)),
    "qwen2_vl": Family("qwen2", _QWEN2, {}, (84, 112), (2, 3, 3)),
    "qwen2_5_vl": Family("qwen2", {**_QWEN, "fullatt_block_indexes": [1, 3]}, {}, (140, 168), (2, 3, 3)),
    "mistral3": Family("mistral", _PIXTRAL, {"multimodal_projector_bias": True}, (48, 64)),
}


@cache
def _root():
    root = Path(tempfile.mkdtemp(prefix="ggufsmith-vision-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def _text_overrides(family):
    if family == "gemma4":
        return {"pad_token_id": 1}
    if family.startswith("qwen2"):
        # llama.cpp does not read this architecture's epsilon.
        return {"rms_norm_eps": 1e-20}
    # It also aborts if the tower feeds the last layer.
    return {"num_hidden_layers": 3} if family.startswith("qwen3_vl") else {}


def config(family):
    from transformers import AutoConfig

    text, tower, outer, _, sections = FAMILIES[family]
    inner = tiny.config(text, **_text_overrides(family)).to_dict()
    if sections:
        del inner["model_type"]
        inner["rope_parameters"]["mrope_section"] = list(sections)
    tied = inner["tie_word_embeddings"]
    return AutoConfig.for_model(
        family, text_config=inner, vision_config=dict(tower), tie_word_embeddings=tied, **outer
    )


@cache
def model(family):
    """Shared between tests: copy it to change it."""
    import torch
    from transformers import AutoModelForImageTextToText

    whole = AutoModelForImageTextToText.from_config(config(family), attn_implementation="eager")
    whole.config.architectures = [type(whole).__name__]
    random = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for name, tensor in whole.state_dict().items():
            if not tensor.ndim:
                tensor.fill_(2.0 if name.endswith("max") else -1.7)
                continue
            spread = (0.0, 0.2) if name.endswith("bias") else (0.8, 0.25)
            tensor.normal_(
                *(spread if tensor.ndim == 1 else (0.0, tensor[0].numel() ** -0.5)), generator=random
            )
    text = tiny.model(FAMILIES[family].text, **_text_overrides(family))
    whole.get_decoder().load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole.eval()


def tokenizer():
    made = tiny.tokenizer()
    made.add_tokens([ROW_END], special_tokens=True)
    return made


@cache
def checkpoint(family, layout="published"):
    """Shared between tests: copy it to change it."""
    folder = tiny.save(model(family), _root() / layout / f"tiny-{family}", layout=layout)
    tokenizer().save_pretrained(folder)
    settings = {"image_mean": MEAN, "image_std": STD, "size": {"longest_edge": FAMILIES[family].size[1]}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def picture(family):
    return np.random.default_rng(3).integers(0, 256, (*FAMILIES[family].size, 3), np.uint8)


def reference_embeddings(family, image):
    """A row for each token. The processors need torchvision, so the pixels are laid out here."""
    import torch

    whole, (height, width, _) = model(family), image.shape
    pixels = torch.from_numpy((image / 255 - MEAN) / STD).float().permute(2, 0, 1)
    with torch.no_grad():
        if family.startswith("qwen"):
            patch = whole.config.vision_config.patch_size
            rows, columns = height // patch, width // patch
            frames = pixels.expand(2, -1, -1, -1).reshape(2, 3, rows // 2, 2, patch, columns // 2, 2, patch)
            patches = frames.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(rows * columns, -1)
            seen = whole.model.visual(patches, torch.tensor([[1, rows, columns]]))
            return torch.cat([seen.pooler_output, *getattr(seen, "deepstack_features", ())], -1).numpy()
        if family == "gemma4":
            patch = whole.config.vision_config.patch_size
            rows, columns = height // patch, width // patch
            patches = pixels.reshape(3, rows, patch, columns, patch).permute(1, 3, 2, 4, 0)
            places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
            seen = whole.model.vision_tower(patches.reshape(1, rows * columns, -1), places[None])
            return whole.model.embed_vision(seen.last_hidden_state).numpy()
        if family == "mistral3":
            [seen] = whole.get_image_features(pixels[None], torch.tensor([[height, width]])).pooler_output
            rows = seen.split(width // whole.config.vision_config.patch_size // 2)
            row_end = whole.get_input_embeddings().weight[tokenizer().convert_tokens_to_ids(ROW_END)]
            return torch.cat([part for row in rows for part in (row, row_end[None])][:-1]).numpy()
        batch = pixels[None] if family == "gemma3" else pixels[None, None]
        return whole.get_image_features(batch).pooler_output[0].numpy()


@cache
def _program(newer):
    include, lib = (llama.prefix(newer=newer) / name for name in ("include", "lib"))
    program = _root() / f"image_embeddings_{int(newer)}"
    source = native.ROOT / "tests" / "native" / "image_embeddings.c"
    flags = ["-DHAS_TEXT_LEN"] * ("text_len;" in (include / "mtmd.h").read_text(encoding="utf-8"))
    linking = [f"-L{lib}", f"-Wl,-rpath,{lib}", "-lmtmd", "-lllama"]
    subprocess.run(["cc", *flags, f"-I{include}", source, *linking, "-o", program], check=True)
    return program


def embeddings(text_model, projector, image, *, newer=False):
    height, width, _ = image.shape
    command = [_program(newer), text_model, projector, str(width), str(height)]
    done = subprocess.run(command, input=image.tobytes(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return np.frombuffer(done.stdout, np.float32)


def error(ours, reference):
    """The mean squared difference over the reference's variance."""
    assert ours.size == reference.size
    return float(((ours.astype(np.float64) - reference.ravel()) ** 2).mean() / reference.var())
