"""Changes copies of checkpoint folders, and says what converting them gives."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import ggufsmith
from ggufsmith.base.scratch import Scratch
from ggufsmith.gguf_io.header import read_header
from ggufsmith.source.elements import row_count
from ggufsmith.source.raw import read_floats
from support.opening import open_checkpoint

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def copied(folder, parent):
    """Under the same name, since the name goes into the file."""
    return Path(shutil.copytree(folder, parent / folder.name))


def weights_of(folder, name=WEIGHTS):
    return {key: tensor.clone() for key, tensor in load_file(folder / name).items()}


def set_weights(folder, tensors, name=WEIGHTS):
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / name)


def change_weights(folder, changes, name=WEIGHTS):
    """None removes a tensor."""
    tensors = weights_of(folder, name) | changes
    set_weights(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None}, name)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), "utf-8")


def shard(folder, count=3, save=set_weights, pattern="model-{:05}-of-{:05}.safetensors", index=INDEX):
    """Deals the tensors round, so that a layer's experts and a weight's scale lie in different shards."""
    tensors = weights_of(folder)
    (folder / WEIGHTS).unlink()
    weight_map = {key: pattern.format(place % count + 1, count) for place, key in enumerate(tensors)}
    for name in set(weight_map.values()):
        save(folder, {key: tensors[key] for key in tensors if weight_map[key] == name}, name)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}), "utf-8")
    return sorted(set(weight_map.values()))


def gguf_bytes(source, outtype="f32", *, only_tensors=False, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out.gguf")
        ggufsmith.convert(source, path, outtype, **options)
        return Bytes(path.read_bytes()[read_header(path).data_offset if only_tensors else 0 :])


class Bytes:
    """Keeps pytest from spending minutes on the difference between two files."""

    def __init__(self, content):
        self.content = content

    def __eq__(self, other):
        return self.content == other.content

    def __repr__(self):
        return f"<{len(self.content)} bytes>"


def values_of(source, **options):
    """Each tensor as f32, read in uneven bands so that blocks and words are cut."""
    tensors = open_checkpoint(source, **options).tensors
    return {name: banded(tensor) for name, tensor in tensors.items()}


def banded(tensor, step=37):
    rows = row_count(tensor.shape)
    bands = [read_floats(tensor, row, min(row + step, rows), Scratch()) for row in range(0, rows, step)]
    return np.concatenate(bands).reshape(tensor.shape)


def assert_refused(source, tmp_path, error, *words, **options):
    """The error names each of `words`, and an earlier output is left as it was, with nothing beside it."""
    output = tmp_path / "output" / "model.gguf"
    output.parent.mkdir()
    output.write_bytes(b"earlier")
    with pytest.raises(error) as raised:
        ggufsmith.convert(source, output, "q8_0", **options)
    assert [word for word in words if word not in str(raised.value)] == [], raised.value
    assert output.read_bytes() == b"earlier"
    assert list(output.parent.iterdir()) == [output]
