"""One update of the `paper` preset (batch 16×64, float32) beside SheepRL's `dreamer_v3_5`, on the CPU.

    pip install -e ".[bench]"
    python benchmarks/update.py --size 1m

Each contestant runs in a fresh process with the same threads, and they take turns for `--rounds` rounds.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

TASKS = {"CartPole": "CartPole-v1", "Pong": "ALE/Pong-v5"}
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
CONTESTANTS = {  # label: (who, environment variables)
    "workbench": ("workbench", {}),
    "workbench, glibc's allocator settings": ("workbench", {"WORKBENCH_KEEP_MEMORY": "0"}),
    "SheepRL": ("sheeprl", {}),
    "SheepRL, freed memory kept": ("sheeprl", KEEP_MEMORY),
}


def sheeprl_arguments(task, size, threads):
    arguments = f"""exp=dreamer_v3_5 algo=dreamer_v3_5_{size.upper()} env.num_envs=1 env.sync_env=True
        env.capture_video=False buffer.size=5000 buffer.memmap=False algo.replay_ratio=1 fabric.accelerator=cpu
        num_threads={threads} metric.log_level=0"""
    if task == "CartPole":
        arguments += " env=gym algo.cnn_keys.encoder=[] algo.mlp_keys.encoder=[state]"
    return arguments.split()


def timed(function, count, report):
    """`function`, which after a first call and `count` timed ones prints the figures and ends the process."""
    seconds = []

    def run(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - started)
        report.setdefault("first", time.time())
        if len(seconds) > count:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print("\n" + json.dumps({**report, "seconds": seconds[1:], "peak": peak}), flush=True)
            os._exit(0)
        return result

    return run


def run_workbench(task, options):
    import torch

    import workbench as wb

    torch.set_num_threads(options.threads)
    exp = wb.Experiment(TASKS[task], "paper", size=options.size, device="cpu", train_ratio=1024, replay_size=5000)
    exp._trainer._update = timed(exp._trainer._update, options.updates, {})  # sampling and write-back included
    exp.train(updates=options.updates + 1, progress=False)


def run_sheeprl(task, options):
    from sheeprl.algos.dreamer_v3_5 import dreamer_v3_5
    from sheeprl.cli import run

    dreamer_v3_5.train = timed(dreamer_v3_5.train, options.updates, {})
    sys.argv[1:] = sheeprl_arguments(task, options.size, options.threads)
    run()


def measure(who, variables, task):
    command = [sys.executable, os.path.abspath(__file__), *sys.argv[1:], "--child", who, task]
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        result = subprocess.run(command, env=os.environ | variables, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    report = json.loads(result.stdout.splitlines()[-1])
    return report | {"first": report["first"] - started}


def arithmetic(task, size):
    """The floating-point operations in the matrix products and convolutions of one of our updates."""
    from torch.utils.flop_counter import FlopCounterMode

    import workbench as wb

    with wb.Experiment(TASKS[task], "paper", size=size, device="cpu", prefill=64, replay_size=5000) as exp:
        with FlopCounterMode(display=False) as counter:
            exp.train(updates=1, progress=False, steps=200)
        return counter.get_total_flops()


def matrix_rate(threads):
    import torch

    torch.set_num_threads(threads)
    matrix, seconds = torch.randn(2048, 2048), []
    for _ in range(8):
        started = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="1m")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--updates", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--defaults-only", action="store_true", help="leave out the other allocator settings")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        who, task = options.child
        return {"workbench": run_workbench, "sheeprl": run_sheeprl}[who](task, options)

    labels = ["workbench", "SheepRL"] if options.defaults_only else list(CONTESTANTS)
    print("| task | | median update | against workbench | peak memory | start to first update |\n" + "|---" * 6 + "|")
    ours = {}
    for task in options.tasks:
        runs = {label: [] for label in labels}
        for _ in range(options.rounds):
            for label in labels:
                runs[label].append(measure(*CONTESTANTS[label], task))
        medians = {label: statistics.median(s for run in runs[label] for s in run["seconds"]) for label in labels}
        ours[task] = medians["workbench"]
        for label in labels:
            peak, first = max(run["peak"] for run in runs[label]), min(run["first"] for run in runs[label])
            cells = f"{medians[label]:.2f} s | {medians[label] / ours[task]:.1f}× | {peak / 1e9:.2f} GB | {first:.0f} s"
            print(f"| {task} | {label} | {cells} |", flush=True)
    rate = matrix_rate(options.threads)
    for task, seconds in ours.items():
        flops = arithmetic(task, options.size)
        print(f"{task}: {flops / 1e9:.0f} GFLOP an update, {flops / seconds / rate:.0%} of {rate / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
