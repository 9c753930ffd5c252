"""The measuring processes."""
import json, math, os, statistics, sys, time, traceback
import torch
import foveal
from foveal import _native
from foveal._bench import evoformer, serving, softmax, throughput, timing, report
from foveal._bench.case import Row
from foveal._bench.contenders import OURS, CONTENDERS, bind
from foveal._bench.race import UNITS
from variants import *
RESULTS, T0 = os.environ["RESULTS"], float(os.environ["T0"])
now = lambda: time.time() - T0
def log(name, obj):
    with open(f"{RESULTS}/{name}", "a") as f: f.write(json.dumps(obj) + "\n")
def say(*a):
    text = f"[{now():.1f}] " + " ".join(map(str, a))
    print(text, flush=True)
    with open(f"{RESULTS}/main.log", "a") as f: f.write(text + "\n")
def use_race(race):
    for m in evoformer, serving, softmax, throughput: m.race = race
def wait(path):
    while not os.path.exists(path): time.sleep(0.05)
    return json.load(open(path))

def sweep(rows, banned, base, beat):
    forward = _native.forward
    def race(row, device, contenders, checked_call, amount):
        variants = [v for v in PLAN[row.case, row.phase] if not any(p == row.phase and set(b.split()) <= set(v.split()) for p, b in banned)]
        def plain_forward(*a):
            saved = dict(os.environ); apply("")
            forward(*a); os.environ.update({k: x for k, x in saved.items() if k.startswith("E_")})
        _native.forward = plain_forward if row.phase == "bwd" else forward
        call, times, errors = None, {}, {}
        for v in variants:
            beat([row.case, row.phase, v]); apply(f"{base} {v}")
            try:
                call = checked_call(OURS); times[v] = []
            except Exception as e:
                errors[v] = str(e)[:200]
                torch.cuda.synchronize()
        for _ in range(2):
            for v in times:
                beat([row.case, row.phase, v]); apply(f"{base} {v}")
                time.sleep(0.003)
                times[v] += [timing.device_seconds(call) for _ in range(3)]
        beat(None); apply("")
        log("sweep.jsonl", dict(case=row.case, phase=row.phase, base=base, t=now(), errors=errors,
            values={v: amount / statistics.median(t) / UNITS[row.unit] for v, t in times.items()}))
        return row
    use_race(race)
    for case, phase in rows: list(CASES[case].measure(case, [phase], []))

def bench():
    """Builds cuDNN's plans while the tests run, and measures once they are over."""
    apply(wait("build/gate1.txt"))
    peers_of = lambda n: ["sdpa"] if n.startswith("host") else ["cudnn"]
    def warm(row, device, contenders, checked_call, amount): return row
    for name in BENCH:
        w = CASES[name].workload
        if os.path.exists("build/gate2.txt"): break
        if name.split("/")[0] in ("dense", "shape", "feature"):
            try:
                attend = CONTENDERS["cudnn"](w)
                inputs = [torch.zeros(s, dtype=w.dtype, device="cuda") for s in w.shapes()]
                bind(attend, inputs, "fwd")(); bind(attend, inputs, "bwd")()
            except Exception: pass
    torch.cuda.synchronize(); say("cuDNN is warm")
    wait("build/gate2.txt")
    log("bench.jsonl", report.describe_machine({"cuda"}))
    for name in BENCH:
        peers = peers_of(name) + (["flash"] if name.startswith("dense") and name.endswith("causal") else [])
        for row in CASES[name].measure(name, ["fwd", "bwd"], peers):
            log("bench.jsonl", row.__dict__ | {"t": now()})

def profile():
    chosen = wait("build/gate1.txt"); apply(chosen)
    torch.zeros(1, device="cuda")
    calls = []
    def race(row, device, contenders, checked_call, amount):
        calls.append((row.case, row.phase, checked_call(OURS))); return row
    use_race(race)
    for case, phase in PROFILE: list(CASES[case].measure(case, [phase], []))
    torch.cuda.synchronize(); say("profiles are ready")
    wait("build/gate3.txt")
    for case, phase, call in calls:
        print("ROW", case, phase, flush=True)
        torch.cuda.profiler.start(); call(); torch.cuda.synchronize(); torch.cuda.profiler.stop()

if __name__ == "__main__": profile()
