"""Time and memory of loading a custom data set."""

from functools import partial

import numpy as np
import torch
from measurement import format_time_and_memory, time_interleaved, to_table
from PIL import Image

from hcl_bench.cli.config import load_settings
from hcl_bench.data.dataset import load_dataset


def benchmark_photos(options, directory):
    """Time loading a directory of 12-megapixel JPEGs at 32 pixels."""
    rng = np.random.default_rng(0)
    scene = Image.fromarray(rng.integers(256, size=(300, 400, 3), dtype=np.uint8))
    pixels = np.asarray(scene.resize((4000, 3000))) + rng.normal(0, 2, (3000, 4000, 1))
    paths = [directory / "photos" / "ab"[index % 2] / f"{index}.jpg" for index in range(40)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels + index).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    workloads = {
        "loader": _create_loading_workload(directory / "photos"),
        "full": lambda: [Image.open(path).convert("RGB").resize((32, 32)) for path in paths],
    }
    seconds = time_interleaved(workloads, round_count=2)
    megabytes, milliseconds = paths[0].stat().st_size / 1e6, 1000 * seconds["loader"] / len(paths)
    return to_table(
        {
            f"one of {megabytes:.1f} MB": f"{milliseconds:.0f} ms",
            "against decoding at full size": f"{seconds['full'] / seconds['loader']:.1f}×",
        }
    )


def benchmark_reading(options, directory):
    """Time loading and splitting 32 × 32 color images, at a typical count and at ten times that."""
    images = np.random.default_rng(0).integers(256, size=(300_000, 32, 32, 3), dtype=np.uint8)
    measurements = {}
    for count, suffix in ((3000, ""), (30_000, ""), (30_000, ".npz"), (300_000, ".npz")):
        path = directory / f"{count}{suffix}"
        if suffix:
            np.savez(path, x=images[:count], y=np.arange(count) % 10)
        else:
            _save_png_files(path, images[:count])
        file_format = "an .npz" if suffix else "PNG files"
        name = f"{count:,} in {file_format}, {images[:count].nbytes / 1e9:.2f} GB"
        workload = _create_loading_workload(path)
        measurements[name] = format_time_and_memory(workload, torch.device("cpu"))
    return to_table(measurements)


def _create_loading_workload(path):
    return partial(load_dataset, load_settings("dataset=custom", f"dataset.path='{path}'"))


def _save_png_files(directory, images):
    for index, image in enumerate(images):
        class_directory = directory / str(index % 10)
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index}.png")
