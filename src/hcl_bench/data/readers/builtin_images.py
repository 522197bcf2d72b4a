"""Built-in image data sets, read from a torchvision root, an offline .npz or a download."""

import gzip
import pickle
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from hcl_bench.data.readers.download import RemoteFile, fetch_directories, fetch_file
from hcl_bench.data.readers.npz import read_npz
from hcl_bench.data.samples import Source
from hcl_bench.errors import UserError, summarize_error

DIGITS = [str(digit) for digit in range(10)]
CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


def read_digits() -> Source:
    # Read scikit-learn's data file directly, because importing the library takes a second.
    sklearn_directory = Path(str(find_spec("sklearn").origin)).parent  # type: ignore[union-attr]
    table = np.loadtxt(sklearn_directory / "datasets/data/digits.csv.gz", delimiter=",")
    images = (table[:, :-1].reshape(-1, 8, 8, 1) * (255 / 16)).round().astype(np.uint8)
    return Source.from_splits(DIGITS, train=(images, table[:, -1]))


def read_mnist_like(name: str, data_dir: Path, mirror: str | None) -> Source:
    from torchvision.datasets import MNIST, FashionMNIST

    dataset_class = MNIST if name == "mnist" else FashionMNIST
    class_names = DIGITS if name == "mnist" else list(dataset_class.classes)
    raw_directory = data_dir / dataset_class.__name__ / "raw"
    files = [
        RemoteFile(file, f"md5:{md5}", [base_url + file for base_url in dataset_class.mirrors])
        for file, md5 in dataset_class.resources
    ]
    raw_paths = [raw_directory / Path(file.name).stem for file in files]
    is_downloaded = all(path.exists() or path.with_suffix(".gz").exists() for path in raw_paths)
    if not is_downloaded and (npz_path := data_dir / f"{name}.npz").exists():
        return read_npz(npz_path, class_names=class_names)

    train_x, train_y, test_x, test_y = (
        _read_idx(path if path.exists() else fetch_file(file, raw_directory, mirror))
        for file, path in zip(files, raw_paths, strict=True)
    )
    train, test = (train_x[..., None], train_y), (test_x[..., None], test_y)
    return Source.from_splits(class_names, train=train, test=test)


def read_cifar(name: str, data_dir: Path, mirror: str | None) -> Source:
    from torchvision.datasets import CIFAR10, CIFAR100

    dataset_class = CIFAR10 if name == "cifar10" else CIFAR100
    directory = data_dir / dataset_class.base_folder
    if not directory.is_dir() and (npz_path := data_dir / f"{name}.npz").exists():
        names = CIFAR10_CLASSES.split() if name == "cifar10" else None
        return read_npz(npz_path, class_names=names)
    checksum, urls = f"md5:{dataset_class.tgz_md5}", [dataset_class.url]
    fetch_directories(RemoteFile(dataset_class.filename, checksum, urls), [directory], mirror)

    def read_split(files: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
        batches = [_read_pickle(directory / file) for file, _md5 in files]
        planes = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
        labels = np.concatenate([batch.get("labels") or batch["fine_labels"] for batch in batches])
        return np.stack(list(planes.swapaxes(0, 1)), axis=-1), labels

    metadata = _read_pickle(directory / dataset_class.meta["filename"])
    train, test = map(read_split, (dataset_class.train_list, dataset_class.test_list))
    return Source.from_splits(metadata[dataset_class.meta["key"]], train=train, test=test)


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        dimensions = content[3]
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4).tolist()
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape).copy()
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise _create_corruption_error(path, path, error) from error


class _ArrayUnpickler(pickle.Unpickler):
    """Unpickles CIFAR batches, allowing only NumPy arrays so that no other code can run."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        raise pickle.UnpicklingError(f"forbidden global {module}.{name}")


def _read_pickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise _create_corruption_error(path, path.parent, error) from error


def _create_corruption_error(path: Path, to_delete: Path, error: Exception) -> UserError:
    return UserError(
        f"{path} is corrupt ({summarize_error(error)}): delete {to_delete} to download it again"
    )
