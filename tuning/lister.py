"""pytest plugin: runs the gpu tests on the CPU and lists the kernels that they would launch."""
import os, json, pytest, torch
os.environ["E_ON"] = "1"
torch.set_num_threads(1)
from foveal._warm import Needs
from variants import apply, COMBOS
found = {}
from foveal import _native
def cheap(run):
    return lambda tensors, *a: run(tensors, *a) if getattr(tensors[0], "numel", lambda: 0)() < 1 << 18 else None
_native.forward, _native.backward = cheap(_native.forward), cheap(_native.backward)
class Lister(Needs):
    def _note(self, list_sources, *args):
        name = list_sources.__name__
        extra = [] if os.environ.get("FOVEAL_TEST_GPU_BACKEND") == "sm80" else COMBOS if name == "forward_sources" else ["CHORES=0", "FOLD=0"] if name == "backward_sources" else []
        for v in ["", *extra]:
            apply(v)
            try:
                for s in list_sources(*args, 90): found.setdefault(v, set()).add(tuple(s))
            except (TypeError, ValueError): break
        apply("")
def pytest_configure(config):
    import sys; sys.path.insert(0, "tests")
    from support import backends, accuracy
    backends.Backend.device = property(lambda self: torch.device("cpu"))
    accuracy.Expected.__init__ = lambda self, *a, **k: None
    accuracy.Expected.check = lambda self, *a, **k: None
    accuracy.assert_identical = lambda *a, **k: None
    torch.cuda.synchronize = lambda *a: None
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.own_markers[:] = [m for m in item.own_markers if not (m.name == "skip" and "needs a GPU" in m.kwargs.get("reason", ""))]
@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with Lister([90]).listening():
        return (yield)
def pytest_sessionfinish():
    json.dump({k: sorted(v) for k, v in found.items()}, open(os.environ["LIST_TO"], "w"))
@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_timeout_set_timer(item, settings): return True
import foveal
foveal.explain = lambda *a, **k: "" if os.environ.get("FOVEAL_TEST_GPU_BACKEND") == "sm80" else "spare warps"
