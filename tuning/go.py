import json, os, signal, subprocess, sys, time, multiprocessing as mp, traceback, math
os.environ.setdefault("T0", str(time.time()))
RESULTS, ROOT = os.environ["RESULTS"], os.getcwd()
os.environ.update(E_ON="1", OMP_NUM_THREADS="1", PYTHONUNBUFFERED="1", GATE_LOG=f"{RESULTS}/tests.log",
                  PYTHONPATH=f"{ROOT}/python:{ROOT}/tuning", FOVEAL_TEST_FAILURES=f"{RESULTS}/failures.log")
sys.path[:0] = [f"{ROOT}/python"]
os.makedirs("build", exist_ok=True); os.system("rm -f build/gate*")
jobs = {}
def start(name, command, gate, to="pytest.log", nice=5, **env):
    jobs[name] = subprocess.Popen(f"exec nice -n {nice} {command}", shell=True, stdout=open(f"{RESULTS}/{to}", "a"), stderr=subprocess.STDOUT,
        process_group=0, env=os.environ | dict(GATE=gate, GATE_NAME=name) | env)
def send(name, sig):
    try: os.killpg(jobs[name].pid, sig)
    except ProcessLookupError: pass
def gate(path, value):
    json.dump(value, open(path + ".tmp", "w")); os.rename(path + ".tmp", path)
P = f"{sys.executable} -m pytest -p gate -m gpu -q --tb=short -p no:cacheprovider"
from work import *
say("imported")
start("sm90", f"{P} -n 12 --dist loadgroup --ignore tests/test_compat_transformers.py", "build/gate1.env")
def start_others():
    start("transformers", f"{P} tests/test_compat_transformers.py", "build/gate1.env")
    soak = " ".join(f"'tests/soak/test_differential.py::test_training[sm90-{n}]'" for n in [2, 0, 1, *range(3, 12)])
    fam = " ".join(f"'tests/soak/test_families.py::test_repeats_under_competing_work[sm90-{f}]'" for f in ("chores", "d64", "d128", "d128-deterministic", "d256", "every-feature", "row-bias", "global-keys", "evoformer-deterministic", "mixed-paged"))
    start("soak", f"{P} -n 3 {fam} {soak}", "build/gate1.env", nice=10)
    start("sm80", f"{P} -n 3 tests/test_full_grids.py tests/test_biases.py tests/test_bad_indices.py", "build/gate1.env", nice=12, FOVEAL_TEST_GPU_BACKEND="sm80")
def start_tools():

    metrics = ["gpu__time_duration.sum", "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed", "sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_elapsed",
        "sm__issue_active.avg.pct_of_peak_sustained_elapsed", "dram__throughput.avg.pct_of_peak_sustained_elapsed", "lts__throughput.avg.pct_of_peak_sustained_elapsed",
        "l1tex__data_pipe_lsu_wavefronts_mem_shared.avg.pct_of_peak_sustained_elapsed", "sm__cycles_active.avg.pct_of_peak_sustained_elapsed"]
    start("ncu", f"ncu --profile-from-start off --clock-control none -k regex:foveal_ --csv --page raw --metrics {','.join(metrics)} {sys.executable} tuning/work.py", "", "ncu.csv", nice=10)
    for tool in "initcheck", "memcheck", "synccheck", "racecheck":
        only = "" if tool == "initcheck" else "--kernel-name kns=foveal_"
        names = ["chores", "d128-deterministic", "d256", "d64", "d128", "every-feature", "row-bias", "global-keys", "decode", "mixed-paged", "evoformer", "evoformer-deterministic", "decode-paged-fp8", "softmax-warp", "softmax-block", "softmax-cluster", "softmax-chunks", "append", "merge", "d256-deterministic"]
        if tool == "racecheck": names = names[1:5] + names[:1] + names[5:]
        tests = " ".join(f"'tests/soak/test_families.py::test_bare[sm90-{f}]'" for f in names)
        extra = {"E_DEF": "#define E_ALL32 1\n"} if tool == "racecheck" else {}
        start(tool, f"compute-sanitizer --tool {tool} {only} --print-limit 6 --prefix {tool} --error-exitcode 1 {P} -s {tests}", "build/gate4.env", "san.log", nice=15, PYTORCH_NO_CUDA_MEMORY_CACHING="1", **extra)

