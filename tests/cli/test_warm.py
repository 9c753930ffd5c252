"""`foveal warm` fills the kernel cache from a program that runs on the CPU, or says why it could not."""

import functools
import re
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
import torch

from foveal import _native
from foveal._attention import _explicit
from foveal._cli._main import main
from foveal._runtime import _hook

pytestmark = pytest.mark.slow

SOFTMAX = "foveal.scaled_masked_softmax(torch.zeros(3, 64))"
TRAINING = """
q = torch.randn(2, 100, 2, 16, dtype=torch.bfloat16, requires_grad=True)
foveal.attention(q, q, q, causal=True).sum().backward()
"""


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def program(tmp_path):
    def write(text):
        path = tmp_path / "warmed_program.py"
        path.write_text("import sys, torch, foveal\n" + textwrap.dedent(text))
        return str(path)

    return write


def warm(*arguments, capability="9.0"):
    """Other sizes would only add compile time."""
    return main(["warm", "--exact", "--capability", capability, *arguments])


def entries(cache):
    """An entry that is compiled again is a new file."""
    return {path.name: path.stat().st_ino for path in cache.iterdir()}


def kernel_names(cache):
    return {re.search(rb"\n(foveal_\w+)\n", path.read_bytes())[1].decode() for path in cache.iterdir()}


def test_a_warmed_training_step_compiles_nothing(program, cache, capsys):
    script = program(TRAINING)
    assert warm(script) == 0
    warmed = entries(cache)
    assert f"9.0: compiling {len(warmed)} of {len(warmed)} kernels" in capsys.readouterr().out

    q = torch.empty(2, 100, 2, 16, dtype=torch.bfloat16)
    for backward in False, True:
        assert _explicit.compile_kernels(q, q, q, causal=True, backward=backward)
    assert warm(script) == 0
    assert "compiling 0 of" in capsys.readouterr().out
    assert entries(cache) == warmed


def test_other_sizes_are_warmed_by_default(program, cache):
    assert main(["warm", "--capability", "9.0", program(SOFTMAX)]) == 0
    warmed = entries(cache)
    assert warm(program("foveal.scaled_masked_softmax(torch.zeros(7, 1001))")) == 0
    assert entries(cache) == warmed


@pytest.mark.gpu
def test_a_gpu_finds_every_kernel_that_was_warmed_on_the_cpu(program, cache):
    capability = "{}.{}".format(*torch.cuda.get_device_capability())
    script = program(f"""
        with torch.device(sys.argv[1]):
            q = torch.randn(2, 300, 2, 64, dtype=torch.float16, requires_grad=True)
            foveal.attention(q, q, q, causal=True).sum().backward()
            foveal.attention(q[:, :1].detach(), q.detach(), q.detach(), seqlens_k=torch.tensor([5, 300]))
            {SOFTMAX}
    """)
    assert warm(script, "cpu", capability=capability) == 0
    warmed = entries(cache)
    subprocess.run([sys.executable, script, "cuda"], check=True)
    assert entries(cache) == warmed


def test_every_kind_of_call_counts_and_still_gives_its_result(program, cache):
    script = program("""
        k_cache, v_cache = torch.zeros(2, 1, 32, 1, 16, dtype=torch.float16)
        new = torch.ones(1, 1, 1, 16, dtype=torch.float16)
        foveal.append_kv(k_cache, v_cache, new, new, torch.tensor([0]))
        out, lse = foveal.attention(new, k_cache, v_cache, seqlens_k=torch.tensor([1]), return_lse=True)
        assert foveal.merge([out, out], [lse, lse])[0].eq(1).all()
        assert foveal.scaled_masked_softmax(torch.zeros(3, 64)).eq(1 / 64).all()
    """)
    assert warm(script) == 0
    assert kernel_names(cache) >= {
        "foveal_append_kv",
        "foveal_decode",
        "foveal_merge",
        "foveal_softmax_forward",
    }
    assert _hook.core is _native


def test_the_manuals_example_warms_a_model(program, cache):
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert warm(program(example)) == 0
    assert kernel_names(cache) >= {"foveal_forward", "foveal_decode"}


def test_each_capability_gets_its_own_kernels(program, cache):
    assert warm(program(SOFTMAX), capability="8.6,9.0") == 0
    targets = [re.search(rb"-arch=(\w+)", path.read_bytes())[1] for path in cache.iterdir()]
    assert sorted(targets) == [b"sm_86", b"sm_90a"]


