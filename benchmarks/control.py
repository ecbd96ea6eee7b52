"""`quick` on DeepMind Control from vectors for 100k frames, plotted over the paper's published curves.

    pip install -e ".[dmc,ray]"
    python benchmarks/control.py dmc_proprio-dreamerv3.json.gz

That file is in the `scores` folder of github.com/danijar/dreamerv3. Run this again to resume.
"""

import argparse

import workbench as wb

REPEATS = {"dm_control/cartpole-swingup-v0": 8, "dm_control/reacher-easy-v0": 4}  # frames to a step
FRAMES = 100_000
SETTINGS = dict(envs=4, train_ratio=32, discount=0.97, lr_decay=3000)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("published")
parser.add_argument("--folder", default="runs/control")
parser.add_argument("--picture", default="docs/control-curves.png")
options = parser.parse_args()

for task, repeat in REPEATS.items():
    settings = dict(steps=FRAMES // repeat, folder=options.folder, env_options={"action_repeat": repeat}, **SETTINGS)
    for run in wb.sweep(task, seeds=[0, 1, 2], **settings).table.itertuples():
        with wb.Experiment.load(run.folder, replay=False) as exp:
            score = exp.evaluate(10, seed=1000).mean()
        print(f"{task}, seed {run.seed}: {score:.0f} over ten fresh episodes, after {run.updates:,} updates")
study = wb.compare({"quick": options.folder}, published=options.published, points=10)
study.save(options.picture)
print(study)
