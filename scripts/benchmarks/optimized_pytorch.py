"""The study benchmarks' reference: the runs in a study's runs.csv as an optimized PyTorch script.

One process, with the data on the device, channels-last maps, fused SGD, and autocast if asked.
"""

import argparse
import csv
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from stock_pytorch import StockNetwork
from torch.nn.functional import cross_entropy

BATCH_SIZE = 128
SPLIT_NAMES = ("train", "validation", "test")


def read_splits(path, device):
    with np.load(path) as arrays:
        images, labels = (
            [torch.from_numpy(arrays[f"{key}_{name}"]).to(device) for name in SPLIT_NAMES]
            for key in "xy"
        )
    images = [split.permute(0, 3, 1, 2).float() for split in images]
    std, mean = torch.std_mean(images[0])
    return [(x.sub_(mean).div_(std), y) for x, y in zip(images, labels, strict=True)]


@torch.no_grad()
def compute_accuracy(network, inputs, labels):
    network.eval()
    batches = inputs.split(BATCH_SIZE * (8 if inputs.is_cuda else 1))
    predicted = torch.cat([network.layers(batch).argmax(dim=1) for batch in batches])
    return (predicted == labels).float().mean().item()


def compute_baseline_loss(network, inputs, labels, lam):
    return cross_entropy(network.layers(inputs), labels)


def train_run(run, splits, model, precision, use_compile):
    """Train `run`, a row of runs.csv. Return its test accuracy if it is final, or else None."""
    (inputs, labels), validation, test = splits
    device, epoch_count = inputs.device, int(run["epochs"])
    torch.manual_seed(int(run["seed"]))
    network = StockNetwork(model, scaled=model == "resnet18")
    network.to(device, memory_format=torch.channels_last)
    compute_loss = StockNetwork.forward if run["variant"] == "hcl" else compute_baseline_loss
    compute_loss = torch.compile(compute_loss) if use_compile else compute_loss
    lam = torch.tensor(float(run["lam"] or 0), device=device)  # a float would recompile
    lr, weight_decay = float(run["lr"]), float(run.get("weight_decay", 5e-4))
    parameters = list(network.parameters())
    optimizer = torch.optim.SGD(parameters, lr, 0.9, weight_decay=weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epoch_count)
    autocast = torch.autocast(device.type, torch.bfloat16, precision == "bfloat16")

    best_score, best_weights = -1, None
    for _ in range(epoch_count):
        network.train()
        # As many full batches as hcl_bench takes: a smaller last batch would recompile.
        order = torch.randperm(len(labels), device=device)
        for indices in torch.cat([order, order[: -len(order) % BATCH_SIZE]]).split(BATCH_SIZE):
            with autocast:
                loss = compute_loss(network, inputs[indices], labels[indices], lam)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 2, foreach=True)
            optimizer.step()
        schedule.step()
        with autocast:
            if (score := compute_accuracy(network, *validation)) > best_score:
                best_score, best_weights = score, deepcopy(network.state_dict())
    if run["stage"] != "final":
        return None
    network.load_state_dict(best_weights)
    with autocast:
        return compute_accuracy(network, *test)


def train_runs(rows, splits, model, precision="float32", use_compile=False):
    """Return `train_run`'s result by run id. A trial that is also a final run trains once."""
    runs = {row["run"]: row for row in sorted(rows, key=lambda row: row["stage"] == "final")}
    return {
        run_id: train_run(run, splits, model, precision, use_compile)
        for run_id, run in runs.items()
    }


def read_runs(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("runs_path", "data_path", "model", "device", "precision"):
        parser.add_argument(name)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    rows, splits = read_runs(options.runs_path), read_splits(options.data_path, options.device)
    print(train_runs(rows, splits, options.model, options.precision, options.compile))
