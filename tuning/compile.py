"""compile.py list.json[:variant,variant] ..."""
import sys, json, re, time, torch
from concurrent.futures import ThreadPoolExecutor
from foveal import _native
for arg in sys.argv[1:]:
    path, _, only = arg.partition(":")
    found = json.load(open(path))
    who = {}
    for k, v in found.items():
        if not _ or k in only.split(","):
            for s in v: who.setdefault(tuple(s), k)
    todo = [s for s in who if not _native.is_cached(*s, 90)]
    print(time.strftime("%T"), arg, len(todo), "of", len(who), flush=True)
    def one(s):
        try: log = _native.compile(*s, 90)
        except Exception as e: print("ERROR", who[s], s[0], str(e)[:400], flush=True); return
        m = re.search(r"(\d+) bytes spill stores", log)
        if "bench" in path and ((m and int(m[1])) or "serializ" in log): print("spill", who[s], s[0], m[1], "serializ" in log, flush=True)
    with ThreadPoolExecutor(2) as p: list(p.map(one, todo))
print("compiled", time.strftime("%T"))
