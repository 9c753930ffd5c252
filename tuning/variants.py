"""Which variants to time on which rows. A variant is 'K=v K=v'; lower-case keys are kernel macros."""
import os
from foveal._bench.cases import CASES
def D(s, d, m): return f"dense/b{16384//s}-s{s}-h{2048//d}x{2048//d}-d{d}-{m}"
S197 = "dense/b256-s197-h12x12-d64-full"
def sh(x): return "shape/" + x
def env_of(v):
    env, defs = {}, ""
    for kv in v.split():
        k, x = kv.split("=")
        if k.islower(): defs += f"#define E_{k.upper()} {x}\n"
        else: env["E_" + k] = x
    if defs: env["E_DEF"] = defs
    return env
def apply(v):
    for k in [k for k in os.environ if k.startswith("E_") and k != "E_ON"]: del os.environ[k]
    os.environ.update(env_of(v))
T, R, J = "TSTORE=7", "QREL=7", "SEAM=7"
COMBOS = [T, R, J, f"{T} {R}", f"{T} {J}", f"{R} {J}", f"{T} {R} {J}"]
W, V256, V2048 = "feature/window1024", "feature/varlen-mean256-causal", "feature/varlen-mean2048-causal"
B1 = [sh(f"b1-s{s}-h32x{k}-d{d}-causal") for s in (512, 1024, 2048) for k, d in ((32, 64), (8, 128))]
SHORT64 = [S197, D(1024,64,"full"), D(1024,64,"causal"), sh("b128-s128-h12x12-d64-full"), sh("b32-s512-h12x12-d64-full")]
VOTE = {0: [*SHORT64, D(4096,64,"full"), D(4096,64,"causal"), B1[2]],
        1: [D(1024,128,"full"), D(1024,128,"causal"), D(4096,128,"full"), D(4096,128,"causal"), W, V256, "mask/sink-window"],
        2: [D(1024,256,"full"), D(1024,256,"causal"), D(4096,256,"causal")]}
CHORE_VOTE = {0: [D(1024,64,"full"), D(4096,64,"full"), D(4096,64,"causal")], 1: [D(1024,128,"full"), D(4096,128,"full"), D(4096,128,"causal"), W]}
PLAN = {}
def add(cases, phase, variants):
    for c in cases:
        assert c in CASES, c
        l = PLAN.setdefault((c, phase), [""])
        l += [v for v in variants if v not in l]
