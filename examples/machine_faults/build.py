"""Trains XGBoost on simulated motors, and writes an ensemble that diagnoses one. Run: python build.py REPOSITORY"""

import runpy
import shutil
import sys
from pathlib import Path

import xgboost
from simulate import CONDITIONS, record

MODELS = Path(__file__).with_name("models")


def build(repository):
    # The served step's own code, so that training and serving cannot drift apart.
    features_of = runpy.run_path(str(MODELS / "features/1/model.py"))["features_of"]
    vibration, conditions = record(2000, seed=0)
    # So little data trains fastest on one thread.
    settings = {"objective": "multi:softprob", "num_class": len(CONDITIONS), "max_depth": 3, "nthread": 1}
    booster = xgboost.train(settings, xgboost.DMatrix(features_of(vibration), conditions, nthread=1), 30)

    shutil.copytree(MODELS, repository, dirs_exist_ok=True)
    (repository / "fault_trees/1").mkdir(exist_ok=True)
    booster.save_model(repository / "fault_trees/1/xgboost.json")


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
    except OSError as error:
        sys.exit(f"build: {error}")
