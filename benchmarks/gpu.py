"""The GPU's checks and timings, which end in one table to paste into a report. `make gpu` runs this.

Each row has a process of its own, so that one failure does not hide the rest. To try the script itself without a GPU:

    python benchmarks/gpu.py --device cpu --seconds 2 --steps 50 --size 1m --updates 1
"""

import argparse
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

import workbench as wb
from workbench import views

ROOT, FRESH_SEED = Path(__file__).parents[1], 1000
RUNS = {
    "quick": "CartPole-v1",
    "grid": "ALE/Pong-v5",
    "tiles": "ALE/Pong-v5",
    "paper": "ALE/Pong-v5",
    "atari100k": "ALE/Boxing-v5",
}


def train(preset, options):
    size = {"size": options.size} if preset in ("paper", "atari100k") else {}
    with wb.Experiment(RUNS[preset], preset, device=options.device, **size) as exp:
        started = time.perf_counter()
        if preset == "atari100k":
            exp.train(steps=options.steps, progress=False)
            found = f"{exp.steps:,} steps in {(time.perf_counter() - started) / 60:.1f} min"
        else:
            exp.train(updates=6 if options.device == "cuda" else 1, progress=False)  # past the capture
            started, before = time.perf_counter(), exp.updates
            exp.train(seconds=options.seconds, progress=False)
            found = f"{(exp.updates - before) / (time.perf_counter() - started):.3g} updates/s"
        if preset in ("quick", "atari100k"):
            found += f", score {exp.evaluate(5, seed=FRESH_SEED).mean():.1f}"
        else:
            episode = exp.record(400, seed=FRESH_SEED, policy="random")
            found += f", relative error {views.reconstruction(exp, episode).relative_error:.3f}"
        if options.device == "cuda":
            captured = all(getattr(part, "graph", None) for part in (exp.trainer.learn, exp.trainer.act))
            found += f", {'' if captured else 'NOT '}captured, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
        print(found)


def last_line(output):
    return output.strip().splitlines()[-1]


def ratios(output):
    return "; ".join(f"{who} {seconds}" for who, seconds in re.findall(r"^\| Pong \| (.+?) \| (.+?) \|", output, re.M))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--seconds", type=float, default=60, help="for each preset but the last")
    parser.add_argument("--steps", type=int, default=100_000, help="of Atari 100k")
    parser.add_argument("--size", default="12m", help="of paper and Atari 100k")
    parser.add_argument("--updates", default="50", help="that are timed beside SheepRL")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device here.")
    if options.child:
        return train(options.child, options)

    update = f"--device {options.device} --size {options.size} --tasks Pong --updates {options.updates} --rounds 1"
    jobs = {"tests": (["-m", "pytest", "-q", "tests/gpu"], last_line)}
    jobs |= {
        f"`{name}` on {env}": ([__file__, *sys.argv[1:], "--child", name], last_line) for name, env in RUNS.items()
    }
    jobs[f"one update at {options.size}"] = ["benchmarks/update.py", *update.split()], ratios
    device = torch.cuda.get_device_name() if options.device == "cuda" else "no GPU"
    rows, failed = (
        [f"| {device} | PyTorch {torch.__version__}, Python {platform.python_version()} |", "|---|---|"],
        False,
    )
    for name, (arguments, read) in jobs.items():
        print(f"{name}…", flush=True)
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
        print(done.stdout, done.stderr, sep="", flush=True)
        cause = (done.stdout if name == "tests" else done.stderr).strip() or f"exit code {done.returncode}"
        rows.append(f"| {name} | {'FAILED: ' + last_line(cause)[:100] if done.returncode else read(done.stdout)} |")
        failed |= bool(done.returncode)
    print(*rows, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