def test_the_programs_back_end_and_tf32_switch_count(program, cache, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    script = program("""
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        q = torch.randn(1, 100, 1, 16)
        with foveal.use_backend("sm80"):
            foveal.attention(q, q, q)
    """)
    assert warm(script, capability="8.0") == 0
    assert any(b"kTf32 = true" in path.read_bytes() for path in cache.iterdir())


@pytest.mark.parametrize("is_module", [False, True])
def test_the_program_runs_as_python_would_run_it(is_module, program, monkeypatch, tmp_path):
    (tmp_path / f"neighbour_{is_module}.py").touch()
    script = program(f"""
        import neighbour_{is_module}
        assert (__name__, sys.argv[1:]) == ("__main__", ["--capability", "-m", "x"])
        {SOFTMAX}
        sys.exit(0)
    """)
    monkeypatch.chdir(tmp_path if is_module else "/")
    assert warm(*(["-m", "warmed_program"] if is_module else [script]), "--capability", "-m", "x") == 0


@pytest.mark.parametrize(("ending", "failure"), [("sys.exit(3)", SystemExit), ("1 / 0", ZeroDivisionError)])
def test_a_program_that_fails_fails_the_command(ending, failure, program, cache):
    with pytest.raises(failure):
        warm(program(f"{SOFTMAX}\n{ending}"))
    assert not cache.exists()


@pytest.mark.parametrize(
    ("text", "capability", "message"),
    [
        ("pass", "9.0", "made no call that needs a GPU kernel"),
        (
            "q = torch.ones(1, 9, 1, 300)\nwith foveal.use_backend('cpu'): foveal.attention(q, q, q)",
            "9.0",
            "made no call that needs a GPU kernel",
        ),
        (
            "q = torch.ones(1, 9, 1, 8)\nwith foveal.use_backend('sm90'): foveal.attention(q, q, q)",
            "8.0,9.0",
            "compute capability 8.0 would refuse a call: .* needs a Hopper GPU",
        ),
        (SOFTMAX, "99.0", "does not know GPUs of compute capability 99.0"),
    ],
    ids=["no-call", "cpu-call", "refused", "unknown-gpu"],
)
def test_a_cache_left_cold_is_an_error(text, capability, message, program, capsys):
    assert warm(program(text), capability=capability) == 1
    assert re.search(message, capsys.readouterr().err)


def test_a_cache_that_cannot_be_written_is_an_error(program, cache, capsys):
    cache.touch()
    assert warm(program(SOFTMAX)) == 1
    assert f"could not be kept in '{cache}'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "arguments", "message"),
    [
        ("90", [__file__], "--capability was '90'; give one or more such as 9.0"),
        ("7.5,9.0", [__file__], "foveal needs 8.0 or later"),
        ("9.0", ["absent.py"], "PROGRAM was 'absent.py', but there is no such file"),
        ("9.0", [str(Path(__file__).parent)], "but there is no such file"),
        ("9.0", ["-m", "absent.module"], "but there is no such module"),
        ("9.0", ["-m", "json.nope"], "PROGRAM was 'json.nope', but there is no such module"),
        ("9.0", ["-m", "json.nope.deeper"], "no such module"),
        ("9.0", ["-m", "json.decoder.nope"], "no such module"),
        ("9.0", ["-m", "json."], "no such module"),
        ("9.0", ["-m", ".json"], "no such module"),
        ("9.0", ["-m", "__main__"], "no such module"),
        ("9.0", ["-m", __file__], "leave out -m"),
        ("9.0", ["-m", "email"], "that package has no __main__ module"),
        ("9.0", ["-m", "sys"], "no Python code to run"),
        pytest.param("9.0", ["x" * 5000], "it cannot be read", id="long-name"),
    ],
)
def test_bad_arguments_get_a_message_and_status_2(capability, arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        warm(*arguments, capability=capability)
    assert message in capsys.readouterr().err


def test_an_archive_needs_a_main_module(tmp_path, capsys):
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    with pytest.raises(SystemExit, match="2"):
        warm(str(tmp_path / "empty.zip"))
    assert "that archive has no __main__.py" in capsys.readouterr().err


def test_an_import_that_fails_inside_the_programs_package_is_the_programs_failure(monkeypatch, tmp_path):
    (tmp_path / "broken_package").mkdir()
    (tmp_path / "broken_package/__init__.py").write_text("import absent_dependency")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        warm("-m", "broken_package.main")
