"""The measurements behind docs/training.md: a small network with a tree head, one setting changed at a time."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch import nn
from tqdm import tqdm

import tel_triton as tel
from tel_triton.bench import environment
from tel_triton.datasets import load_pmlb

DATASETS, SEEDS, STEPS, BATCH, WIDTH = ("satimage", "optdigits"), range(3), 600, 128, 32
NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm, "none": nn.Identity}


class Setting(NamedTuple):
    lr: float = 0.01
    gamma: float = 1.0
    uses_param_groups: bool = True
    norm: str = "batch"
    final_gamma: float | None = None
    rate_follows_gamma: bool = False
    penalty: float = 0.0


SETTINGS = {
    "as above": Setting(),
    **{f"learning rate {lr}": Setting(lr=lr) for lr in (0.001, 0.1)},
    "gamma 0.01": Setting(gamma=0.01),
    "gamma 0.01, without `param_groups`": Setting(gamma=0.01, uses_param_groups=False),
    "`LayerNorm`": Setting(norm="layer"),
    "no normalisation": Setting(norm="none"),
    "gamma annealed to 0.1": Setting(final_gamma=0.1),
    "the same, with the splits' rate following gamma": Setting(final_gamma=0.1, rate_follows_gamma=True),
    "0.1 × `routing_entropy` in the loss": Setting(penalty=0.1),
}


def train(dataset: str, setting: Setting, seed: int) -> dict[str, float]:
    x, y = load_pmlb(dataset)
    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.3, stratify=y, random_state=seed)
    scale = StandardScaler().fit(x_train).transform
    x_train, x_test, y_train, y_test = map(torch.tensor, (scale(x_train), scale(x_test), y_train, y_test))
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(x.shape[1], WIDTH), nn.ReLU(), NORMS[setting.norm](WIDTH))
    head = tel.TreeEnsemble(WIDTH, int(y.max()) + 1, num_trees=10, depth=6, gamma=setting.gamma)
    groups = head.param_groups(setting.lr) if setting.uses_param_groups else [{"params": head.parameters()}]
    optimizer = torch.optim.Adam([{"params": body.parameters()}, *groups], setting.lr, fused=True)
    scheduler = tel.GammaScheduler(head, setting.final_gamma or setting.gamma, STEPS)
    for batch in torch.randint(len(x_train), (STEPS, BATCH)):
        features = body(x_train[batch])
        loss = nn.functional.cross_entropy(head(features), y_train[batch])
        optimizer.zero_grad()
        (loss + setting.penalty * head.routing_entropy(features) if setting.penalty else loss).backward()
        optimizer.step()
        scheduler.step()
        if setting.rate_follows_gamma:
            optimizer.param_groups[1]["lr"] = setting.lr * scheduler.get_last_gamma()[0]
    features = body.eval()(x_test).detach()
    accuracy, report = (head(features).argmax(1) == y_test).double().mean().item(), head.sparsity_report(features)
    return {"accuracy": accuracy, "leaves": report.reached_leaves, "hard_gap": report.hard_gap}


if __name__ == "__main__":
    runs = [(name, dataset, seed) for name in SETTINGS for dataset in DATASETS for seed in SEEDS]
    frame = pd.DataFrame(
        {"setting": name, "dataset": dataset, "seed": seed} | train(dataset, SETTINGS[name], seed)
        for name, dataset, seed in tqdm(runs)
    )
    path = Path(__file__).with_name("results") / "training_advice.csv"
    frame.assign(**environment.describe(torch.device("cpu"))).to_csv(path, index=False, float_format="%.4g")
    print(
        frame.drop(columns="seed").groupby(["setting", "dataset"], sort=False).agg(["mean", "sem"]).round(4).to_string()
    )
