"""Real matrices are many slabs, and a transposed one's slab is many boxes. Tiny ones need smaller limits."""

import pytest
import torch

import ggufsmith
from ggufsmith.source import tiles
from support import damage
from support.converted import converted, tensors_in

TRANSPOSED = "blk.0.ffn_down_exps.weight"
DBRX = {"wide": True, "n_layers": 1, "ffn_config": {"ffn_hidden_size": 768, "moe_num_experts": 4}}


@pytest.fixture
def shrink(monkeypatch):
    def apply():
        monkeypatch.setattr(tiles, "TILE_ELEMENTS", 30_000)
        monkeypatch.setattr(tiles, "_TRANSPOSED_SLAB_BYTES", 50_000)

    return apply


@pytest.mark.parametrize("outtype", ["f32", "q4_k_m", "q8align"])
def test_results_do_not_depend_on_the_cut(tmp_path, shrink, outtype):
    path, source = converted("dbrx", outtype, **DBRX)
    errors = [tensor.error for tensor in ggufsmith.verify(path, source).tensors]
    whole = tensors_in(ggufsmith.restore(path, tmp_path / "whole").folder)
    shrink()
    result = ggufsmith.verify(path, source, threads=3)
    assert result.ok
    assert [tensor.error for tensor in result.tensors] == pytest.approx(errors, rel=0.05)
    cut = tensors_in(ggufsmith.restore(path, tmp_path / "cut", threads=3).folder)
    assert all(torch.equal(cut[name], tensor) for name, tensor in whole.items())


def test_a_block_in_the_last_box_of_a_later_slab_is_located(tmp_path, shrink):
    path, source = converted("dbrx", "q4_0", **DBRX)
    wrong = damage.with_bytes_changed(
        path, tmp_path / "m", TRANSPOSED, lambda blocks: blocks[3, 201, 23].fill(0)
    )
    shrink()
    (problem,) = ggufsmith.verify(wrong, source).problems
    assert "expert 3: 1 block is off by more than q4_0 allows, from row 201, column 736" in problem
