"""One update of the `paper` preset (batch 16×64) beside SheepRL's `dreamer_v3_5`.

    pip install -e ".[bench]"
    python benchmarks/update.py --size 1m

Each contestant runs in a fresh process with the same threads, and they take turns for `--rounds` rounds. The CPU
computes in float32 and `--device cuda` in bfloat16. Without SheepRL, the others are still compared.
"""

import argparse
import importlib.util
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
CONTESTANTS = {  # by device, label: (who, environment variables, settings). The first two are the defaults.
    "cpu": {
        "workbench": ("workbench", {}, {}),
        "SheepRL": ("sheeprl", {}, {}),
        "workbench, glibc's allocator settings": ("workbench", {"WORKBENCH_KEEP_MEMORY": "0"}, {}),
        "SheepRL, freed memory kept": ("sheeprl", KEEP_MEMORY, {}),
    },
    "cuda": {
        "workbench": ("workbench", {}, {}),
        "SheepRL, compiled": ("sheeprl", {}, {"algo.compile.enabled": True, "fabric.precision": "bf16-mixed"}),
        "workbench, eager": ("workbench", {}, {"graphs": False}),
        "workbench, compiled": ("workbench", {}, {"compile": True}),
    },
}
UNTIMED = {"cpu": 1, "cuda": 6}  # updates that go to warming up, compiling and capturing


def sheeprl_arguments(task, options):
    arguments = f"""exp=dreamer_v3_5 algo=dreamer_v3_5_{options.size.upper()} env.num_envs=1 env.sync_env=True
        env.capture_video=False buffer.size=5000 buffer.memmap=False algo.replay_ratio=1
        fabric.accelerator={options.device} num_threads={options.threads} metric.log_level=0"""
    if task == "CartPole":
        arguments += " env=gym algo.cnn_keys.encoder=[] algo.mlp_keys.encoder=[state]"
    return arguments.split()


def timed(function, options):
    """`function`, which after the last timed call prints the figures and ends the process."""
    import torch

    seconds, report, untimed, on_gpu = [], {}, UNTIMED[options.device], options.device == "cuda"

    def run(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
        report.setdefault("first", time.time())
        if len(seconds) == untimed + options.updates:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            peak = torch.cuda.max_memory_reserved() if on_gpu else peak
            print("\n" + json.dumps({**report, "seconds": seconds[untimed:], "peak": peak}), flush=True)
            os._exit(0)
        return result

    return run


def run_workbench(task, options, settings):
    import torch

    import workbench as wb

    torch.set_num_threads(options.threads)
    settings = dict(size=options.size, device=options.device, train_ratio=1024, replay_size=5000, **settings)
    exp = wb.Experiment(TASKS[task], "paper", **settings)
    exp.trainer.update = timed(exp.trainer.update, options)  # sampling and write-back included
    exp.train(updates=UNTIMED[options.device] + options.updates, progress=False)


def run_sheeprl(task, options, settings):
    from sheeprl.algos.dreamer_v3_5 import dreamer_v3_5
    from sheeprl.cli import run

    dreamer_v3_5.train = timed(dreamer_v3_5.train, options)
    sys.argv[1:] = sheeprl_arguments(task, options) + [f"{name}={value}" for name, value in settings.items()]
    run()


def measure(label, variables, task):
    command = [sys.executable, os.path.abspath(__file__), *sys.argv[1:], "--child", label, task]
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        result = subprocess.run(command, env=os.environ | variables, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    report = json.loads(result.stdout.splitlines()[-1])
    return report | {"first": report["first"] - started}


def arithmetic(task, size):
    """The floating-point operations in the products and convolutions of one update, with no work done twice."""
    from torch.utils.flop_counter import FlopCounterMode

    import workbench as wb
    from workbench.training.learner import compute_gradients, trainable

    with wb.Experiment(TASKS[task], "paper", size=size, device="cpu", replay_size=5000) as exp:
        exp.train(steps=100, progress=False)
        trainer, agent = exp.trainer, exp.agent.to("meta")  # shapes alone
        trainer.replay.device = agent.device
        with FlopCounterMode(display=False) as counter:
            compute_gradients(agent, trainer.replay.sample(16, 64).batch, trainable(agent))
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
    parser.add_argument("--device", default="cpu", choices=CONTESTANTS)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--updates", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--defaults-only", action="store_true", help="only workbench and SheepRL")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    contestants = CONTESTANTS[options.device]
    if options.child:
        label, task = options.child
        who, _, settings = contestants[label]
        return {"workbench": run_workbench, "sheeprl": run_sheeprl}[who](task, options, settings)

    labels = list(contestants)[: 2 if options.defaults_only else None]
    labels = [label for label in labels if importlib.util.find_spec(contestants[label][0])]
    print("| task | | median update | per second | against workbench | peak memory | start to first update |")
    print("|---" * 7 + "|")
    ours = {}
    for task in options.tasks:
        runs = {label: [] for label in labels}
        for _ in range(options.rounds):
            for label in labels:
                runs[label].append(measure(label, contestants[label][1], task))
        medians = {label: statistics.median(s for run in runs[label] for s in run["seconds"]) for label in labels}
        ours[task] = medians["workbench"]
        for label in labels:
            peak, first = max(run["peak"] for run in runs[label]), min(run["first"] for run in runs[label])
            cells = f"{medians[label]:.3g} s | {1 / medians[label]:.3g} | {medians[label] / ours[task]:.1f}×"
            print(f"| {task} | {label} | {cells} | {peak / 1e9:.2f} GB | {first:.0f} s |", flush=True)
    if options.device == "cuda":
        return
    rate = matrix_rate(options.threads)
    for task, seconds in ours.items():
        flops = arithmetic(task, options.size)
        print(f"{task}: {flops / 1e9:.0f} GFLOP an update, {flops / seconds / rate:.0%} of {rate / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
