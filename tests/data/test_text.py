import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import make_setup, save_newsgroups

from hcl_bench.data.preprocessing import word2vec
from hcl_bench.data.preprocessing.posts import strip_post
from hcl_bench.data.preprocessing.word2vec import WordVectors
from hcl_bench.errors import UserError

NEWSGROUPS_OVERRIDES = ("dataset=20newsgroups", "model=mlp", "dataset.word2vec.dimensions=8")
FIT_SCRIPT = """
import sys
from pathlib import Path
from hcl_bench.cli.config import load_settings
from hcl_bench.data.preprocessing.word2vec import load_or_fit_word_vectors
posts = [f"alpha beta{'x' * (i % 50)} gamma{'y' * (i % 7)} " * 20 for i in range(300)]
settings = load_settings("dataset.word2vec.dimensions=8").dataset.word2vec
load_or_fit_word_vectors(posts, settings, Path(sys.argv[1]))
"""


def load_vocabulary(*overrides):
    return make_setup(*NEWSGROUPS_OVERRIDES, *overrides).workload.encoded[0].vectors.vocabulary


def test_word2vec_excludes_test_text_by_default():
    save_newsgroups()
    tokens = set(load_vocabulary())
    assert {"shared", "café"} <= tokens
    assert not {"leakword", "the"} & tokens
    assert "leakword" in load_vocabulary("dataset.word2vec.fit_on=all")
    assert "café" not in load_vocabulary("dataset.strip=[headers]")


def test_vectors_are_cached_by_settings_and_text(monkeypatch):
    save_newsgroups()
    first = load_vocabulary()
    load_vocabulary("dataset.word2vec.window=2")
    load_vocabulary("train_size=60")
    assert len(list(Path("data/word2vec").glob("*.npz"))) == 3
    monkeypatch.setattr(word2vec, "_fit_word2vec", None)
    assert load_vocabulary() == first


def test_missing_gensim_loads_cached_vectors_and_reports_install_command(monkeypatch):
    save_newsgroups()
    first = load_vocabulary()
    monkeypatch.setitem(sys.modules, "gensim.models", None)
    assert load_vocabulary() == first
    with pytest.raises(UserError, match=r"python -m hcl_bench\.install_gensim"):
        load_vocabulary("dataset.word2vec.window=2")


def test_cache_uses_output_dir_if_data_dir_is_read_only(monkeypatch):
    save_newsgroups()
    monkeypatch.setattr(os, "access", lambda path, mode, **_: Path(path).name != "data")
    assert "shared" in load_vocabulary()
    assert [path.parts[0] for path in Path().rglob("*.npz")] == ["outputs"]


def test_vectors_are_deterministic_across_processes():
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", FIT_SCRIPT, seed], env=environment, check=True)
    (first,), (second,) = (Path(seed).glob("*.npz") for seed in "12")
    assert np.array_equal(np.load(first)["vectors"], np.load(second)["vectors"])


def test_embed_returns_mean_word_vector_or_zeros():
    vectors = WordVectors("key", ["cat", "dog"], np.float32([[3, 0], [0, 6]]))
    embedded = vectors.embed(["Cat, cat and DOG!", "", "unknown words"])
    assert embedded.tolist() == [[2, 2], [0, 0], [0, 0]]


def test_paper_split_moves_two_fifths_of_test_posts():
    save_newsgroups(per_class=5)
    dataset = make_setup(*NEWSGROUPS_OVERRIDES, "dataset.split=paper").workload.dataset
    assert (len(dataset.train) + len(dataset.validation), len(dataset.test)) == (140, 60)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["headers"], "Ann writes:\n> old\nnew\n--\nBob\n-----\n"),
        (["footers"], "From: bob\n\nAnn writes:\n> old\nnew\n"),
        (["headers", "footers", "quotes"], "new\n"),
    ],
)
def test_strip_post_removes_requested_parts(parts, expected):
    assert strip_post("From: bob\n\nAnn writes:\n> old\nnew\n--\nBob\n-----\n", parts) == expected


def test_image_model_is_rejected_before_word2vec_is_fitted():
    save_newsgroups()
    with pytest.raises(UserError, match=r"model=lenet5 needs images.*use model=mlp"):
        make_setup("dataset=20newsgroups")
    assert not Path("data/word2vec").exists()