add(VOTE[0] + VOTE[1], "fwd", COMBOS + ["imax=0"])
add(VOTE[2], "fwd", [T, "imax=0", "KEYS=64", f"KEYS=64 {T}", "OVER=0", "vwait=1", "l2h=1"])
add(SHORT64, "fwd", ["G3=0", "G3=1", f"G3=0 {J}", f"G3=0 {T} {R} {J}", f"G3=1 {T}", "STAGES=4", f"STAGES=4 Q2=1 {T}", f"G3=0 STAGES=4 Q2=1 {T} {R} {J}", "atonce=0", "store1=1", "TURNS=0", f"G3=0 TURNS=0 {T} {J}"])
add([S197, sh("b8-s4096x77-h10x10-d64-full")], "fwd", ["NARROW=0"])
add([D(4096,64,"full"), D(4096,64,"causal"), D(4096,128,"full"), D(4096,128,"causal"), D(1024,128,"full")], "fwd", ["vwait=1", "l2h=1", "l2h=2", "all32=1", "stcs=1", "OVER=1"])
add([W, V256, D(1024,128,"causal")], "fwd", ["atonce=0", "KEYS=64", "Q2=1", "SORTED=8"])
add(["feature/alibi-causal", "feature/dense-bias", "feature/dropout0.1-causal"], "fwd", [T, "imax=0", "vwait=1", "OVER=1", "TURNS=0"])
add(B1, "fwd", ["SNAKE=0", "mappf=0", T, f"{T} {R} {J}", "G3=0", "KEYS=64"])
fused = CHORE_VOTE[0] + CHORE_VOTE[1]
add(fused, "bwd", ["CHORES=0", "PRE=0", "post=0", "pref=0", "FIRST=6", "share=1", "share=2", "all32=1"])
add([D(4096,64,"full"), D(4096,128,"full")], "bwd", ["report=1", "l2h=1"])
add([D(1024,64,"full"), D(1024,128,"full")], "bwd", ["SHORT=1024"])
split = [S197, D(1024,64,"causal"), D(1024,128,"causal"), V256, D(1024,256,"full"), D(1024,256,"causal"), D(4096,256,"causal"), "feature/deterministic-causal"]
add(split, "bwd", ["FOLD=0", "opf=0", "opf=2", "store1=1", "atonce=0", "OVER=1", "OVER=0"])
add(split[:4], "bwd", ["SHORT=0", "SHORT=0 REACH=0", "QKEYS=64"])
add([D(4096,256,"causal"), "feature/deterministic-causal"], "bwd", ["l2h=1", "EARLY=0", "EARLY=1"])
add(["mask/sink-window", "feature/alibi-causal", V2048], "bwd", ["share=1", "atonce=0", "SORTED=8", "CHORES=0"])
add(B1, "bwd", ["SNAKE=0", "FOLD=0", "SHORT=0", "SHORT=4096", "FEW=1", "FEW=8", "PART=4", "SHORT=0 PART=4 FEW=8"])
EVO = ["evo/n256-l256-h4-d32", "evo/n768-l768-h4-d32"]
add(EVO, "fwd", ["poly=1", "EVOF=64,2,2,1,32,3,4", "EVOF=128,2,2,1,32,2,2", "EVOF=64,4,2,1,32,2,2", "EVOF=64,2,2,1,64,2,3", "store1=1"])
add(EVO, "bwd", ["EVOK=128,2,2,1,64,2,1", "EVOK=64,2,1,1,64,2,2", "EVOK=128,1,2,1,32,3,3", "EVOQ=64,4,1,4,32,2,2", "EVOQ=64,2,1,2,64,2,2", "EVOQ=64,2,1,2,32,3,3"])
add(["decode/b1-n2048-h32x8", "decode/b1-n32768-h32x8", "decode/b32-n8192-h32x1", "decode/b64-n2048-h32x8", "decode/paged16-ragged-b64"], "fwd",
    ["DSTAGES=3", "DSTAGES=4 DBLOCKS=1", "DSTAGE=16384 DSTAGES=3 DBLOCKS=2", "DSTAGE=65536 DSTAGES=3 DBLOCKS=1"])
add(["softmax/64x16x512x512", "softmax/4x16x2048x2048"], "bwd", ["VEC=2", "VEC=1", "BLOCK=512", "RES=2048 VEC=2", "stcs=1"])
BENCH = [n for g in ("dense", "feature", "mask", "shape", "evo", "decode") for n in CASES if n.startswith(g + "/") and "l3000" not in n] + ["host/warm-call", "host/warm-call-with-grad"]
PROFILE = [(S197,"fwd"), (D(1024,64,"causal"),"fwd"), (D(4096,64,"causal"),"fwd"), (D(1024,128,"full"),"fwd"), (D(4096,128,"causal"),"fwd"), (D(1024,256,"causal"),"fwd"),
           (D(4096,64,"causal"),"bwd"), (D(4096,128,"causal"),"bwd"), (D(4096,256,"causal"),"bwd"), (S197,"bwd"), (V256,"fwd"), (V256,"bwd"), (EVO[0],"fwd"), (EVO[0],"bwd"),
           ("decode/b1-n2048-h32x8","fwd"), ("decode/b32-n8192-h32x1","fwd"), ("softmax/64x16x512x512","bwd"), ("feature/alibi-causal","fwd"), ("feature/dense-bias","fwd"), ("mask/sink-window","fwd"), (B1[0],"fwd"), (B1[0],"bwd")]
