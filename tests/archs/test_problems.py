"""Checkpoints that do not fit their config, configs that make no sense, and files that cannot be restored."""

import contextlib
import copy

import numpy as np
import pytest

from ggufsmith.archs import config_recovery, registry, view_inversion
from ggufsmith.archs.declaration import declare
from ggufsmith.errors import GgufsmithError, SourceError, UnsupportedError
from support.tiny_configs import CONFIGS, NARROW, yarn

ODD_VALUES = [
    None,
    True,
    "8",
    -1,
    0,
    1,
    1.5,
    3,
    10**9,
    10**400,
    1e-300,
    3e38,
    float("nan"),
    [],
    [[]],
    [1, "a"],
    {},
    {"a": []},
]


def config_of(family, **changes):
    return {**CONFIGS[family](NARROW), "model_type": family, **changes}


def shapes_of(config):
    views = declare(registry.find(config), config, None, mtp=False).tensors
    return {name: view.shape for name, view in view_inversion.invert(views).items()}


def problems(config, shapes):
    with pytest.raises(SourceError) as caught:
        declare(registry.find(config), config, shapes)
    return caught.value.args


def test_all_problems_with_tensors_are_listed_together():
    config = config_of("qwen3_moe")
    shapes = shapes_of(config)
    del shapes["model.layers.1.mlp.experts.10.up_proj.weight"], shapes["lm_head.weight"]
    shapes["model.norm.weight"] = (127,)
    shapes["model.layers.0.self_attn.q_proj.bias"] = (256,)
    found = problems(config, shapes)
    expected = (
        "model.norm.weight has shape [127], but config.json implies [128]",
        "lm_head.weight is missing",
        "model.layers.1.mlp.experts.10.up_proj.weight is missing",
        "model.layers.0.self_attn.q_proj.bias is not part of",
    )
    assert len(found) == len(expected)
    assert all(part in line for part, line in zip(expected, found, strict=True))


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        (
            "llama",
            {"num_hidden_layers": 500},
            "layer model.layers.2 is missing, though config.json counts 500",
        ),
        ("llama", {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight is not part of"),
        (
            "llama",
            {"num_hidden_layers": 10**9},
            "num_hidden_layers is 1000000000, but must be a whole number",
        ),
        ("llama", {"num_key_value_heads": 3}, "8 attention heads cannot be shared out among 3"),
        ("llama", {"hidden_size": "128"}, "hidden_size is '128', but must be a whole number"),
        ("llama", {"rms_norm_eps": None}, "rms_norm_eps is null, but must be a positive number"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling is 'yarn', but must be an object"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "gives no rope_scaling.factor"),
        ("llama", {"head_dim": 33}, "rotary embedding of width 33"),
        (
            "qwen3_moe",
            {"num_experts": 1000},
            "experts.12.gate_proj.weight is missing (and 1,975 more)",
        ),
        ("qwen3_moe", {"num_experts": 11}, "experts.11.up_proj.weight is not part of"),
        ("qwen3_moe", {"num_experts_per_tok": 13}, "13 experts are used, of only 12"),
        ("deepseek_v3", {"num_hidden_layers": 1}, "model.layers.1.mlp.gate.weight is not part of"),
        ("deepseek_v3", {"n_group": 5}, "12 experts cannot form 5 groups"),
        ("dbrx", {"attn_config": 8}, "attn_config is 8, but must be an object"),
    ],
)
def test_config_against_tensors(family, changes, expected):
    found = problems(config_of(family, **changes), shapes_of(config_of(family)))
    assert expected in "\n".join(found)
    assert len(found) < 25


def test_all_problems_with_the_config_are_listed_together():
    found = problems(config_of("llama", hidden_size=-1, vocab_size="many", hidden_act="relu"), None)
    assert [line.split()[1] for line in found] == ["hidden_size", "vocab_size", "hidden_act"]


def test_a_flood_of_unknown_tensors_is_cut_short():
    config = config_of("llama")
    found = problems(config, shapes_of(config) | {f"stray{n}": (1,) for n in range(5000)})
    assert found[-1] == "and 4,960 more"


def changed_copies(config):
    for key, value in config.items():
        for odd in ODD_VALUES:
            yield {**config, key: odd}
        if isinstance(value, dict):
            yield from ({**config, key: inner} for inner in changed_copies(value))


@pytest.mark.parametrize("family", CONFIGS)
def test_odd_config_values_raise_only_our_errors(family):
    extras = dict.fromkeys(
        ["layer_types", "rope_parameters", "text_config", "architectures", "partial_rotary_factor"]
    )
    config = {"rope_scaling": yarn(beta_fast=32, mscale=1, attention_factor=1), **extras, **config_of(family)}
    if family == "phi3":
        config["rope_scaling"] = {"type": "su", "factor": 2, "long_factor": [2] * 6, "short_factor": [1] * 6}
    if family in ("glm_moe_dsa", "mimo_v2_flash"):
        config["rope_scaling"] = {"rope_type": "default"}
    if family == "deepseek_v4":
        config["rope_scaling"] = yarn(beta_fast=32, attention_factor=1)
    if family == "mimo_v2_flash":
        config["partial_rotary_factor"] = 0.5
    shapes, before = shapes_of(config), copy.deepcopy(config)
    for changed in changed_copies(config):
        with contextlib.suppress(GgufsmithError):
            declare(registry.find(changed), changed, shapes)
    assert config == before


def header_of(config):
    declared = declare(registry.find(config), config, None)
    metadata = {"general.architecture": declared.architecture, **declared.metadata}
    return metadata, {name: view.shape for name, view in declared.tensors.items()}


@pytest.mark.parametrize("family", CONFIGS)
def test_recovers_a_config_with_the_same_keys_and_nothing_lost(family):
    metadata, shapes = header_of(config_of(family))
    _, config, lost = config_recovery.recover(metadata, shapes)
    assert not lost
    again, same_shapes = header_of(config)
    assert same_shapes == shapes
    assert again.keys() == metadata.keys()
    for key in metadata:
        for odd in ("text", np.float32(0), np.array([1, 2]), 2**32 - 1, 0):
            with contextlib.suppress(GgufsmithError):
                config_recovery.recover({**metadata, key: odd}, shapes)


def test_recovering_names_what_it_cannot_keep():
    metadata, shapes = header_of(config_of("llama"))
    assert (
        "llama.attention.causal"
        in config_recovery.recover({**metadata, "llama.attention.causal": False}, shapes)[2][0]
    )
    with pytest.raises(SourceError, match=r"blk\.0\.extra\.weight has no place"):
        config_recovery.recover(metadata, {**shapes, "blk.0.extra.weight": (1,)})
    with pytest.raises(UnsupportedError, match="mamba"):
        config_recovery.recover({"general.architecture": "mamba"}, shapes)
