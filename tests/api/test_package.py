"""What is settled once for a whole process: imports and the CPU's instruction set."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import foveal

INSTRUCTION_SETS = ["baseline", "avx2", "avx512"]
PRINT_INSTRUCTION_SET = "from foveal import _native; print(_native.cpu_instruction_set())"


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )


def test_the_public_names():
    assert sorted(foveal.__all__) == [
        "Quantised",
        "Rotary",
        "__version__",
        "append_kv",
        "attention",
        "compat",
        "distributed",
        "evoformer_attention",
        "explain",
        "masks",
        "merge",
        "quantise",
        "scaled_masked_softmax",
        "use_backend",
    ]
    assert all(getattr(foveal, name) for name in foveal.__all__)


def test_import_needs_no_torch():
    result = python("-c", "import sys; sys.modules['torch'] = None; import foveal; print(foveal.__version__)")
    assert (result.stdout.strip(), result.stderr) == (foveal.__version__, "")


def test_import_leaves_torch_and_the_cuda_libraries_unloaded():
    result = python("-c", "import foveal; print(open('/proc/self/maps').read())")
    assert "_native" in result.stdout
    assert [name for name in ("libtorch", "libcuda", "libnvrtc") if name in result.stdout] == []


def test_an_unknown_instruction_set_is_refused():
    result = python("-c", PRINT_INSTRUCTION_SET, FOVEAL_CPU_ISA="sse9")
    assert "ValueError: FOVEAL_CPU_ISA is 'sse9'" in result.stderr


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_each_instruction_set(name):
    best = python("-c", PRINT_INSTRUCTION_SET, FOVEAL_CPU_ISA="").stdout.strip()
    if INSTRUCTION_SETS.index(name) > INSTRUCTION_SETS.index(best):
        pytest.skip(f"this CPU has no {name}")
    assert python("-c", PRINT_INSTRUCTION_SET, FOVEAL_CPU_ISA=name).stdout.strip() == name
    # The rest of the suite already runs on the one in use.
    if name != foveal._native.cpu_instruction_set():
        files = [
            "tests/accuracy/test_accuracy.py::test_every_head_size",
            "tests/accuracy/test_accuracy.py::test_dtypes",
            "tests/accuracy/test_accuracy.py::test_scores_that_keep_growing",
            "tests/caches/test_caches.py::test_every_fp8_number_is_read_exactly",
            "tests/caches/test_caches.py::test_an_fp8_nan_is_read_as_nan",
            "tests/caches/test_decode.py::test_every_count_of_rows",
            "tests/caches/test_decode.py::test_head_sizes",
            "tests/caches/test_decode.py::test_threads_that_share_a_sequence_change_no_bit",
            "tests/masks/test_key_indices.py::test_head_sizes",
            "tests/masks/test_key_indices.py::test_every_feature",
            "tests/accuracy/test_extreme_scores.py",
            "tests/accuracy/test_properties.py",
            "tests/scores/test_score_terms.py::test_softcap",
            "tests/scores/test_biases.py::test_a_finite_bias_across_a_row_is_a_number",
            "tests/operations/test_softmax.py::test_every_short_length_and_alignment",
            "tests/operations/test_softmax.py::test_dtypes",
            "tests/operations/test_softmax.py::test_nan_spoils_only_the_visible_entries_of_its_row",
        ]
        options = ["-q", "-x", "-m", "not gpu and not slow", "-p", "no:cacheprovider"]
        result = python("-m", "pytest", *options, *files, FOVEAL_CPU_ISA=name)
        assert result.returncode == 0, result.stdout
