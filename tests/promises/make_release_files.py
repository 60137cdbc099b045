"""Writes what a release leaves with its users into releases/. Run it once, with that release's Python.

What it wrote for an earlier release is never written again: those files must open for ever.
"""

import contextlib
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import ggufsmith

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support import tiny  # noqa: E402
from support.results import described  # noqa: E402

SOURCE = "tiny-moe"
TEXT = " ".join(f"Row {row} of the table holds {row * row % 97} and not {row * 7}." for row in range(120))


def write_files():
    sizes = {"hidden_size": 64, "moe_intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16}
    live = tiny.model("qwen3_moe", num_attention_heads=4, num_experts=4, num_experts_per_tok=2, **sizes)
    tiny.save(live, Path(SOURCE), dtype="bf16")
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    steps = []
    return steps, [
        ggufsmith.convert(SOURCE, "q8align.gguf", "q8align", progress=steps.append),
        ggufsmith.convert(SOURCE, "rank.gguf", "q8align", tp=2, ep=2),
        ggufsmith.calibrate(SOURCE, "imatrix.gguf", text="text.txt", tokens=2048, context=128),
        ggufsmith.convert(SOURCE, "calibrated.gguf", "q4_0", calibration="text.txt", calibration_tokens=2048),
        ggufsmith.convert(SOURCE, "fitted.gguf", target_bpw=6.0, imatrix="imatrix.gguf"),
    ]


def other_results(written):
    with ggufsmith.load_engine(written[1].files[-1].path) as engine:
        rank, weights = engine.rank, pickle.loads(pickle.dumps(engine.weights["0_gate_proj.weight"]))
    errors = [getattr(ggufsmith, name) for name in ggufsmith.__all__ if name.endswith("Error")]
    return [
        rank,
        weights,
        ggufsmith.plan(SOURCE, "planned.gguf", "Q4_K_M"),
        ggufsmith.verify("q8align.gguf", SOURCE),
        ggufsmith.inspect("q8align.gguf"),
        ggufsmith.estimate(SOURCE, "q8align", tp=2, ep=2),
        ggufsmith.evaluate(["calibrated.gguf"], SOURCE, text="text.txt", tokens=256, context=128),
        ggufsmith.edit("q8align.gguf", set={"general.name": "Renamed"}, dry_run=True),
        ggufsmith.restore("calibrated.gguf", "restored"),
        *(error("The first problem.", "The second.") for error in errors),
    ]


class RelativePickler(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, Path) and value.is_absolute():
            return value.relative_to(Path.cwd()).__reduce__()
        return NotImplemented


def main():
    dest = HERE / "releases" / ggufsmith.__version__
    if dest.exists():
        sys.exit(f"{dest} exists, and a release's files never change.")
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        steps, written = write_files()
        with open("results.pickle", "wb") as file:
            RelativePickler(file).dump([steps[-1], *written, *other_results(written)])
        lines = (json.dumps(described(each)) for each in pickle.loads(Path("results.pickle").read_bytes()))
        Path("results.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
        shutil.rmtree("restored")
        for path in Path().rglob("*.*"):
            assert not any(str(place).encode() in path.read_bytes() for place in (work, HERE.parents[1])), (
                path
            )
        shutil.copytree(work, dest)


if __name__ == "__main__":
    main()
