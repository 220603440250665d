"""Holds `farprof collect gpu-offload` to torch.profiler, on a real GPU. Usage: check_cuda.py [FARPROF]"""

import json
import subprocess
import sys
import tempfile
import time

SMALL_LAUNCHES = 100_000


def job() -> float:
    """Runs large kernels, copies, a graph and many small kernels. Gives the seconds that a small one takes to launch."""
    import torch

    matrix, small = torch.ones(4096, 4096).cuda(), torch.ones(1).cuda()
    for _ in range(300):
        (matrix @ matrix).sum().cpu()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        matrix @ matrix
    for _ in range(300):
        graph.replay()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(SMALL_LAUNCHES):
        small.add_(1)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / SMALL_LAUNCHES


def profiled_job() -> dict[str, float]:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        launch = job()
    work = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return {"launch": launch, "count": len(work), "time": sum(event.time_range.elapsed_us() for event in work) * 1000}


def json_of(*command: str) -> dict:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def check(farprof: str) -> bool:
    own = (sys.executable, __file__)
    plain, torch = json_of(*own, "--job"), json_of(*own, "--profiled-job")
    with tempfile.TemporaryDirectory() as directory:
        result = f"{directory}/gpu.farprof"
        ours = json_of(farprof, "collect", "gpu-offload", "-r", result, "--", *own, "--job")
        report = json_of(farprof, "report", "hotspots", "-r", result, "--metric", "gpu-time,gpu-count", "--format", "json")
    ours["time"], ours["count"] = (metric["total"] for metric in report["metrics"])
    print(f"alone: {plain['launch'] * 1e6:.2f} µs a launch")
    for name, run in ("torch.profiler", torch), ("farprof", ours):
        print(f"{name}: {run['launch'] * 1e6:.2f} µs a launch, {run['count']} kernels and copies, {run['time'] / 1e9:.4f} s")
    return all(abs(ours[figure] - torch[figure]) <= torch[figure] / 100 for figure in ("time", "count"))


if sys.argv[1:] == ["--job"]:
    print(json.dumps({"launch": job()}))
elif sys.argv[1:] == ["--profiled-job"]:
    print(json.dumps(profiled_job()))
else:
    sys.exit(0 if check(sys.argv[1] if sys.argv[1:] else "farprof") else "The totals differ by over 1%.")
