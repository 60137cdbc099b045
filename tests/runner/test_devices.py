"""`device="cuda"` puts every tensor where it is needed. The device is pretended: see support/devices.py."""

import gguf
import numpy as np
import pytest
import torch

import ggufsmith
from ggufsmith.calibration import moments
from ggufsmith.runner import routed_experts, skeleton
from support import tiny
from support.devices import WrongDevice, pretended_cuda

# Dense, MoE, MLA and hybrid.
FAMILIES = ("llama", "granitemoe", "deepseek_v3", "qwen3_next")
TOKENS = 32


def calibrated(family, path, text, **options):
    source = tiny.checkpoint(family)
    return ggufsmith.convert(source, path, "q4_0", calibration=text, calibration_tokens=TOKENS, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversion_with_a_size_target(family, text, tmp_path):
    limit = ggufsmith.plan(tiny.checkpoint(family), outtype="q5_0", pure=True).size
    options = {"target_size": limit, "save_imatrix": tmp_path / "imatrix.gguf"}
    with pretended_cuda() as used:
        path = calibrated(family, tmp_path / "m.gguf", text, device="cuda", **options).path
    assert {"mm", "searchsorted"} <= used
    assert path.stat().st_size <= limit
    assert ggufsmith.verify(path, tiny.checkpoint(family)).ok


def test_a_conversion_resumes_on_the_device(text, tmp_path):
    def interrupt(now):
        if (now.stage, now.done) == ("calibrating", 1):
            raise KeyboardInterrupt

    tiny.checkpoint("llama")
    with pretended_cuda():
        with pytest.raises(KeyboardInterrupt):
            calibrated("llama", tmp_path / "m.gguf", text, device="cuda", progress=interrupt)
        result = calibrated("llama", tmp_path / "m.gguf", text, device="cuda")
    assert "calibration resumed after 1 layers" in result.notes


@pytest.mark.parametrize("family", FAMILIES)
def test_an_importance_matrix_is_the_cpus(family, text, tmp_path):
    source = tiny.checkpoint(family)
    ggufsmith.calibrate(source, tmp_path / "cpu.gguf", text=text, tokens=TOKENS)
    with pretended_cuda() as used:
        ggufsmith.calibrate(source, tmp_path / "cuda.gguf", text=text, tokens=TOKENS, device="cuda")
    assert "mm" in used
    files = (gguf.GGUFReader(tmp_path / name).tensors for name in ("cpu.gguf", "cuda.gguf"))
    for expected, found in zip(*files, strict=True):
        np.testing.assert_allclose(found.data, expected.data, rtol=1e-2, err_msg=found.name)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_evaluation_is_the_cpus(family, text, tmp_path):
    source = tiny.checkpoint(family)
    path = ggufsmith.convert(source, tmp_path / "m.gguf", "q4_0").path
    expected = ggufsmith.evaluate(path, source, text=text, tokens=TOKENS).scores[0]
    with pretended_cuda() as used:
        found = ggufsmith.evaluate(path, source, text=text, tokens=TOKENS, device="cuda").scores[0]
    assert "mm" in used
    assert found.mean_divergence == pytest.approx(expected.mean_divergence, rel=0.05)


def _weights_stay_behind(self, *args, read=skeleton.Skeleton.read):
    return read(self, *args).cpu() if "mlp" in args[0] or "moe" in args[0] else read(self, *args)


def _routing_weights_come_back(self, expert, of=routed_experts.Routing.of):
    tokens, weights = of(self, expert)
    return tokens, weights * torch.ones(len(weights))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "message"),
    [
        (skeleton.Skeleton, "read", _weights_stay_behind, "mm.* on the CPU and on cuda"),
        # This one is met on a worker's thread.
        (routed_experts.Routing, "of", _routing_weights_come_back, "mul.* on the CPU and on cuda"),
        (moments, "as_array", np.asarray, "cannot become an array"),
    ],
)
def test_a_planted_fault_is_refused(owner, name, fault, message, text, tmp_path, monkeypatch):
    source = tiny.checkpoint("granitemoe")
    monkeypatch.setattr(owner, name, fault)
    with pretended_cuda(), pytest.raises(WrongDevice, match=message):
        ggufsmith.calibrate(source, tmp_path / "imatrix.gguf", text=text, tokens=TOKENS, device="cuda")
