"""C++ includes run one way, from each layer to those below it."""

import functools
import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "src"

# The layers directly below each. A * is any one folder, and such folders may not include each other.
BELOW = {
    "foveal": [],
    "rules": [],
    "core": ["foveal", "rules"],
    "cpu": ["core"],
    "kernels/ptx": ["rules"],
    "kernels/tiles": ["kernels/ptx"],
    "kernels/functions": ["kernels/tiles"],
    "kernels/scores": ["kernels/functions"],
    "kernels/schedule": ["kernels/scores"],
    "kernels/softmax": ["kernels/schedule"],
    "kernels/backward": ["kernels/schedule"],
    "kernels/passes": ["kernels/softmax", "kernels/backward"],
    "kernels/families/*": ["kernels/passes"],
    "kernels/ops/*": ["kernels/schedule"],
    "cuda/runtime": [],
    "cuda/plan": ["core", "cuda/runtime", "kernels/passes"],
    "cuda/families": ["cuda/plan", "kernels/families/*"],
    "cuda/ops": ["cuda/plan", "kernels/ops/*"],
    "api": ["cpu", "cuda/families", "cuda/ops"],
    "python": ["api"],
}


def layer_of(path):
    """The layer's key in BELOW, and its folder."""
    for layer in BELOW:
        if found := re.match(layer.replace("*", r"\w+") + "/", path):
            return layer, found[0]
    pytest.fail(f"{path} is in no layer")


@functools.cache
def all_below(layer):
    return {*BELOW[layer]}.union(*map(all_below, BELOW[layer]))


def may_include(source, header):
    (own, own_folder), (other, other_folder) = layer_of(source), layer_of(header)
    # Only NVRTC compiles a .cuh file.
    if header.endswith(".cuh") and not source.endswith(".cuh"):
        return False
    return own_folder == other_folder or other in all_below(own)


def test_includes_run_one_way():
    includes = [
        (str(path.relative_to(SOURCES)), header)
        for path in SOURCES.rglob("*.*")
        for header in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
    ]
    assert includes
    assert [pair for pair in includes if not may_include(*pair)] == []


def test_what_nvrtc_compiles_includes_no_system_header():
    paths = [*(SOURCES / "rules").rglob("*.*"), *(SOURCES / "kernels").rglob("*.*")]
    assert paths
    assert [path for path in paths if "#include <" in path.read_text()] == []


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("core/problem.cpp", "cpu/backend.h"),
        ("cpu/backend.cpp", "cuda/plan/cost.h"),
        ("rules/mask.h", "core/problem.h"),
        ("kernels/tiles/store.cuh", "kernels/scores/attention.h"),
        ("kernels/families/sm80/forward.cuh", "kernels/families/sm90/mma.cuh"),
        ("cuda/plan/cost.cpp", "kernels/tiles/store.cuh"),
    ],
)
def test_an_include_that_runs_another_way_is_found(source, header):
    assert not may_include(source, header)
