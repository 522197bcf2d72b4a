"""Reading the raw posts of 20 Newsgroups."""

from pathlib import Path

import numpy as np

from hcl_bench.data.readers.directory_layout import walk_files
from hcl_bench.data.readers.download import RemoteFile, fetch_directories
from hcl_bench.data.samples import Source, to_text_array
from hcl_bench.data.splitting import hold_out
from hcl_bench.settings.schema import DatasetSettings

ARCHIVE = RemoteFile(
    "20news-bydate.tar.gz",
    "sha256:8f1b2514ca22a5ade8fbb9cfa5727df95fa587f4c87b786e15c759fa66d95610",
    ["https://ndownloader.figshare.com/files/5975967"],
)
# Tushar's 14,314 / 4,532 is the by-date split with 3,000 of its 7,532 test posts moved.
MOVED_FRACTION = 3000 / 7532


def read_newsgroups(settings: DatasetSettings, data_dir: Path) -> Source:
    root = data_dir / "20newsgroups"
    directories = [root / "20news-bydate-train", root / "20news-bydate-test"]
    fetch_directories(ARCHIVE, directories, settings.mirror)
    paths = [list(walk_files(directory)) for directory in directories]
    class_names = sorted({path.parent.name for split in paths for path in split})
    posts, test_posts = (to_text_array(p.read_text("latin-1") for p in split) for split in paths)
    labels, test_labels = (np.searchsorted(class_names, [p.parent.name for p in x]) for x in paths)
    if settings.split == "paper":
        rows = np.arange(len(test_labels))
        remaining, moved = hold_out(rows, test_labels, rows, MOVED_FRACTION, settings.split_seed)
        posts, labels = np.append(posts, test_posts[moved]), np.append(labels, test_labels[moved])
        test_posts, test_labels = test_posts[remaining], test_labels[remaining]
    return Source.from_splits(class_names, train=(posts, labels), test=(test_posts, test_labels))
