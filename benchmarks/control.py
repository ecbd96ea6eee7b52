"""`quick` on DeepMind Control from vectors for 100k frames, plotted over the paper's published curves.

    pip install -e ".[dmc,ray]"
    python benchmarks/control.py dmc_proprio-dreamerv3.json.gz

That file is in the `scores` folder of github.com/danijar/dreamerv3. Run this again to resume.
"""

import argparse

import workbench as wb

TASKS = ["dm_control/cartpole-swingup-v0", "dm_control/reacher-easy-v0"]
FRAMES, REPEAT = 100_000, 2

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("published")
parser.add_argument("--folder", default="runs/control")
parser.add_argument("--picture", default="docs/control-curves.png")
options = parser.parse_args()

settings = dict(env_options={"action_repeat": REPEAT}, envs=4)
runs = wb.sweep(TASKS, seeds=[0, 1, 2], steps=FRAMES // REPEAT, folder=options.folder, **settings).table
wb.compare({"quick": options.folder}, published=options.published, points=12).save(options.picture)
for run in runs.itertuples():
    with wb.Experiment.load(run.folder, replay=False) as exp:
        score = exp.evaluate(10, seed=1000).mean()
        print(f"{run.env}, seed {run.seed}: {score:.0f} after {exp.updates:,} updates and {run.seconds:.0f} s")
