"""Projectors in libmtmd, and their text models in llama.cpp, against transformers."""

import copy
import json
import re
from functools import cache, partial

import gguf
import pytest
import torch
from transformers import AutoConfig

import ggufsmith
from ggufsmith.archs import registry
from ggufsmith.archs.declaration import declare
from support import llama, matching, tiny, vision

every_family = pytest.mark.parametrize("family", vision.FAMILIES)
OWN_TEXT_MODELS = [name for name, family in vision.FAMILIES.items() if family.sections]
# ggml's convolution and GELU go through f16.
TOLERANCE = 1e-6


@cache
def converted(family):
    source = vision.checkpoint(family)
    files = ggufsmith.convert(
        source, source.parent / f"{family}.gguf", "f32", companions=True, verify=True
    ).files
    assert [file.kind for file in files] == ["text", "projector"]
    return tuple(file.path for file in files)


def error_of(family, projector, *, newer=False):
    image = vision.picture(family)
    ours = vision.embeddings(converted(family)[0], projector, image, newer=newer)
    return vision.error(ours, vision.reference_embeddings(family, image))


def test_every_projector_has_a_tiny_model():
    projectors = [known for known in registry.built_in() if known.file_kind == "projector"]
    assert {name for known in projectors for name in known.model_types} == set(vision.FAMILIES)


@every_family
def test_image_embeddings_match_transformers(family, tmp_path):
    projector = converted(family)[1]
    assert family == "gemma4" or error_of(family, projector) < TOLERANCE
    assert error_of(family, projector, newer=True) < TOLERANCE

    source = vision.checkpoint(family, "fused")
    live = matching.to_f32(vision.model(family), tmp_path, "live.gguf", mmproj=True, tokenizer=source)
    for other in matching.to_f32(source, tmp_path, mmproj=True), live:
        matching.assert_same_tensors(projector, other)


@every_family
def test_a_planted_swap_fails_in_libmtmd_and_in_verify(family, tmp_path):
    source = vision.checkpoint(family)
    weights = matching.weights_of(source)
    for name in [name for name in weights if "vis" in name and ".1." in name]:
        if "qkv" in name:
            queries, keys, values = weights[name].chunk(3)
            weights[name] = torch.cat([keys, queries, values])
        elif "q_proj" in name:
            partner = name.replace("q_proj", "k_proj")
            weights[name], weights[partner] = weights[partner], weights[name]
    swapped = matching.to_f32(
        matching.altered(source, tmp_path / "s", weights=weights), tmp_path, mmproj=True
    )
    assert error_of(family, swapped, newer=family == "gemma4") > 100 * TOLERANCE
    assert "v.blk.1.attn_" in ggufsmith.verify(swapped, source).problems[0]


@every_family
def test_the_text_model_matches_transformers(family):
    text = vision.FAMILIES[family].text
    assert matching.worst_error(converted(family)[0], vision.model(family)) < matching.tolerance(text)


@pytest.mark.parametrize("family", OWN_TEXT_MODELS)
def test_a_text_model_with_three_axes_is_run_and_restored_as_a_plain_one(family, tmp_path):
    path = converted(family)[0]
    keys = ggufsmith.inspect(path)
    sections = keys.metadata[f"{keys.architecture}.rope.dimension_sections"]
    assert sections == [*vision.FAMILIES[family].sections, 0]
    assert ggufsmith.verify(path, vision.checkpoint(family), logits=True).problems == ()
    ggufsmith.restore(path, tmp_path / "restored")
    assert matching.worst_error(path, tiny.load(tmp_path / "restored")) < 1e-9


@pytest.mark.parametrize("transposed", [False, True])
def test_qwen3_vl_s_experts_may_lie_either_way_round(transposed, tmp_path):
    source = vision.checkpoint("qwen3_vl_moe", "fused")
    weights = {
        name: one.mT if ".experts." in name and transposed else one
        for name, one in matching.weights_of(source).items()
    }
    path = matching.to_f32(matching.altered(source, tmp_path / "source", weights=weights), tmp_path)
    matching.assert_same_tensors(path, converted("qwen3_vl_moe")[0])


def test_build_9222_normalises_gemma_4_s_embeddings_too_late(tmp_path):
    result = ggufsmith.convert(vision.checkpoint("gemma4"), tmp_path / "m.gguf", "f32", mmproj=True)
    assert any("9222" in note for note in result.notes)
    image = vision.picture("gemma4")
    ours = vision.embeddings(converted("gemma4")[0], result.path, image)
    right = vision.reference_embeddings("gemma4", image)
    assert vision.error(ours, right) > 1e-3
    assert vision.error(ours, right / (right**2).mean(-1, keepdims=True) ** 0.5) < TOLERANCE


