"""Asking for a checkpoint's other files, and what the other commands make of a projector."""

import json

import pytest

import ggufsmith
from ggufsmith.cli.main import main
from ggufsmith.errors import SourceError, UnsupportedError, UsageError
from support import matching, tiny, vision

FAMILY = "qwen3_vl"


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    path = tmp_path_factory.mktemp("projector") / "mmproj.gguf"
    return ggufsmith.convert(vision.checkpoint(FAMILY), path, "f32", mmproj=True).path


def planned(dest, outtype="auto", **options):
    files = ggufsmith.plan(vision.checkpoint(FAMILY), dest, outtype, model_name="Eye", **options).files
    return [(file.path.name, file.outtype) for file in files]


def test_files_are_named_so_that_llama_server_finds_them(tmp_path):
    assert planned(tmp_path / "mine.gguf", mmproj=True) == [("mine.gguf", "f16")]
    [(name, _)] = planned(tmp_path, mmproj=True)
    assert name.startswith("mmproj-") and name.endswith("-F16.gguf")
    assert planned(tmp_path / "m-{ftype}.gguf", "q4_k_m,q5_k_m,bf16", companions=True) == [
        *((f"m-{kind}.gguf", kind) for kind in ("q4_k_m", "q5_k_m", "bf16")),
        *((f"mmproj-m-{kind}.gguf", kind) for kind in ("q8_0", "bf16")),
    ]


def test_the_options_of_the_model_leave_its_projector_alone(tmp_path):
    options = {"split_max_tensors": 20, "token_embedding_type": "f16", "tensor_types": ["ffn_up=q4_0"]}
    *model, projector = ggufsmith.plan(
        vision.checkpoint(FAMILY), tmp_path / "m.gguf", "q8_0", companions=True, **options
    ).files
    assert len(model) == 2
    assert {tensor.type for tensor in projector.tensors} == {"q8_0", "f32"}


def test_only_the_model_is_calibrated(tmp_path, text):
    source, options = vision.checkpoint(FAMILY), {"calibration": text, "calibration_tokens": 256}
    result = ggufsmith.convert(source, tmp_path / "m.gguf", "q4_0", companions=True, verify=True, **options)
    alone = ggufsmith.convert(source, tmp_path / "alone.gguf", "q8_0", mmproj=True)
    assert result.files[1].path.read_bytes() == alone.path.read_bytes()


def test_the_command_mentions_a_projector_until_it_is_written(tmp_path, capsys):
    arguments = ["convert", str(vision.checkpoint(FAMILY)), "--outfile", str(tmp_path / "m.gguf")]
    assert main(arguments) == 0
    assert "--companions" in capsys.readouterr().err
    assert main([*arguments, "--companions"]) == 0
    out, err = capsys.readouterr()
    assert "mmproj-m.gguf: projector f16" in out and "tower" not in err


def test_a_checkpoint_that_lost_its_tower_gives_only_the_model(tmp_path):
    source = vision.checkpoint(FAMILY)
    weights = {name: one for name, one in matching.weights_of(source).items() if "visual" not in name}
    source = matching.altered(source, tmp_path / "source", weights=weights)
    with pytest.raises(SourceError, match="no vision tower"):
        ggufsmith.plan(source, mmproj=True)
    assert not any("--companions" in note for note in ggufsmith.plan(source).notes)
    plan = ggufsmith.plan(source, companions=True)
    assert len(plan.files) == 1 and any("adds no file" in note for note in plan.notes)


