"""ModelOpt's formats decode to what its own code gives."""

import json

import numpy as np
import pytest
import torch

from ggufsmith.errors import UnsupportedError
from support import tiny
from support.folders import assert_refused, change_json, change_weights, copied, values_of, weights_of

pytestmark = pytest.mark.filterwarnings("ignore")


def nvfp4(folder, *, smoothed=False):
    """Quantizes the folder's projections, and returns the weights that its layers then apply."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    stored, expected = {}, weights_of(folder)
    for name, weight in expected.items():
        if name.endswith(("_proj.weight", "_proj")):
            packed, scale, scale_2 = NVFP4QTensor.quantize(weight, 16)
            expected[name] = packed.dequantize(scale=scale, double_scale=scale_2, block_sizes={-1: 16})
            module = name.removesuffix("weight")
            stored |= {name: packed._quantized_data, f"{name}_scale": scale, f"{name}_scale_2": scale_2}
            if name.endswith(".weight"):
                stored[f"{module}input_scale"] = torch.tensor(0.1)
            if smoothed:
                stored[f"{module}pre_quant_scale"] = factors = torch.linspace(0.5, 2, weight.shape[1])
                expected[name] *= factors
    change_weights(folder, stored)
    return expected


@pytest.mark.parametrize("case", ["in the config", "in a file", "nowhere", "AWQ", "fused experts"])
def test_nvfp4(case, tmp_path):
    layout = "fused" if case == "fused experts" else "published"
    folder = copied(tiny.checkpoint("qwen3_moe", layout=layout), tmp_path)
    expected = nvfp4(folder, smoothed=case == "AWQ")
    settings = {"quant_algo": "NVFP4_AWQ" if case == "AWQ" else "NVFP4"}
    if case == "in a file":
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    elif case != "nowhere":
        change_json(folder / "config.json", quantization_config={"quant_method": "modelopt", **settings})
    values = values_of(folder)
    assert values.keys() == expected.keys()
    assert all(np.array_equal(values[name], expected[name].numpy()) for name in values)


def test_block_fp8(tmp_path):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    folder = copied(tiny.checkpoint("llama", wide=True), tmp_path)
    name, blocks = "model.layers.0.mlp.up_proj.weight", {-1: 128, -2: 128}
    packed, scale = FP8QTensor.quantize(weights_of(folder)[name], block_sizes=blocks)
    change_weights(folder, {name: packed._quantized_data, f"{name}_scale": scale.reshape(6, 1, 2, 1)})
    change_json(folder / "config.json", quantization_config={"quant_algo": "FP8_PB_WO"})
    assert np.array_equal(values_of(folder)[name], packed.dequantize(scale=scale, block_sizes=blocks).numpy())


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_algo": "W4A16_AWQ"},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A16_AWQ"}}},
    ],
)
def test_its_other_formats_are_named(settings, tmp_path):
    folder = copied(tiny.checkpoint("llama"), tmp_path)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_refused(folder, tmp_path, UnsupportedError, "ModelOpt's W4A16_AWQ")
