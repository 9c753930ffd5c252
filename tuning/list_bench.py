import os, json
os.environ["E_ON"] = "1"
from foveal import _native
from variants import *
found, now = {}, [None]
def note(entry, text, cap):
    found.setdefault(now[0], set()).add((entry, text)); return ""
_native.compile = note
def visit(c, p, v):
    apply(v); now[0] = f"{c} {p} {v}"
    try: CASES[c].workload.compile_kernels(p)
    except Exception as e: print(now[0], "FAILS", str(e)[:100])
for (c, p), vs in PLAN.items():
    for v in vs: visit(c, p, v)
for c in BENCH:
    for v in ["", *COMBOS]: visit(c, "fwd", v)
    if not c.startswith("decode"):
        for v in ["", "CHORES=0", "FOLD=0"]: visit(c, "bwd", v)
json.dump({k: sorted(v) for k, v in found.items()}, open(os.environ["LIST_TO"], "w"))
print(sum(map(len, PLAN.values())), "measurements", len(set().union(*found.values())), "kernels")
