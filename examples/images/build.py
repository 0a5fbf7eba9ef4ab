"""Writes an ensemble that names what a JPEG shows, with ResNet-50 (100 MB to fetch). Run: python build.py REPOSITORY"""

import json
import shutil
import sys
from pathlib import Path

import torch
from resnet import fetch, resnet50


def build(repository):
    # timm's repository has no class names. This one has the same classes in the same order.
    names = json.loads(Path(fetch("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    model = torch.jit.script(resnet50(pretrained=True))

    shutil.copytree(Path(__file__).with_name("models"), repository, dirs_exist_ok=True)
    labels = "".join(names[str(index)].partition(",")[0] + "\n" for index in range(len(names)))
    (repository / "label/1/labels.txt").write_text(labels, encoding="utf-8")
    (repository / "resnet50/1").mkdir(exist_ok=True)
    model.save(str(repository / "resnet50/1/model.pt"))


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
    except OSError as error:
        sys.exit(f"build: {error}")