ctx = mp.get_context("fork")
def child(function, *args):
    def run():
        try: function(*args)
        except BaseException: say(traceback.format_exc()[-900:])
        os._exit(0)
    p = ctx.Process(target=run); p.start(); return p
def results():
    try: return {(r["case"], r["phase"]): r for r in map(json.loads, open(f"{RESULTS}/sweep.jsonl"))}
    except FileNotFoundError: return {}

banned, base, skipped, others = [], "", set(), False
first = [(c, "bwd") for k in CHORE_VOTE for c in CHORE_VOTE[k]] + [(c, "bwd") for c in split] + [(c, "fwd") for k in VOTE for c in VOTE[k]]
order = list(dict.fromkeys(first + list(PLAN)))
state = ctx.Array("c", 512, lock=False); since = ctx.Value("d", 0, lock=False)
def beat(what): since.value = time.time(); state.value = json.dumps(what).encode()
END = now() + float(os.environ.get("SWEEP", 48))
for attempt in range(12):
    rows = [r for r in order if r not in results() and r not in skipped]
    if not rows or now() > END: break
    beat(None); since.value += 6
    p = child(sweep, rows, banned, base, beat)
    while p.is_alive() and now() < END and time.time() - since.value < (7 if state.value != b"null" else 15):
        time.sleep(0.05)
        if not others and (len(results()) >= 12 or now() > 25): others = True; start_others()
    p.kill(); p.join(3)
    rows = [r for r in rows if r not in results()]
    if not rows or now() > END: break
    at = json.loads(state.value); say("sweep stopped at", at, rows[0])
    if at and at[2]: banned.append((at[1], at[2]))
    elif at and at[1] == "bwd" and ("CHORES=0" if any(at[0] in x for x in CHORE_VOTE.values()) else "FOLD=0") not in base:
        base += " CHORES=0" if any(at[0] in x for x in CHORE_VOTE.values()) else " FOLD=0"
    else: skipped.add(rows[0])
if not others: start_others()
found = results()
say("swept", len(found), "of", len(order))

def gain(cases, phase, v):
    rows = [found[c, phase] for c in cases if (c, phase) in found]
    if not rows or any(v not in r["values"] for r in rows): return 0
    return math.exp(sum(math.log(r["values"][v] / r["values"].get("", 1e-3)) for r in rows) / len(rows))
masks = dict(TSTORE=0, QREL=0, SEAM=0, CHORES=4)
for bit, cases in VOTE.items():
    gains = {v: gain(cases, "fwd", v) for v in COMBOS}
    say("forward class", bit, {v: round(g, 3) for v, g in gains.items()})
    price = lambda v: sum({"T": 0.008, "Q": 0.004, "S": 0.012}[k[0]] for k in v.split())
    best = max(gains, key=lambda v: gains[v] - price(v))
    if gains[best] - price(best) > 1:
        for k in best.split(): masks[k.split("=")[0]] |= 1 << bit
for bit, cases in CHORE_VOTE.items():
    g = gain(cases, "bwd", "CHORES=0"); say("without chores", bit, g)
    if g < 0.995 and "CHORES=0" not in base: masks["CHORES"] |= 1 << bit
g = gain(split, "bwd", "FOLD=0"); say("without fold", g)
chosen = " ".join(f"{k}={m}" for k, m in masks.items()) + (" FOLD=0" if g > 1.0 or "FOLD=0" in base else "")
say("chosen", chosen)
gate("build/gate1.txt", chosen); gate("build/gate1.env", env_of(chosen))
bencher = child(bench)
def until(done, seconds):
    end = now() + seconds
    while not done() and now() < end: time.sleep(0.1)
over = lambda *names: lambda: all(jobs[n].poll() is not None for n in names)
until(over("sm90"), 12); start_tools()
until(over("sm90"), 68)
say("tests", {n: j.poll() for n, j in jobs.items()})
paused = [n for n in jobs if n != "ncu"]
for n in paused: send(n, signal.SIGSTOP)
time.sleep(0.3); gate("build/gate2.txt", 1)
until(lambda: not bencher.is_alive(), 55); bencher.kill(); say("bench is over")
gate("build/gate3.txt", 1); until(over("ncu"), 14); say("ncu", jobs["ncu"].poll())
for n in paused: send(n, signal.SIGCONT)
until(over("sm90"), 8)
gate("build/gate4.env", env_of(chosen))
until(over(*jobs), 200)
say("end", {n: j.poll() for n, j in jobs.items()})