def test_a_text_model_gives_no_projector():
    with pytest.raises(UnsupportedError, match="no vision tower"):
        ggufsmith.plan(tiny.checkpoint("llama"), mmproj=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "has no preprocessor_config.json"),
        ({"image_mean": 0.5}, "preprocessor_config.json gives no image_std"),
        ({"image_mean": [1, 2], "image_std": 1}, r"preprocessor_config.json: image_mean is \[1, 2\]"),
        ({"image_mean": 0, "image_std": 0}, "image_std is 0, but must be a positive"),
    ],
)
def test_faulty_image_settings_stop_the_run_before_any_file(settings, message, tmp_path):
    source = matching.altered(vision.checkpoint(FAMILY), tmp_path / "source")
    (source / "preprocessor_config.json").unlink()
    if settings:
        (source / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(SourceError, match=message):
        ggufsmith.convert(source, tmp_path / "out" / "m.gguf", companions=True)
    assert not (tmp_path / "out").exists()
    assert ggufsmith.plan(source).files


def test_another_tokenizer_does_not_hide_the_image_settings(projector, tmp_path):
    source = vision.checkpoint(FAMILY)
    path = matching.to_f32(source, tmp_path, mmproj=True, tokenizer=tiny.checkpoint("llama"))
    assert path.read_bytes() == projector.read_bytes()


@pytest.mark.parametrize(
    ("family", "tower", "message"),
    [
        ("qwen3_vl", {"spatial_merge_size": 3}, "two by two"),
        ("qwen3_vl", {"hidden_act": "relu"}, "only GELU"),
        ("qwen2_5_vl", {"fullatt_block_indexes": [1]}, "evenly spaced"),
        ("qwen2_5_vl", {"window_size": 56}, "112 pixels"),
        ("gemma3", {"intermediate_size": 64}, "would swap"),
        ("mistral3", {"rope_parameters": {"rope_theta": 500.0}}, "rotates with 10000"),
    ],
)
def test_a_tower_that_libmtmd_would_run_wrongly_is_refused(family, tower, message):
    source = vision.checkpoint(family)
    config = matching.config_of(source)
    config["vision_config"] |= tower
    with pytest.raises(UnsupportedError, match=message):
        ggufsmith.plan(source, mmproj=True, config=config)


@pytest.mark.parametrize(
    "options",
    [
        {"companions": True},
        {"draft": True},
        {"vocab_only": True},
        {"tp": 2},
        {"split_max_size": "1M"},
        {"calibrate": True},
        {"sentence_transformers_dense_modules": True},
    ],
)
def test_conflicting_options_are_refused_at_once(options):
    with pytest.raises(UsageError, match="--mmproj"):
        ggufsmith.convert("no/such-model", mmproj=True, **options)


@pytest.mark.parametrize(
    "change",
    [
        {"set": {"clip.vision.patch_size": 4}},
        {"set": {"clip.use_silu:bool": True}},
        {"remove": ["clip.use_gelu"]},
    ],
)
def test_verify_checks_a_projector_s_keys(projector, change, tmp_path):
    ggufsmith.edit(projector, tmp_path / "edited.gguf", **change)
    [problem] = ggufsmith.verify(tmp_path / "edited.gguf", vision.checkpoint(FAMILY)).problems
    assert problem.startswith("clip.")


def test_the_other_commands_know_a_projector(projector, tmp_path):
    source = vision.checkpoint(FAMILY)
    groups = {group.name for group in ggufsmith.inspect(projector).groups}
    assert groups == {"embeddings", "attention", "feed-forward", "projection", "norms and biases"}
    smaller = ggufsmith.quantize_file(projector, tmp_path / "q8_0.gguf", "q8_0").path
    assert ggufsmith.verify(smaller, source).ok
    with pytest.raises(UsageError, match="only the first file of a split projector"):
        ggufsmith.quantize_file(projector, tmp_path / "split.gguf", "q8_0", split_max_tensors=10)
    with pytest.raises(UsageError, match="Calibration cannot find that out for projector files"):
        ggufsmith.quantize_file(projector, tmp_path / "small.gguf", "iq2_xxs")
    with pytest.raises(UnsupportedError, match="Leave out --logits"):
        ggufsmith.verify(projector, source, logits=True)
    with pytest.raises(UnsupportedError, match="projector"):
        ggufsmith.restore(projector, tmp_path / "restored")
