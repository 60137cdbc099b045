"""The projector of Mistral Small 3.1 and Ministral 3, whose tower is Pixtral's."""

from ggufsmith.archs import Builder, Field, Require, Rule, Tokenizer, kinds
from ggufsmith.archs.config import TOKEN_IDS
from ggufsmith.archs.parts.dense import adjacent_pairs
from ggufsmith.archs.vision.tower import (
    CHANNELS,
    EPSILON_KEY,
    GELUS,
    ROTARY_AXES,
    Tower,
    gated_feed_forward,
    image_size,
    layer,
    projector,
    tower,
    tower_blocks,
)

# transformers fixes it in the tower's code.
_EPSILON = 1e-5


class Pixtral(Tower):
    merge: int
    bias: bool
    vocab: int
    row_end: int


def _unknown_row(h: Pixtral) -> str | None:
    return (
        f"vocab_size is {h.vocab}, but [IMG_BREAK] has the id {h.row_end}" if h.row_end >= h.vocab else None
    )


@projector(
    "pixtral",
    "Mistral3ForConditionalGeneration",
    *tower(layers=24, hidden=1024, ffn=4096, heads=16, patch=16, activation="gelu", output=4096),
    image_size(1024),
    *ROTARY_AXES,
    Field("merge", "spatial_merge_size", kinds.size, 2, gguf="vision.spatial_merge_size"),
    Field("bias", "multimodal_projector_bias", kinds.flag, False),
    Field("vocab", "vocab_size", kinds.size, 131072),
    Field("row_end", f"{TOKEN_IDS}.row_end", kinds.size_or_zero),
    Require("vision_config.model_type", "pixtral", why="libmtmd has only Pixtral's tower for this model"),
    Require("vision_feature_layer", -1, [-1], why="libmtmd projects the tower's last layer"),
    Require("projector_hidden_act", *GELUS, why="libmtmd always uses GELU in the projector"),
    Rule("known row", _unknown_row),
    model_type="mistral3",
    body="vision_tower",
    hub_id="mistralai/Mistral-Small-3.1-24B-Instruct-2503",
    tokenizer=Tokenizer(roles={"row_end": "[IMG_BREAK]"}),
)
def pixtral(h: Pixtral, m: Builder) -> None:
    m.keys[EPSILON_KEY] = _EPSILON
    m["v.patch_embd"] = m.take("vision_tower.patch_conv.weight", h.hidden, CHANNELS, h.patch, h.patch)
    m["v.pre_ln"] = m.take("vision_tower.ln_pre.weight", h.hidden)
    for b in tower_blocks(m, "vision_tower.transformer.layers", h.layers):
        b["ln1"] = b.take("attention_norm.weight", h.hidden)
        b["ln2"] = b.take("ffn_norm.weight", h.hidden)
        for name, part in ("q", "q"), ("k", "k"), ("v", "v"), ("out", "o"):
            matrix = b.take(f"attention.{part}_proj.weight", h.hidden, h.hidden)
            b[f"attn_{name}"] = adjacent_pairs(matrix, h.heads) if name in ("q", "k") else matrix
        gated_feed_forward(h, b, "feed_forward", bias=False)
    joint = m.within("multi_modal_projector")
    m["mm.input_norm"] = joint.take("norm.weight", h.hidden)
    m["mm.patch_merger"] = joint.take("patch_merger.merging_layer.weight", h.hidden, h.hidden * h.merge**2)
    layer(joint, "mm.1", "linear_1", h.output, h.hidden, bias=h.bias)
    layer(joint, "mm.2", "linear_2", h.output, h.output, bias=h.bias)
    # libmtmd ends each row of an image itself, with this token's embedding.
    table = m.take(("embed_tokens.weight", "lm_head.weight"), h.vocab, h.output)
    m.put("v.token_embd.img_break", table.slice(0, h.row_end, h.row_end + 1).reshape(h.output), suffix="")
