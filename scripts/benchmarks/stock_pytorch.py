"""The training benchmark's reference: HCL as a researcher would write it with stock PyTorch."""

import os
from itertools import chain, islice, pairwise, repeat
from statistics import median

import torch
from measurement import time_call
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms

MLP_WIDTHS = (64, 128, 64, 32)


class AugmentedImages(Dataset):
    def __init__(self, samples):
        self.images, self.labels = samples.inputs, samples.labels
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize((0.5,) * 3, (0.25,) * 3),
            ]
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def build_lenet5_layers():
    return [
        nn.Sequential(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Conv2d(16, 120, 5), nn.ReLU(), nn.Flatten()),
        nn.Sequential(nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, 10),
    ]


def build_hinton_layers():
    def build_block(channels, *norm):
        pool = nn.MaxPool2d(3, 2, ceil_mode=True)
        return nn.Sequential(nn.Conv2d(channels, 64, 5, padding=2), nn.ReLU(), pool, *norm)

    norm = nn.LocalResponseNorm(9, alpha=1e-3, beta=0.75)
    return [
        build_block(3, norm),
        build_block(64, norm),
        build_block(64),
        nn.Sequential(nn.Flatten(), nn.Linear(1024, 10)),
    ]


def build_resnet18_layers():
    net = models.resnet18(num_classes=10)
    stem = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1, bias=False), net.bn1, net.relu)
    output = nn.Sequential(net.avgpool, nn.Flatten(), net.fc)
    return [stem, *net.layer1, *net.layer2, *net.layer3, *net.layer4, output]


def build_mlp_layers():
    layers = [nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in pairwise(MLP_WIDTHS)]
    return [*layers, nn.Linear(MLP_WIDTHS[-1], 10)]


LAYER_BUILDERS = {
    "mlp": build_mlp_layers,
    "lenet5": build_lenet5_layers,
    "hinton": build_hinton_layers,
    "resnet18": build_resnet18_layers,
}


class StockNetwork(nn.Module):
    """A backbone with linear heads, whose `forward` returns the HCL loss."""

    def __init__(self, model, scaled):
        super().__init__()
        self.scaled, self.layers = scaled, nn.Sequential(*LAYER_BUILDERS[model]())
        self.heads = nn.ModuleList()
        features = torch.zeros(2, MLP_WIDTHS[0]) if model == "mlp" else torch.zeros(2, 3, 32, 32)
        for layer in self.layers[:-2]:
            features = layer(features)
            self.heads.append(nn.Linear(features[0].numel(), 10))

    def forward(self, features, labels, lam=0.1):
        loss = 0
        for depth, layer in enumerate(self.layers):
            features = layer(features)
            if depth < len(self.heads):
                head_input = features.flatten(1)
                if self.scaled:
                    head_input = head_input * (4 / head_input.shape[1] ** 0.5)
                loss = loss + lam * cross_entropy(self.heads[depth](head_input), labels)
        return loss + cross_entropy(features, labels)


class StockTrainer:
    def __init__(self, setup, batch_size):
        self.device, self.batch_size = setup.workload.hardware.device, batch_size
        self.dataset = AugmentedImages(setup.workload.dataset.train)
        scaled = setup.workload.settings.heads.kind == "scaled"
        self.network = StockNetwork(setup.workload.settings.model.name, scaled).to(self.device)
        self.optimizer = torch.optim.SGD(self.network.parameters(), 1e-3, 0.9, weight_decay=5e-4)
        torch.backends.cudnn.benchmark = True

    def select_worker_count(self, step_count):
        """Time several DataLoader worker counts on `step_count` steps, and keep the fastest."""
        cores, timings = os.cpu_count(), {}
        for worker_count in sorted({cores // 2, cores - 1, cores} | ({0} if cores <= 4 else set())):
            self._create_loader(worker_count)
            self.train(min(step_count, 10))
            timings[worker_count] = median(
                time_call(lambda: self.train(step_count)) for _ in range(3)
            )
        self._create_loader(min(timings, key=timings.get))

    def _create_loader(self, worker_count):
        options = {"pin_memory": self.device.type == "cuda", "persistent_workers": worker_count > 0}
        loader = DataLoader(
            self.dataset,
            self.batch_size,
            shuffle=True,
            num_workers=worker_count,
            drop_last=True,
            **options,
        )
        self.worker_count, self.batches = worker_count, chain.from_iterable(repeat(loader))

    def train(self, step_count):
        for batch in islice(self.batches, step_count):
            loss = self.network(*(part.to(self.device, non_blocking=True) for part in batch))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
