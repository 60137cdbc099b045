"""Qwen3-Omni's text model, in the layout that it was published in."""

import pytest
import torch
from transformers import AutoConfig, Qwen3OmniMoeThinkerForConditionalGeneration

import ggufsmith
from support import llama, matching, tiny
from support.tiny_configs import CONFIGS, NARROW

ROPE = {"rope_type": "default", "type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
TEXT = CONFIGS["qwen3_moe"](NARROW) | {"model_type": "qwen3_omni_moe_text", "rope_scaling": ROPE}
TOWERS = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "num_heads": 2,
        "intermediate_size": 8,
        "deepstack_visual_indexes": [],
    },
    "audio_config": {"encoder_layers": 1, "d_model": 40, "encoder_ffn_dim": 8, "downsample_hidden_size": 8},
}


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    """The thinker, and a folder that holds it beside parts of the talker."""
    config = AutoConfig.for_model("qwen3_omni_moe_thinker", text_config=dict(TEXT), **TOWERS)
    config._attn_implementation = "eager"
    thinker, text = Qwen3OmniMoeThinkerForConditionalGeneration(config).eval(), tiny.model("qwen3_moe")
    thinker.get_decoder().load_state_dict(text.model.state_dict())
    thinker.lm_head.load_state_dict(text.lm_head.state_dict())
    root = tmp_path_factory.mktemp("omni")
    alone = tiny.save(thinker, root / "thinker")
    weights = {f"thinker.{name}": value for name, value in matching.weights_of(alone).items()}
    weights |= dict.fromkeys(
        ("talker.model.layers.0.input_layernorm.weight", "code2wav.decoder.0.conv.bias"), torch.ones(4)
    )
    published = {
        "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
        "model_type": "qwen3_omni_moe",
        "thinker_config": {"model_type": "qwen3_omni_moe_thinker", "text_config": TEXT, **TOWERS},
        "talker_config": {"text_config": {"hidden_size": 4}},
    }
    return thinker, matching.altered(alone, root / "whole", weights=weights, config=published)


def test_matches_transformers_and_restores_as_qwen3_moe(omni, tmp_path):
    thinker, source = omni
    path = matching.to_f32(source, tmp_path)
    for newer in False, True:
        assert matching.worst_error(path, thinker, newer=newer) < 1e-9
    matching.assert_same_tensors(path, matching.to_f32(source.parent / "thinker", tmp_path, "thinker.gguf"))
    ggufsmith.restore(path, tmp_path / "restored")
    assert matching.worst_error(path, tiny.load(tmp_path / "restored")) < 1e-9


def test_calibrates_as_qwen3_moe_does(omni, tmp_path):
    ours, plain = (
        ggufsmith.calibrate(source, tmp_path / f"{source.name}.gguf", text=[llama.TEXT], tokens=64).path
        for source in (omni[1], tiny.checkpoint("qwen3_moe"))
    )
    matching.assert_same_tensors(ours, plain)
