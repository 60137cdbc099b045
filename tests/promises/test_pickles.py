"""Results that a release pickled load with their values, wherever their classes have moved since."""

import inspect
import json
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import ggufsmith
from support.results import described

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


def as_then(now, then):
    """`now` without the members that its classes have gained."""
    if isinstance(then, dict):
        return {key: as_then(now[key], then[key]) for key in (then if "class" in then else now)}
    return [as_then(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now


def classes_in(value):
    if isinstance(value, dict):
        return {value.get("class")} | classes_in(list(value.values()))
    return set().union(*map(classes_in, value)) if isinstance(value, list) else set()


def recorded(release):
    return list(map(json.loads, (release / "results.jsonl").read_text(encoding="utf-8").splitlines()))


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_every_member_has_the_value_that_the_release_saw(release):
    results = pickle.loads((release / "results.pickle").read_bytes())
    for result, then in zip(results, recorded(release), strict=True):
        assert type(result) is getattr(ggufsmith, then["class"])
        assert as_then(described(result), then) == then
        # This reads every field, so one that was added since needs a default.
        assert repr(result)


def test_the_first_release_pickled_each_of_its_result_classes():
    found = classes_in(recorded(RELEASES[0])) - {None}
    assert len(found) == 32
    assert all(inspect.isclass(getattr(ggufsmith, name)) for name in found)


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_program_need_not_import_the_package_first(release):
    program = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer)))"
    data = (release / "results.pickle").read_bytes()
    output = subprocess.check_output([sys.executable, "-c", program], input=data)
    assert int(output) == len(recorded(release))


def test_no_former_name_hides_a_module():
    root = Path(ggufsmith.__file__).parent
    for name in ggufsmith._FORMER_MODULES:
        *folders, last = name.split(".")
        assert last not in {module.name for module in pkgutil.iter_modules([str(root.joinpath(*folders))])}
