"""The codebook types that need importance are refused without it, and never for a gap in it."""

import gguf
import pytest

import ggufsmith
from support import tiny
from support.stacks import file_types, write_importance, write_stack


@pytest.fixture
def stack(tmp_path):
    return write_stack(tmp_path / "in.gguf", layers=3, experts=4, tied=True)


@pytest.mark.parametrize(
    ("outtype", "options"),
    [("q8_0,iq2_m", {}), ("iq3_xs", {}), ("q4_0", {"tensor_types": ["up_exps=iq1_m"]})],
)
def test_nothing_is_written_without_importance(stack, tmp_path, outtype, options):
    with pytest.raises(ggufsmith.UsageError, match=r"--imatrix FILE.*--calibration"):
        ggufsmith.quantize_file(stack, tmp_path / "out.gguf", outtype, **options)
    assert list(tmp_path.iterdir()) == [stack]


def test_a_hub_model_is_refused_before_its_download(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ggufsmith.UsageError, match=r"IQ1_M.*--imatrix"):
        ggufsmith.convert("owner/model", outtype="iq1_m")


def test_plans_give_sizes_and_say_what_is_missing():
    source = tiny.checkpoint("qwen3_moe", wide=True)
    plan = ggufsmith.plan(source, outtype="iq2_xxs")
    assert any("--imatrix" in note for note in plan.notes)
    estimate = ggufsmith.estimate(source, "iq2_xxs,iq3_s")
    assert estimate.sizes[0].size == plan.size
    assert "Writing iq2_xxs needs --imatrix or --calibration." in estimate.notes


def test_an_estimate_is_of_the_file_that_can_be_written(tmp_path):
    source = tiny.checkpoint("qwen3_moe", wide=True)
    imatrix = write_importance(tmp_path / "imatrix.gguf", ggufsmith.convert(source, tmp_path / "a.gguf").path)
    plan = ggufsmith.plan(source, outtype="iq3_xxs", imatrix=imatrix)
    [size] = ggufsmith.estimate(source, "iq3_xxs").sizes
    assert size.expert_size + size.other_size == sum(tensor.size for tensor in plan.tensors)


def test_gaps_in_the_importance_stop_nothing_and_copies_need_none(stack, tmp_path):
    """The last layer predicts further tokens, so that llama-imatrix never runs it."""
    imatrix = write_importance(tmp_path / "imatrix.gguf", stack, leave_out=r"blk\.2\.")
    predicting = {"llama.nextn_predict_layers": 1}
    result = ggufsmith.quantize_file(
        stack, tmp_path / "out.gguf", "iq1_s", pure=True, imatrix=imatrix, override_kv=predicting
    )
    types = file_types(result.path)
    assert types["token_embd.weight"] == types["blk.2.ffn_up_exps.weight"] == "iq1_s"
    assert gguf.GGUFReader(result.path).fields["general.file_type"].contents() == 24
    assert file_types(ggufsmith.quantize_file(result.path, tmp_path / "copy.gguf", "copy").path) == types
