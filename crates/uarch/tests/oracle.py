"""Other tools' answers, as JSON on stdout.

toplev MODULE SMT SEED EVENT...  made-up counts of those events and of toplev's own, and its nodes for them
table FILE SMT SEED EVENT...     the same, with a vendor's table as Python evaluates it
libpfm PMU EVENT...              the codes of each event that libpfm4 knows
"""

import ctypes
import importlib
import json
import os
import random
import re
import sys

TSC_HZ = 2e9
oracle, subject, *rest = sys.argv[1:]


def libpfm(events):
    class Encoding(ctypes.Structure):
        _fields_ = [("codes", ctypes.POINTER(ctypes.c_uint64)), ("name", ctypes.c_void_p), ("size", ctypes.c_size_t),
                    ("count", ctypes.c_int), ("index", ctypes.c_int)]

    os.environ["LIBPFM_FORCE_PMU"] = subject
    library = ctypes.CDLL("libpfm.so.4")
    assert library.pfm_initialize() == 0
    # The kernel sets the bits for modes, interrupts and enabling.
    own_bits = 0x530000
    for event in events:
        encoding = Encoding(size=ctypes.sizeof(Encoding))
        if library.pfm_get_os_event_encoding(event.encode(), 9, 0, ctypes.byref(encoding)) == 0:
            yield event, [encoding.codes[0] & ~own_bits, encoding.codes[1] if encoding.count > 1 else 0]


if oracle == "libpfm":
    sys.exit(print(json.dumps(dict(libpfm(rest)))))

smt, seed, *events = rest
smt = smt == "true"


def count(event):
    event = event.upper().replace(":PERF_METRICS", "").replace(".ALL_P", ".ALL")
    known = {"INTERVAL-MS": 1e3, "INTERVAL-S": 1, "INTERVAL-NS": 1e9, "MSR/TSC/": TSC_HZ, "TOPDOWN.SLOTS": 12e9}
    if event in known:
        return known[event]
    # What farprof counts in place of the events of a whole core.
    if event == "INT_MISC.RECOVERY_CYCLES_ANY":
        return 2 * count("INT_MISC.RECOVERY_CYCLES")
    if event == "CPU_CLK_UNHALTED.THREAD_ANY":
        alone = count("CPU_CLK_UNHALTED.ONE_THREAD_ACTIVE") / count("CPU_CLK_UNHALTED.REF_XCLK")
        return count("CPU_CLK_UNHALTED.THREAD") * (1 + alone)
    chance = random.Random(event + seed).random()
    if re.match("CPU_CLK|CPU_CYCLES|PERF_METRICS|STALL_SLOT|OP_", event):
        return round(2e9 * (1 + chance / 2))
    return round(10 ** (6 + 3 * chance))


def toplev():
    ratios = importlib.import_module(subject)
    ratios.smt_enabled, ratios.topdown_use_fixed = smt, True
    nodes = []
    ratios.Setup(type("Runner", (), {"run": nodes.append, "metric": lambda *_: None}))
    for node in nodes:
        node.thresh = False

    def value(event, level):
        return event(value, level) if callable(event) else count(event)

    return {node.name: 100 * node.compute(value) for node in nodes}


def table():
    metrics = json.load(open(subject))
    if "metrics" in metrics:
        counts = {event: count(event) for event in metrics["events"]}
        return {name: eval(metric["formula"], counts) for name, metric in metrics["metrics"].items()}
    constants = {"HYPERTHREADING_ON": smt, "THREADS_PER_CORE": 1 + smt, "SYSTEM_TSC_FREQ": TSC_HZ,
                 "DURATIONTIMEINMILLISECONDS": 1000, "20": 20}
    values = {}
    for metric in metrics["Metrics"]:
        if metric["Category"] == "TMA" and not re.match("Info|Bottleneck", metric["MetricName"]):
            names = {event["Alias"]: count(event["Name"]) for event in metric["Events"]}
            names |= {constant["Alias"]: constants[constant["Name"]] for constant in metric["Constants"]}
            values[metric["MetricName"]] = eval(metric["Formula"], names)
    return values


nodes = {name.lower().replace("_", "-"): value for name, value in {"toplev": toplev, "table": table}[oracle]().items()}
print(json.dumps({"counts": [count(event) for event in events], "nodes": nodes}))
