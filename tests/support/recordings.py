"""Made-up recordings whose truth is known, in the formats of the real ones."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paceline import api


def facts(*paths, **options):
    return api.diagnose(*paths, **options).as_dict()


def titles(found):
    return [each["title"] for each in found["findings"]]


def event(cat, name, start, length, lane=(1, 1), **arguments):
    where = {"pid": lane[0], "tid": lane[1], "ts": start, "dur": length}
    return {"ph": "X", "cat": cat, "name": name, **where, "args": arguments}


def trace_text(events, rank=0, size=1):
    job = {"rank": rank, "world_size": size}
    return json.dumps({"distributedInfo": job, "traceEvents": events, "traceName": "x"}, indent=1)


def write_gpu_job(folder, matmul_us=(900, 900), transfer_us=1500, clocks_us=(0, 0), name="gemm"):
    """In each step, three layers' all-reduces run beside the layers that follow, and the update
    waits for them all. The host then waits for the update, and loads data. Gives a step's time."""
    folder.mkdir(exist_ok=True)
    ranks, steps, random = range(len(matmul_us)), 4, np.random.default_rng(0)
    events, host, number = [[] for _ in ranks], [0.0 for _ in ranks], 0
    compute, network = list(host), list(host)

    def call(rank, name, length=5, **arguments):
        events[rank].append(event("cuda_runtime", name, host[rank], length, **arguments))
        host[rank] += length + 1
        return host[rank]

    def kernel(rank, name, stream, start, end, **arguments):
        events[rank].append(event("kernel", name, start, end - start, (0, stream), **arguments))

    for step in range(steps):
        began = list(host)
        for rank in ranks:
            events[rank].append(event("user_annotation", "enumerate(DataLoader)", host[rank], 400))
            host[rank] += 400 + 50 * step
        for _ in range(3):
            number, arrivals, weight = number + 2, [], random.uniform(0.8, 1.2)
            for rank in ranks:
                start = max(call(rank, "cudaLaunchKernel", correlation=number), compute[rank] + 1)
                compute[rank] = start + weight * matmul_us[rank]
                kernel(rank, name, 7, start, compute[rank], correlation=number)
                call(rank, "cudaStreamWaitEvent")
                launched = call(rank, "cudaLaunchKernel", correlation=number + 1)
                arrivals.append(max(launched, compute[rank] + 2, network[rank] + 1))
            sizes = {"Collective name": "allreduce", "In msg nelems": 1 << 22, "dtype": "BFloat16"}
            sizes |= {
                "Group size": len(ranks),
                "Process Group Name": "0",
                "correlation": number + 1,
            }
            for rank in ranks:
                network[rank] = max(arrivals) + transfer_us
                kernel(rank, "ncclDevKernel_AllReduce", 20, arrivals[rank], network[rank], **sizes)
        number += 2
        for rank in ranks:
            call(rank, "cudaStreamWaitEvent")
            start = max(call(rank, "cudaLaunchKernel", correlation=number), network[rank] + 2)
            compute[rank] = start + 300
            kernel(rank, "adam", 7, start, compute[rank], correlation=number)
            call(rank, "cudaDeviceSynchronize", compute[rank] + 3 - host[rank])
            length = host[rank] - began[rank]
            events[rank].append(
                event("user_annotation", f"ProfilerStep#{step}", began[rank], length)
            )
    for rank in ranks:
        shifted = [each | {"ts": each["ts"] + 1e9 + clocks_us[rank]} for each in events[rank]]
        (folder / f"{rank}.json").write_text(trace_text(shifted, rank, len(ranks)))
    return np.mean(host) / steps


