"""`ggufsmith quantize` and `quantize_file`."""

import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith.cli.main import main
from ggufsmith.errors import SourceError, UsageError
from ggufsmith.gguf_io.imatrix_files import write_imatrix
from support import llama
from support.stacks import file_types, peer_types, write_stack


@pytest.fixture
def source(tmp_path):
    return write_stack(tmp_path / "in.gguf", layers=3, experts=4)


def quantize(*arguments):
    return main(["quantize", *map(str, arguments)])


def contents(path):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}


def metadata(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items()}


def test_bytes_and_metadata_equal_llama_quantizes(source, tmp_path):
    flags = ["--pure", "--leave-output-tensor", "--override-kv", "general.name=str:a:b=c"]
    flags += ["--override-kv", "llama.expert_used_count=int:3", "--override-kv", "my.scale=float:0.5"]
    flags += ["--override-kv", "general.file_type=int:15"]
    assert llama.run("llama-quantize", *flags, source, tmp_path / "peer.gguf", "Q4_0", 1).returncode == 0
    assert quantize(*flags, source, tmp_path / "ours.gguf", "Q4_0", 1) == 0
    assert contents(tmp_path / "ours.gguf") == contents(tmp_path / "peer.gguf")
    assert metadata(tmp_path / "ours.gguf") == metadata(tmp_path / "peer.gguf")


def test_default_names_and_several_types(source, tmp_path):
    assert quantize(source, "q4_k,Q8_0", 2) == 0
    assert file_types(tmp_path / "ggml-model-Q4_K_M.gguf") == peer_types(source, "Q4_K_M")
    assert file_types(tmp_path / "ggml-model-Q8_0.gguf") == peer_types(source, "Q8_0")


def test_a_dry_run_gives_the_exact_size_and_writes_nothing(source, tmp_path, capsys):
    (tmp_path / "types.txt").write_text("attn_q=q8_0\nattn_k=q5_0 attn_v=f16\n")
    arguments = ["--tensor-type-file", tmp_path / "types.txt", source, tmp_path / "out.gguf", "q4_0"]
    assert quantize("--dry-run", *arguments) == 0
    assert not (tmp_path / "out.gguf").exists()
    printed = capsys.readouterr().out
    assert quantize(*arguments) == 0
    assert f"exactly {(tmp_path / 'out.gguf').stat().st_size} bytes" in printed
    assert file_types(tmp_path / "out.gguf")["blk.2.attn_k.weight"] == "q5_0"


def test_an_architecture_that_nobody_knows(tmp_path):
    extra = {
        "blk.0.table.weight": np.arange(512, dtype=np.int32).reshape(2, 256) + 2**30,
        "blk.0.kernel.weight": np.linspace(-1, 1, 768, dtype=np.float32).reshape(2, 3, 4, 32),
        "blk.0.mask": np.float32([-np.inf, 0]),
    }
    source = write_stack(tmp_path / "in.gguf", "novel", extra=extra)
    written = contents(ggufsmith.quantize_file(source, tmp_path / "out.gguf", "q8_0").path)
    for name in ("blk.0.table.weight", "blk.0.mask"):
        assert written[name] == extra[name].tobytes()
    expected = gguf.quantize(extra["blk.0.kernel.weight"], gguf.GGMLQuantizationType.Q8_0)
    assert written["blk.0.kernel.weight"] == expected.tobytes()


def test_a_nan_is_found_in_a_tensor_that_is_only_copied(tmp_path):
    source = write_stack(tmp_path / "in.gguf", extra={"blk.0.ffn_norm.weight": np.float32([1, np.nan])})
    with pytest.raises(ggufsmith.WeightError, match=r"blk\.0\.ffn_norm\.weight holds a NaN"):
        ggufsmith.quantize_file(source, tmp_path / "out.gguf", "q8_0")


def test_requantizing_must_be_allowed(source, tmp_path):
    first = ggufsmith.quantize_file(source, tmp_path / "q8.gguf", "q8_0").path
    with pytest.raises(UsageError, match="--allow-requantize"):
        ggufsmith.quantize_file(first, tmp_path / "q4.gguf", "q4_0")
    assert not (tmp_path / "q4.gguf").exists()
    notes = []
    result = ggufsmith.quantize_file(
        first, tmp_path / "q4.gguf", "q4_0", pure=True, allow_requantize=True, on_note=notes.append
    )
    assert "quantized already" in notes[0] and result.notes == tuple(notes)
    llama.run("llama-quantize", "--allow-requantize", "--pure", first, tmp_path / "peer.gguf", "q4_0", 1)
    assert contents(result.path) == contents(tmp_path / "peer.gguf")


