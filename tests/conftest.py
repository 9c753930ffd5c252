import collections
import os
import zlib
from pathlib import Path

# On a busy machine, OpenMP threads that spin make the many small operations here a hundred times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

import foveal
from support.backends import CPU, GPU

GPU_TIMEOUT_SECONDS = 60


def pytest_generate_tests(metafunc):
    """A test that takes `backend`, and does not choose its own with `on`, runs on every back end."""
    chosen = any("backend" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "backend" in metafunc.fixturenames and not chosen:
        backends = [pytest.param(CPU, id="cpu"), pytest.param(GPU, id=GPU.name, marks=pytest.mark.gpu)]
        metafunc.parametrize("backend", backends, indirect=True)


def can_run(backend_name):
    capability = torch.cuda.get_device_capability(0) if torch.cuda.is_available() else (0, 0)
    return capability == (9, 0) if backend_name == "sm90" else capability >= (8, 0)


def pytest_report_header():
    return None if can_run(GPU.name) else f"no GPU for {GPU.name}, so the tests marked gpu are skipped"


def thinned_out(items):
    """The items that one_gpu_case_in(n) drops. It keeps each nth diagonal of a test's grid of GPU cases."""
    grids = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu") and item.get_closest_marker("one_gpu_case_in"):
            grids[item.function].append(item)
    dropped = set()
    for grid in grids.values():
        (step,) = grid[0].get_closest_marker("one_gpu_case_in").args
        axes = collections.defaultdict(dict)
        values = {item: [(name, repr(x)) for name, x in item.callspec.params.items()] for item in grid}
        places = {
            item: sum(axes[name].setdefault(value, len(axes[name])) for name, value in values[item])
            for item in grid
        }
        covered = {value for item in grid if places[item] % step == 0 for value in values[item]}
        # No value of any parameter goes untested.
        for item in grid:
            if places[item] % step and covered.issuperset(values[item]):
                dropped.add(item)
            covered.update(values[item])
    return dropped


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    dropped = thinned_out(items)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
    skip_gpu_tests = not can_run(GPU.name)
    for item in items:
        if item.get_closest_marker("gpu"):
            if not item.get_closest_marker("timeout"):
                item.add_marker(pytest.mark.timeout(GPU_TIMEOUT_SECONDS))
            if skip_gpu_tests:
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU for {GPU.name}"))


def record_failure(title, text):
    """Appends to the file that FOVEAL_TEST_FAILURES names, which outlives a run that ends in a crash."""
    if path := os.environ.get("FOVEAL_TEST_FAILURES"):
        with Path(path).open("a") as file:
            file.write(f"==== {title}\n{text}\n\n")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        record_failure(f"{report.nodeid} ({report.when})", report.longreprtext)
    return report


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(crashitem, report):
    record_failure(f"{crashitem} (crash)", report.longreprtext)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadGroupScheduling

    class Scheduling(LoadGroupScheduling):
        """When a worker dies, older xdist offers work to replacements that are still starting, and fails."""

        def _reschedule(self, node):
            if node in self.registered_collections:
                super()._reschedule(node)

    return Scheduling(config, log) if config.getvalue("dist") == "loadgroup" else None


@pytest.fixture
def backend(request):
    with foveal.use_backend(request.param.name):
        yield request.param


@pytest.fixture(autouse=True)
def _indices_unchecked_by_default(monkeypatch):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)


@pytest.fixture(autouse=True)
def _share_the_gpu(request, tmp_path_factory):
    """A kernel fault ruins its process for every later test, so a parallel worker exits and is replaced."""
    if not (request.node.get_closest_marker("gpu") and "PYTEST_XDIST_WORKER" in os.environ):
        yield
        return
    # xdist hands a dead worker's test to another worker, which it would end in the same way.
    started = tmp_path_factory.getbasetemp().parent / f"started-{zlib.crc32(request.node.nodeid.encode())}"
    if started.exists():
        pytest.fail("a kernel of this test hung or faulted", pytrace=False)
    started.touch()
    yield
    try:
        torch.cuda.synchronize()
    except RuntimeError as fault:
        record_failure(f"{request.node.nodeid} (kernel fault)", fault)
        os._exit(1)
    started.unlink()
    # Workers share the GPU's memory.
    if torch.cuda.memory_reserved() > 1 << 29:
        torch.cuda.empty_cache()
