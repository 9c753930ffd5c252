"""Whatever happens to the processes that share a kernel cache, it costs only a compile. No GPU is needed."""

import os
import signal
import subprocess
import sys

import pytest

from foveal import _native

pytestmark = pytest.mark.slow

SOURCES = [
    (f"fill_{value}", f'extern "C" __global__ void fill_{value}(int* x) {{ *x = {value}; }}')
    for value in range(4)
]
# Each kernel is asked for by three threads.
COMPILE = f"""
from foveal._runtime._kernels import compile_all
for kernel in compile_all({SOURCES!r} * 3, 90):
    assert f"entry function '{{kernel.entry}}'" in kernel.log
"""
# The operating system ends this process in the middle of writing its first entry.
DIE_WHILE_WRITING = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
"""


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(script=COMPILE):
    return subprocess.Popen([sys.executable, "-B", "-c", script])


def cached():
    return [_native.is_cached(*source, 90) for source in SOURCES]


def test_many_threads_and_processes_start_on_one_cold_cache(cache):
    processes = [start() for _ in range(6)]
    assert [process.wait() for process in processes] == [0] * 6
    assert all(cached())
    assert [path.suffix for path in cache.iterdir()] == [".kernel"] * len(SOURCES)


def test_a_killed_compile_holds_nobody_up(cache):
    assert start(DIE_WHILE_WRITING + COMPILE).wait() == -signal.SIGXFSZ
    assert any(cache.iterdir())
    assert not any(cached())
    assert start().wait() == 0
    assert all(cached())


def test_damaged_entries_are_compiled_again(cache):
    assert start().wait() == 0
    damages = [
        lambda _: b"",
        lambda entry: entry[:-1],
        lambda entry: entry + b"\0",
        lambda entry: entry[::-1],
    ]
    for path, damage in zip(list(cache.iterdir()), damages, strict=True):
        path.write_bytes(damage(path.read_bytes()))
    assert not any(cached())
    assert start().wait() == 0
    assert all(cached())


def test_a_read_only_folder_is_read_and_left_alone(cache):
    _native.compile(*SOURCES[0], 90)
    cache.chmod(0o500)
    # Root would write there regardless.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    subprocess.run([*unprivileged, sys.executable, "-c", COMPILE], check=True)
    assert cached() == [True, False, False, False]
