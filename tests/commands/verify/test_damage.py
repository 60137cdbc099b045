"""Many kinds of damage, in files of 2, 4 and 8 bits that were rounded in each way."""

import functools
import json
import shutil
import zlib
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ggufsmith
from ggufsmith.base.scratch import Scratch
from ggufsmith.gguf_io.imatrix_files import write_imatrix
from ggufsmith.quant import codec
from ggufsmith.source.gguf_file import open_gguf
from support import damage, llama
from support.converted import converted, tensors_in

UP, GATE = "blk.0.ffn_up_exps.weight", "blk.0.ffn_gate_exps.weight"
QUERY, HEAD, EMBEDDING = "blk.0.attn_q.weight", "output.weight", "token_embd.weight"
SHAPE = {"wide": True, "num_hidden_layers": 1, "num_experts": 4, "tie_word_embeddings": False}
RELEASE = Path(__file__).parents[2] / "promises" / "releases" / "0.1.0"


class Target:
    """The last matrix of a tensor in a file, and the weights that it was made from."""

    def __init__(self, path, exact, name):
        self.path, self.name, self.exact = path, name, exact
        self.tensor = damage.mapped(path, name)
        self.blocks = self.tensor[-1]
        self.bytes = self.blocks.reshape(-1)
        self.type = open_gguf(path).tensors[name].type
        self.random = np.random.default_rng(0)

    @functools.cached_property
    def weights(self):
        rows = len(self.tensor) * len(self.blocks)
        return open_gguf(self.exact).tensors[self.name].read(rows - len(self.blocks), rows, Scratch())

    def hold(self, weights, rows=slice(None)):
        """Blocks that are sound, and made from other weights."""
        packed = codec.pack(np.ascontiguousarray(weights[rows], np.float32), self.type)
        self.blocks[rows] = packed.reshape(self.blocks[rows].shape)

    def noise(self, share, rank=None):
        height, width = self.weights.shape
        normal = self.random.normal
        noise = (
            normal(size=(height, rank)) @ normal(size=(rank, width)) if rank else normal(size=(height, width))
        )
        return noise * (share * self.weights.std() / noise.std())


def put(array, place, values):
    array[place] = values


def swap(first, second):
    first[...], second[...] = np.array(second), np.array(first)


def with_columns_swapped(weights):
    return weights[:, np.r_[:5, 40, 6:40, 5, 41 : weights.shape[1]]]


def with_one_negated(weights):
    changed = weights.copy()
    changed[9, np.abs(weights[9]).argmax()] *= -1
    return changed