def test_copy_keeps_even_types_that_we_cannot_encode(source, tmp_path):
    llama.run("llama-quantize", source, tmp_path / "iq3.gguf", "iq3_s", 1)
    assert quantize(tmp_path / "iq3.gguf", "COPY") == 0
    assert contents(tmp_path / "ggml-model-COPY.gguf") == contents(tmp_path / "iq3.gguf")
    assert metadata(tmp_path / "ggml-model-COPY.gguf") == metadata(tmp_path / "iq3.gguf")


def test_a_split_source_is_merged_or_kept_split(source, tmp_path):
    llama.run(
        "llama-gguf-split", "--split-max-tensors", 16, "--no-tensor-first-split", source, tmp_path / "part"
    )
    parts = sorted(tmp_path.glob("part-*"))
    assert len(parts) == 4
    whole = ggufsmith.quantize_file(source, tmp_path / "whole.gguf", "q8_0").path
    merged = ggufsmith.quantize_file(parts[0], tmp_path / "merged.gguf", "q8_0").path
    assert merged.read_bytes() == whole.read_bytes()
    kept = ggufsmith.quantize_file(parts[0], tmp_path / "kept.gguf", "q8_0", keep_split=True)
    assert [list(contents(file.path)) for file in kept.files] == [list(contents(part)) for part in parts]


def test_q8align_goes_there_and_back(source, tmp_path):
    aligned = ggufsmith.quantize_file(source, tmp_path / "aligned.gguf", "q8align").path
    again = ggufsmith.quantize_file(aligned, tmp_path / "again.gguf", "copy").path
    assert again.read_bytes() == aligned.read_bytes()
    back = ggufsmith.quantize_file(aligned, tmp_path / "back.gguf", "q8_0", allow_requantize=True).path
    plain = ggufsmith.quantize_file(source, tmp_path / "plain.gguf", "q8_0").path
    assert metadata(back) == metadata(plain)
    assert file_types(back) == file_types(plain)


def test_each_expert_is_weighted_by_its_own_importance(source, tmp_path):
    name = "blk.0.ffn_up_exps.weight"
    sums = np.where(np.arange(256) % 4 == np.arange(4)[:, None], 1e3, 1e-3)
    write_imatrix(tmp_path / "im.gguf", {name: (sums, np.ones(4))}, datasets=["text"], chunks=1, chunk_size=8)
    path = ggufsmith.quantize_file(source, tmp_path / "out.gguf", "q3_k_s", imatrix=tmp_path / "im.gguf").path
    before, after = (
        next(gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors if t.name == name)
        for file in (source, path)
    )
    errors = ((after - before) ** 2).reshape(4, -1, 4).mean(axis=1)
    assert errors.argmin(axis=1).tolist() == [0, 1, 2, 3]
    assert metadata(path)["quantize.imatrix.file"][1] == "im.gguf"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{in} {out}", "Name the type"),
        ("{in} {out} q4_km", "did you mean"),
        ("{in} q4_km", "did you mean"),
        ("{in} {out} q4_0 many", "threads"),
        ("{in} {in} q4_0", "one of the inputs"),
        ("{out} q4_0", "out.gguf"),
        ("--prune-layers 1 {in} {out} q4_0", "--prune-layers"),
        ("--override-kv a=b {in} {out} q4_0", "KEY=TYPE:VALUE"),
        ("--override-kv a.b=int:x {in} {out} q4_0", "a.b"),
        ("--include-weights attn {in} {out} q4_0", "need --imatrix"),
        ("--tensor-type-file {out} {in} q4_0", "out.gguf"),
        ("--keep-split --split-max-tensors 3 {in} {out} q4_0", "--keep-split"),
        ("--pure {in} {out} copy", "COPY"),
    ],
)
def test_misuse(source, tmp_path, capsys, arguments, message):
    paths = {"in": source, "out": tmp_path / "out.gguf"}
    assert quantize(*(word.format(**paths) for word in arguments.split())) != 0
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_a_gguf_that_is_no_model(tmp_path):
    write_imatrix(
        tmp_path / "im.gguf", {"a": (np.ones(8), np.ones(1))}, datasets=["t"], chunks=1, chunk_size=8
    )
    with pytest.raises(SourceError, match="no architecture"):
        ggufsmith.quantize_file(tmp_path / "im.gguf", None, "q8_0")