def write_operations(path, factor, steps=6, replicas=2, stages=4, micro_batches=8):
    """A 1F1B job. `factor(step, replica, stage, micro_batch, is_forward)` scales a pass."""
    rows = []
    for step in range(steps):
        ends, clocks = {}, np.zeros((replicas, stages))

        def add(replica, stage, kind, start, length, turn=0, chunk=-1, step=step):
            worker = {"dp_rank": replica, "stage": stage, "rank": stage * replicas + replica}
            times = {"start_ts": start, "duration": length, "seq_id": turn, "gmc": chunk}
            rows.append(worker | {"step": step, "optype": kind} | times)

        waiting = {}
        for stage in range(stages):
            order = [(True, n) for n in range(stages - stage - 1)]
            for n in range(micro_batches):
                order += [(True, n + stages - stage - 1)] * (n + stages - stage <= micro_batches)
                order.append((False, n))
            waiting |= {(replica, stage): list(order) for replica in range(replicas)}
        while any(waiting.values()):
            for (replica, stage), order in waiting.items():
                for is_forward, n in order[:1]:
                    before = stage + (-1 if is_forward else 1)
                    ready = ends.get(
                        (replica, before, is_forward, n), None if 0 <= before < stages else 0
                    )
                    if ready is not None:
                        start = max(ready, clocks[replica, stage])
                        length = (0.1 if is_forward else 0.2) * factor(
                            step, replica, stage, n, is_forward
                        )
                        kind = "forward-compute" if is_forward else "backward-compute"
                        add(replica, stage, kind, start, length, n, stage)
                        ends[replica, stage, *order.pop(0)] = clocks[replica, stage] = (
                            start + length
                        )
        for (replica, stage), clock in np.ndenumerate(clocks):
            add(
                replica, stage, "grads-reduce-scatter", clock, clocks[:, stage].max() + 0.05 - clock
            )
    pq.write_table(pa.Table.from_pylist(rows), path)
    last = [
        max(x["start_ts"] + x["duration"] for x in rows if x["step"] == n) for n in range(steps)
    ]
    return np.mean(last)


def collective(number, state="completed", group="0", name="nccl:all_reduce", size=8):
    entry = {"process_group": (group, "undefined"), "collective_seq_id": number, "state": state}
    return entry | {"profiling_name": name, "input_sizes": [[size]], "input_dtypes": ["Float"]}


def write_dumps(folder, entries, groups=None):
    """`entries` has each rank's, or None for a rank that left no dump."""
    groups = groups or {"0": list(range(len(entries)))}
    for rank, own in enumerate(entries):
        config = {name: {"ranks": str(ranks)} for name, ranks in groups.items() if rank in ranks}
        if own is not None:
            content = {"version": "2.9", "pg_config": config, "entries": own}
            (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(content, 2))
    return folder


def snapshot(steps=5, leak_bytes=0, keep=None):
    """Weights of 64 MiB, and four layers' activations of 32 a step. It keeps so many actions."""
    actions, live, addresses = [], {}, iter(range(1 << 30, 1 << 50, 1 << 30))

    def allocate(size, line):
        frames = [{"filename": "/lib/torch/nn/linear.py", "name": "forward", "line": 9}]
        frames += [{"filename": "/home/me/net.py", "name": "run", "line": line}] * line
        live[address := next(addresses)] = {"size": size, "frames": frames}
        actions.append({"action": "alloc", "addr": address, **live[address]})
        return address

    allocate(64 << 20, 1)
    for _ in range(steps):
        held = [allocate(4096, 2), *(allocate(32 << 20, 3) for _ in range(4))]
        if leak_bytes:
            allocate(leak_bytes, 4)
        for address in reversed(held):
            size = live.pop(address)["size"]
            actions += [
                {"action": x, "addr": address, "size": size}
                for x in ("free_requested", "free_completed")
            ]
    segments = [
        {
            "address": address,
            "total_size": each["size"],
            "blocks": [each | {"state": "active_allocated"}],
        }
        for address, each in live.items()
    ]
    segments.append(
        {"total_size": 130 << 20, "blocks": [{"size": 65 << 20, "state": "inactive"}] * 2}
    )
    return {"segments": segments, "device_traces": [actions[-keep:] if keep else actions]}


def megatron_log(times_s, losses=None, head="", timer_ms=100.0):
    lines = [head]
    for step, (seconds, loss) in enumerate(
        zip(times_s, losses or [2.0] * len(times_s), strict=True), 1
    ):
        lines += [
            f" [2025-01-01 00:00:00] iteration {step:8}/    9000 | consumed samples: {step * 8} | "
            f"elapsed time per iteration (ms): {seconds * 1e3:.1f} | global batch size:     8 | "
            f"lm loss: {loss:E} | grad norm: 1.000 | number of nan iterations:   0 |",
            "(min, max) time across ranks (ms):",
            f"    all-grads-sync .................................: (10.00, {timer_ms:.2f})",
        ]
    return "\n".join(lines) + "\n"