def test_gemma_s_published_tower_is_one_module_deeper(tmp_path):
    source = vision.checkpoint("gemma3")
    deeper = partial(re.sub, r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.")
    weights = {deeper(name): one for name, one in matching.weights_of(source).items()}
    path = matching.to_f32(matching.altered(source, tmp_path / "s", weights=weights), tmp_path, mmproj=True)
    matching.assert_same_tensors(path, converted("gemma3")[1])


def test_mistral_3_wraps_whichever_text_model_it_names():
    def wrapped(model_type):
        config = {"architectures": ["Mistral3ForConditionalGeneration"]}
        return registry.find(config | {"text_config": {"model_type": model_type}})

    assert (wrapped("mistral").name, wrapped("ministral3").name) == ("llama", "mistral3")
    with pytest.raises(ggufsmith.UnsupportedError, match=r"model_type 'other'.*--mmproj"):
        wrapped("other")


def test_qwen2_vl_s_published_config_is_flat(tmp_path):
    source = vision.checkpoint("qwen2_vl")
    config = matching.config_of(source)
    config = {**config.pop("text_config"), **config}
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope["rope_theta"]
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    files = ggufsmith.convert(source, tmp_path / "m.gguf", "f32", config=config, companions=True).files
    assert [file.path.read_bytes() for file in files] == [path.read_bytes() for path in converted("qwen2_vl")]


def test_qwen3_vl_keeps_its_published_sections():
    rope = {"rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    config = {"model_type": "qwen3_vl", "text_config": {"rope_parameters": rope}}
    keys = declare(registry.find(config), config, None).metadata
    assert keys["qwen3vl.rope.dimension_sections"].tolist() == [24, 20, 20, 0]


@every_family
def test_defaults_are_those_of_transformers(family):
    def keys(config, kind):
        declared = declare(registry.find(config, kind), config | vision.BESIDE, None)
        return {
            key: repr(value)
            for key, value in declared.metadata.items()
            if "attention.key" not in key and "attention.value" not in key
        }

    text = (
        {"model_type": vision.FAMILIES[family].text} if family in ("idefics3", "smolvlm", "mistral3") else {}
    )
    # Some of the default sizes do not fit each other.
    tower = {} if family.startswith("qwen") else {"image_size": 1024}
    tower |= {"model_type": "pixtral"} if family == "mistral3" else {}
    sparse = {"model_type": family, "text_config": text, "vision_config": tower}
    full = AutoConfig.for_model(**copy.deepcopy(sparse)).to_dict()
    for kind in ["projector", *["text"] * (family in OWN_TEXT_MODELS)]:
        assert keys(sparse, kind) == keys(full, kind)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "mistral3"])
def test_projectors_run_in_smaller_types(family, tmp_path):
    bounds = {"f16": 1e-5, "bf16": 3e-4, "q8_0": 2e-3, "q4_k_m": 0.05}
    result = ggufsmith.convert(vision.checkpoint(family), tmp_path, list(bounds), mmproj=True, verify=True)
    for file in result.files:
        assert file.path.name.startswith("mmproj-")
        assert error_of(family, file.path) < bounds[file.outtype]
    sizes = {file.outtype: file.size for file in result.files}
    assert sizes["q4_k_m"] < sizes["q8_0"] < sizes["f16"]


def test_another_scale_of_pixels_is_folded_into_the_keys(tmp_path):
    source = matching.altered(vision.checkpoint("gemma3"), tmp_path / "source")
    (source / "preprocessor_config.json").unlink()
    mean, std = ([255 * value for value in each] for each in (vision.MEAN, vision.STD))
    settings = {"do_rescale": False, "image_mean": mean, "image_std": std}
    (source / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert error_of("gemma3", matching.to_f32(source, tmp_path, mmproj=True)) < TOLERANCE


def test_real_smolvlm_names_a_colour(tmp_path):
    from huggingface_hub import snapshot_download

    patterns = ["*config.json", "tokenizer.json", "chat_template.json", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=patterns)
    text, projector = (
        file.path for file in ggufsmith.convert(source, tmp_path, "q8_0", companions=True).files
    )
    assert gguf.GGUFReader(projector).fields["clip.vision.preproc_image_size"].contents() == 2048
    # As published, every picture is enlarged to sixteen tiles.
    ggufsmith.edit(projector, set={"clip.vision.preproc_image_size": 512})
    (tmp_path / "green.ppm").write_bytes(b"P6 64 64 255\n" + bytes((20, 190, 30)) * 64 * 64)
    question = (
        "--image",
        tmp_path / "green.ppm",
        "-p",
        "What colour is this picture?",
        "-n",
        12,
        "--temp",
        0,
    )
    quick = ("-t", 1, "-c", 512, "--no-warmup")
    done = llama.run("llama-mtmd-cli", "-m", text, "--mmproj", projector, *question, *quick, newer=True)
    assert "green" in done.stdout.lower(), done.stdout + done.stderr[-2000:]
