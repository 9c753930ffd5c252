"""pytest plugin: collects at once, then waits for its gate, whose text sets the environment."""
import json, os, time, pytest
NAME = os.environ["GATE_NAME"]
def wait(path):
    while not os.path.exists(path): time.sleep(0.05)
    os.environ.update(json.load(open(path)))
@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    note(f"collected {len(session.items)}")
    wait(os.environ["GATE"])
def note(text):
    with open(os.environ["GATE_LOG"], "a") as f: f.write(f"{time.time() - float(os.environ['T0']):.1f} {NAME} {text}\n")
def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        note(f"{report.outcome} {report.duration:.1f} {report.nodeid}")
@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_timeout_set_timer(item, settings):
    return None if NAME == "sm90" else True
