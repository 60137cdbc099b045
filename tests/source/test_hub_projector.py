"""A projector from a hub on loopback."""

import pytest

import ggufsmith
from support import matching, vision


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
def test_a_streamed_projector_reads_only_its_tower(family, hub, tmp_path, monkeypatch):
    source = vision.checkpoint(family)
    hub.publish("owner/eye", source)
    monkeypatch.chdir(tmp_path)
    path = ggufsmith.convert("owner/eye", outtype="f32", mmproj=True, remote=True).path
    assert path.name == "mmproj-owner-eye-f32.gguf"
    matching.assert_same_tensors(path, matching.to_f32(source, tmp_path, mmproj=True))
    assert hub.weight_bytes < 0.8 * (source / "model.safetensors").stat().st_size
