"""Pretrain on ten classes, then train a new head for two of them on the frozen body."""

import os

import numpy as np

import monitrain as mt
from monitrain.builtin import load_data, mlp


def threes_and_eights(data):
    chosen = np.isin(data["y"], (3, 8))
    return {"x": data["x"][chosen], "y": (data["y"][chosen] == 8).astype(np.int32)}


def main(run_dir="runs/fine_tune"):
    train, test = load_data("digits")
    pretrained = os.path.join(run_dir, "ten_classes")
    mt.Trainer(mlp, mt.Config(run_dir=pretrained, epochs=20, seed=0)).train(train)

    config = mt.Config(
        run_dir=os.path.join(run_dir, "two_classes"),
        epochs=30,
        seed=0,
        warm_start=mt.WarmStart(pretrained, exclude=["output/"]),
        freeze=["hidden"],
    )
    result = mt.Trainer(mlp, config).train(threes_and_eights(train), threes_and_eights(test))
    print(f"Held-out accuracy: {result.metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