KINDS = {
    "a quarter of an expert zeroed": (UP, lambda t: t.blocks[: len(t.blocks) // 4].fill(0)),
    "an expert zeroed": (UP, lambda t: t.blocks.fill(0)),
    "a hole of 4 KiB": (UP, lambda t: t.bytes[1000:5096].fill(0)),
    "a sector of noise": (UP, lambda t: put(t.bytes, slice(512, 1024), t.random.integers(0, 256, 512))),
    "a sector of ones": (UP, lambda t: t.bytes[512:1024].fill(255)),
    "a block zeroed": (UP, lambda t: t.blocks[9, 0].fill(0)),
    "a row of the head zeroed": (HEAD, lambda t: t.blocks[77].fill(0)),
    "a row of the embedding zeroed": (EMBEDDING, lambda t: t.blocks[77].fill(0)),
    "bytes shifted by one": (UP, lambda t: put(t.bytes, slice(None), np.roll(t.bytes, 1))),
    "rows shifted by one": (UP, lambda t: put(t.blocks, slice(None), np.roll(t.blocks, 1, 0))),
    "32 rows swapped": (UP, lambda t: swap(t.blocks[:16], t.blocks[16:32])),
    "two rows of the head swapped": (HEAD, lambda t: swap(t.blocks[5], t.blocks[6])),
    "a row repeated": (UP, lambda t: put(t.blocks, 8, t.blocks[7])),
    "two experts swapped": (UP, lambda t: swap(t.tensor[0], t.tensor[1])),
    "gate in the place of up": (UP, lambda t: put(t.tensor, -1, damage.mapped(t.path, GATE)[-1])),
    "an expert times 0.5": (UP, lambda t: t.hold(0.5 * t.weights)),
    "an expert times 1.5": (UP, lambda t: t.hold(1.5 * t.weights)),
    "an expert times 0.9": (UP, lambda t: t.hold(0.9 * t.weights)),
    "an expert times 1.1": (UP, lambda t: t.hold(1.1 * t.weights)),
    "an expert negated": (UP, lambda t: t.hold(-t.weights)),
    "a row times 0.5": (UP, lambda t: t.hold(0.5 * t.weights, slice(9, 10))),
    "a row times 1.5": (UP, lambda t: t.hold(1.5 * t.weights, slice(9, 10))),
    "an expert transposed": (UP, lambda t: t.hold(t.weights.T.reshape(t.weights.shape))),
    "two columns swapped": (UP, lambda t: t.hold(with_columns_swapped(t.weights))),
    "a column zeroed": (UP, lambda t: t.hold(t.weights * (np.arange(t.weights.shape[1]) != 5))),
    "one large weight negated": (UP, lambda t: t.hold(with_one_negated(t.weights), slice(9, 10))),
    "noise of 4%": (UP, lambda t: t.hold(t.weights + t.noise(0.04))),
    "an adapter of 4% merged": (QUERY, lambda t: t.hold(t.weights + t.noise(0.04, rank=4))),
    "a norm's weight changed": ("blk.0.attn_norm.weight", lambda t: t.hold(t.weights + np.eye(1, 256) / 100)),
}
TYPES = ["q2_k", "q4_k_m", "q4_0", "q8_0"]
ROUNDINGS = ["plain", "imatrix", "calibrated"]


def missed(kinds, path, source, exact, folder, **options):
    """The kinds of damage for which verify does not blame the damaged tensor, and that alone."""
    assert ggufsmith.verify(path, source, **options).problems == ()
    passed = []
    for kind, (name, spoil) in kinds.items():
        target = Target(shutil.copyfile(path, folder / "damaged.gguf"), exact, name)
        spoil(target)
        target.tensor.flush()
        tensors = ggufsmith.verify(target.path, source, threads=1, **options).tensors
        if [each.name for each in tensors if not each.ok] != [name]:
            passed.append(kind)
    return passed


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    exact, source = converted("qwen3_moe", **SHAPE)
    (folder / "text.txt").write_text(llama.TEXT * 8)
    random = np.random.default_rng(0)
    entries = {
        name: (random.lognormal(0, 1, (count, tensor.shape[-1])).astype("f4"), np.ones(count, "f4"))
        for name, tensor in open_gguf(exact).tensors.items()
        if len(tensor.shape) > 1 and name.startswith("blk.")
        for count in [tensor.shape[0] if len(tensor.shape) == 3 else 1]
    }
    write_imatrix(folder / "imatrix.gguf", entries, datasets=["made up"], chunks=1, chunk_size=1)
    calibration = {"calibration": folder / "text.txt", "calibration_tokens": 512}
    for rounding, options in zip(
        ROUNDINGS, [{}, {"imatrix": folder / "imatrix.gguf"}, calibration], strict=True
    ):
        ggufsmith.convert(source, folder / f"{rounding}-{{ftype}}.gguf", TYPES, **options)
    return folder, source, exact


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_every_kind_of_damage_is_caught(files, tmp_path, rounding, type):
    folder, source, exact = files
    assert missed(KINDS, folder / f"{rounding}-{type}.gguf", source, exact, tmp_path) == []


# What is small beside the error of these types, and changes too few signs to show.
SLIGHT = {"an expert times 0.9", "an expert times 1.1", "a column zeroed", "one large weight negated"}
# The one-bit types keep no signs.
SLIGHT_AT_ONE_BIT = {"noise of 4%", "an adapter of 4% merged", "two columns swapped"}
# At about 2 bits, a row of 256 is too short to show these.
ONE_ROW = {"a row times 0.5", "a row times 1.5"}


@pytest.mark.parametrize("type", ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "q2_0"])
def test_damage_is_caught_in_the_narrowest_types(files, tmp_path, type):
    folder, source, exact = files
    unseen = SLIGHT | (SLIGHT_AT_ONE_BIT if "iq1" in type else set())
    unseen |= ONE_ROW if type in ("iq1_s", "iq1_m", "iq2_xxs", "q2_0") else set()
    types = [f"(attn_q|ffn_(up|gate)_exps)={type}"]
    path = ggufsmith.convert(
        source, tmp_path / "m.gguf", "q8_0", tensor_types=types, imatrix=folder / "imatrix.gguf"
    ).path
    kinds = {kind: how for kind, how in KINDS.items() if how[0] in (UP, QUERY) and kind not in unseen}
    assert missed(kinds, path, source, exact, tmp_path) == []


@pytest.mark.parametrize("type", ["iq1_s", "iq2_xxs", "q2_0"])
def test_packing_again_catches_what_the_bounds_cannot(files, tmp_path, type):
    _, source, exact = files
    # The damage is packed without importance, so the matrices that get it must have none.
    width = open_gguf(exact).tensors[HEAD].shape[-1]
    entries = {HEAD: (np.ones((1, width), "f4"), np.ones(1, "f4"))}
    options = {"imatrix": tmp_path / "i.gguf"}
    write_imatrix(options["imatrix"], entries, datasets=["x"], chunks=1, chunk_size=1)
    types = [f"(attn_q|ffn_up_exps)={type}"]
    path = ggufsmith.convert(source, tmp_path / "m.gguf", "q8_0", tensor_types=types, **options).path
    kinds = {kind: KINDS[kind] for kind in SLIGHT | SLIGHT_AT_ONE_BIT | ONE_ROW}
    kinds["nothing"] = (UP, lambda t: t.hold(t.weights))
    assert missed(kinds, path, source, exact, tmp_path, repack=True, **options) == ["nothing"]


def test_packing_again_follows_ranks_and_adapters(files, tmp_path):
    folder, source, _ = files
    options = {"imatrix": folder / "imatrix.gguf", "lora": adapter_for(source, tmp_path / "adapter", 0.01)}
    for file in ggufsmith.convert(source, tmp_path / "m.gguf", "q4_0", tp=2, ep=2, **options).files:
        assert ggufsmith.verify(file.path, source, repack=True, **options).problems == ()
    path = ggufsmith.convert(source, tmp_path / "m.gguf", "iq1_m", **options).path
    assert ggufsmith.verify(path, source, repack=True, **options).problems == ()
    (problem,) = ggufsmith.verify(path, source, repack=True, imatrix=options["imatrix"]).problems
    assert problem.startswith(QUERY)


def test_packing_again_says_what_it_needs(files, tmp_path):
    folder, source, exact = files
    imatrix = {"imatrix": folder / "imatrix.gguf"}
    renamed = {"quantize.imatrix.dataset": "another text"}
    for path, options, message in [
        (folder / "imatrix-q2_k.gguf", {}, "imatrix.gguf. Give it with --imatrix"),
        (folder / "plain-q2_k.gguf", imatrix, "Leave out --imatrix"),
        (folder / "calibrated-q2_k.gguf", {}, "Leave out --repack"),
        (damage.rewritten(folder / "imatrix-q2_k.gguf", tmp_path / "x", renamed), imatrix, "that it names"),
    ]:
        with pytest.raises(ggufsmith.UsageError, match=message):
            ggufsmith.verify(path, source, repack=True, **options)
    assert llama.run("llama-quantize", exact, tmp_path / "theirs.gguf", "q4_k_s", 1).returncode == 0
    assert "another program" in ggufsmith.verify(tmp_path / "theirs.gguf", source, repack=True).notes[-1]


def test_what_adds_half_to_an_error_is_caught_in_the_releases_calibrated_file(tmp_path):
    source, path = RELEASE / "tiny-moe", RELEASE / "calibrated.gguf"
    exact = ggufsmith.convert(source, tmp_path / "exact.gguf", "f32").path

    def add_half(target, rank=None):
        held = codec.unpack(target.blocks.reshape(len(target.blocks), -1), target.type)
        share = (held - target.weights).std() / target.weights.std()
        target.hold(target.weights + target.noise(1.25**0.5 * share, rank))

    slight = (
        "one large",
        "noise of",
        "an adapter of",
        "a norm's",
        "a column",
        "two columns",
        "a row times",
        "a hole",
    )
    kinds = {kind: how for kind, how in KINDS.items() if not kind.startswith(slight)}
    kinds |= {"noise": (UP, add_half), "an adapter": (UP, functools.partial(add_half, rank=8))}
    assert missed(kinds, path, source, exact, tmp_path) == []


def test_importance_that_stretches_every_block_is_no_damage(files, tmp_path):
    _, source, exact = files
    count, _, width = open_gguf(exact).tensors[UP].shape
    sums = np.random.default_rng(0).lognormal(0, 6, (count, width)).astype("f4")
    write_imatrix(
        tmp_path / "i.gguf", {UP: (sums, np.ones(count, "f4"))}, datasets=["x"], chunks=1, chunk_size=1
    )
    path = ggufsmith.convert(source, tmp_path / "m.gguf", "q3_k_s", imatrix=tmp_path / "i.gguf").path
    assert ggufsmith.verify(path, source).problems == ()


def adapter_for(source, folder, share):
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    module = "model.layers.0.self_attn.q_proj"
    weights = tensors_in(source)[f"{module}.weight"].float()
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator) for shape in [(4, weights.shape[1]), (len(weights), 4)])
    halves = {"A": a, "B": b * (share * weights.std() / (b @ a).std())}
    named = {f"base_model.model.{module}.lora_{half}.weight": value for half, value in halves.items()}
    save_file(named, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_missing_adapter_is_caught(files, tmp_path, rounding, type):
    folder, source, _ = files
    adapter = adapter_for(source, tmp_path / "adapter", 0.003 if rounding == "calibrated" else 0.04)
    (problem,) = ggufsmith.verify(folder / f"{rounding}-{type}.gguf", source, lora=adapter).problems
    assert problem.startswith(QUERY)
    assert rounding != "calibrated" or "another --lora" in problem


def one_bit_flipped(path, target):
    return damage.with_bytes_changed(path, target, UP, lambda b: put(b, (1, 3, 0, 17), b[1, 3, 0, 17] ^ 1))


def test_the_record_survives_copies_and_edits(files, tmp_path):
    folder, source, _ = files
    path = folder / "calibrated-q4_0.gguf"
    copies = [
        ggufsmith.quantize_file(path, tmp_path / "copy.gguf", "copy").path,
        ggufsmith.quantize_file(path, tmp_path / "same.gguf", "q4_0").path,
        ggufsmith.quantize_file(path, tmp_path / "split.gguf", "copy", split_max_tensors=4).path,
    ]
    ggufsmith.edit(copies[0], set={"general.name": "Another name"})
    for copy in copies:
        result = ggufsmith.verify(copy, source)
        assert result.ok and "held to the record" in result.checks[-1].summary
    assert (
        "not those that calibration wrote"
        in ggufsmith.verify(one_bit_flipped(copies[0], tmp_path / "x"), source).problems[0]
    )
    assert llama.run("llama-tokenize", "-m", path, "-p", "the").returncode == 0


def test_the_record_forgets_what_is_rounded_anew(files, tmp_path):
    folder, source, _ = files
    path = folder / "calibrated-q8_0.gguf"
    again = functools.partial(ggufsmith.quantize_file, path, allow_requantize=True)
    partly = again(tmp_path / "partly.gguf", "q8_0", tensor_types=["attn_q=q4_0"]).path
    names = open_gguf(partly).metadata["ggufsmith.solved.tensors"]
    assert UP in names and QUERY not in names
    assert ggufsmith.verify(partly, source).problems == ()
    assert not ggufsmith.verify(one_bit_flipped(partly, tmp_path / "x"), source).ok
    assert not any("solved" in key for key in open_gguf(again(tmp_path / "wholly.gguf", "f16").path).metadata)


def test_version_1_of_the_record_and_refusal_of_later_ones(files, tmp_path):
    folder, source, exact = files
    path = folder / "calibrated-q4_0.gguf"
    fields = {
        key.removeprefix("ggufsmith.solved."): field.contents()
        for key, field in gguf.GGUFReader(path).fields.items()
        if key.startswith("ggufsmith.solved.")
    }
    assert list(fields) == ["version", "tensors", "types", "matrices", "checksums", "errors"]
    at, target = fields["tensors"].index(UP), Target(shutil.copyfile(path, tmp_path / "m"), exact, UP)
    last = sum(fields["matrices"][: at + 1]) - 1
    assert (fields["version"], fields["types"][at], fields["matrices"][at]) == (1, 2, 4)
    assert fields["types"][fields["tensors"].index(EMBEDDING)] == -1
    assert fields["checksums"][last] == zlib.crc32(target.bytes)
    held = gguf.dequantize(target.blocks.reshape(len(target.blocks), -1), gguf.GGMLQuantizationType.Q4_0)
    assert fields["errors"][last] == pytest.approx(np.square(held - target.weights).sum(), rel=1e-4)

    with pytest.raises(ggufsmith.UnsupportedError, match="Upgrade"):
        ggufsmith.verify(damage.rewritten(path, tmp_path / "x", {"ggufsmith.solved.version": 2}), source)
    with pytest.raises(ggufsmith.SourceError, match="damaged"):
        ggufsmith.verify(damage.rewritten(path, tmp_path / "x", {"ggufsmith.solved.errors": None}), source)


def test_each_rank_has_its_own_record(files, tmp_path):
    folder, source, _ = files
    calibration = {"calibration": folder / "text.txt", "calibration_tokens": 512}
    for file in ggufsmith.convert(source, tmp_path / "m.gguf", "q4_0", tp=2, ep=2, **calibration).files:
        assert ggufsmith.verify(file.path, source).problems == ()
        assert not ggufsmith.verify(one_bit_flipped(file.path, tmp_path / "x"), source).ok


def test_a_plan_counts_the_record(files, tmp_path):
    folder, source, _ = files
    plan = ggufsmith.plan(source, tmp_path / "m.gguf", "q4_0", calibration=folder / "text.txt")
    assert 0 <= (folder / "calibrated-q4_0.gguf").stat().st_size - plan.files[0].size < 256


def test_a_ternary_type_for_ordinary_weights_is_warned_of(files, tmp_path):
    _, source, _ = files
    plan = ggufsmith.plan(source, tmp_path / "m.gguf", "tq2_0")
    written = ggufsmith.convert(source, tmp_path / "m.gguf", "tq2_0")
    for result in (plan, written, ggufsmith.verify(written.path, source)):
        assert sum("gibberish" in note for note in result.notes) == 1

    ternary = ggufsmith.restore(written.path, tmp_path / "ternary", dtype="f32").folder
    written = ggufsmith.convert(ternary, tmp_path / "again.gguf", "tq1_0")
    assert not any(
        "gibberish" in note for note in written.notes + ggufsmith.verify(written.path, ternary).notes
    )
