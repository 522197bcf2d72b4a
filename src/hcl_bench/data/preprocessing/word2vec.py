"""Embedding texts as the mean of their Word2Vec word vectors."""

import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np
import regex
from filelock import FileLock

from hcl_bench.console import create_progress_bar, log_message
from hcl_bench.errors import UserError
from hcl_bench.files import atomic_write, compute_digest
from hcl_bench.settings.schema import Word2VecSettings

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
LETTER = r"\p{L}\p{Nl}\p{No}"
# A token is two or more letters with their marks, or one letter of a script without spaces.
TOKEN_PATTERN = (
    rf"(?V1)[[{UNSPACED}]&&\p{{L}}]\p{{M}}*"
    rf"|[[{LETTER}]--[{UNSPACED}]][[{LETTER}\p{{M}}]--[{UNSPACED}]]+"
)
FORMAT1_TOKEN_PATTERN = f"[{LETTER}]{{2,}}"  # for stored vectors without a pattern
ASCII_TOKEN = re.compile("[a-z]{2,}")  # equals both patterns on ASCII text, and is much faster
NEEDS_UNICODE_RULES = regex.compile(rf"[{UNSPACED}\p{{M}}]")
MAX_SENTENCE_LENGTH = 10_000  # gensim silently truncates longer sentences


def tokenize(text: str, pattern: str = TOKEN_PATTERN) -> list[str]:
    if text.isascii():
        return ASCII_TOKEN.findall(text.lower())
    return regex.findall(pattern, unicodedata.normalize("NFC", text).lower())


@dataclass(frozen=True)
class WordVectors:
    key: str
    vocabulary: list[str]
    vectors: np.ndarray  # (words, dimensions)
    pattern: str = TOKEN_PATTERN

    def embed(self, texts: Iterable[str]) -> np.ndarray:
        """Return each text's mean word vector, or zeros if no word is in the vocabulary.

        The vocabulary never contains stop words.
        """
        from sklearn.feature_extraction.text import CountVectorizer

        analyzer = partial(tokenize, pattern=self.pattern)
        vectorizer = CountVectorizer(analyzer=analyzer, vocabulary=self.vocabulary)
        counts = vectorizer.transform(texts).astype(np.float32)  # sparse (texts, words)
        return (counts @ self.vectors) / np.maximum(np.asarray(counts.sum(axis=1)), 1)

    def save(self, directory: Path) -> None:
        vocabulary = np.array(" ".join(self.vocabulary))
        with atomic_write(directory / f"{self.key}.npz") as file:
            np.savez(file, vocabulary=vocabulary, vectors=self.vectors, pattern=self.pattern)

    @classmethod
    def load(cls, directory: Path, key: str) -> Self:
        path = directory / f"{key}.npz"
        try:
            with path.open("rb") as file, np.load(file) as stored:
                pattern = str(stored.get("pattern", FORMAT1_TOKEN_PATTERN))
                return cls(key, stored["vocabulary"].item().split(" "), stored["vectors"], pattern)
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
            raise UserError(f"the word vectors in {path} are missing or corrupt") from error


def load_or_fit_word_vectors(
    texts: list[str], settings: Word2VecSettings, cache_directory: Path
) -> WordVectors:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    documents = [
        [word for word in tokenize(text) if word not in ENGLISH_STOP_WORDS] for text in texts
    ]
    key = compute_digest([asdict(settings), documents])
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_directory / f".{key}.lock"):
        if (cache_directory / f"{key}.npz").exists():
            try:
                return replace(WordVectors.load(cache_directory, key), pattern=TOKEN_PATTERN)
            except UserError as error:
                log_message(f"Warning: {error}, so they are fitted again")
        log_message(
            f"Fitting Word2Vec on {len(documents):,} texts, once; it is cached in {cache_directory}"
        )
        vectors = WordVectors(key, *_fit_word2vec(documents, settings))
        vectors.save(cache_directory)
        return vectors


class _Corpus:
    """An iterable of sentences that shows a progress bar for each of gensim's passes."""

    def __init__(self, sentences: list[list[str]], passes: int) -> None:
        self.sentences, self.passes, self.pass_numbers = sentences, passes, count(1)

    def __iter__(self) -> Iterator[list[str]]:
        title = f"Word2Vec pass {next(self.pass_numbers)}/{self.passes}"
        yield from create_progress_bar(self.sentences, desc=title, unit="text")


def _fit_word2vec(
    documents: list[list[str]], settings: Word2VecSettings
) -> tuple[list[str], np.ndarray]:
    try:
        from gensim.models import Word2Vec
    except ModuleNotFoundError as error:
        raise UserError("text needs gensim: run python -m hcl_bench.install_gensim") from error

    sentences = [
        tokens[start : start + MAX_SENTENCE_LENGTH]
        for tokens in documents
        for start in range(0, len(tokens), MAX_SENTENCE_LENGTH)
    ]
    # Texts are sorted by class, and without shuffling the last classes would dominate.
    sentences = [sentences[i] for i in np.random.default_rng(0).permutation(len(sentences))]
    model = Word2Vec(
        vector_size=settings.dimensions,
        sg=int(settings.skip_gram),
        window=settings.window,
        min_count=settings.min_count,
        seed=0,
        workers=1,  # multiple workers make the vectors nondeterministic
    )
    model.build_vocab(sentences)
    if not model.wv.index_to_key:
        raise UserError(
            f"no word occurs dataset.word2vec.min_count={settings.min_count} times in the "
            "training text: lower it, or add text"
        )
    corpus = _Corpus(sentences, settings.passes)
    model.train(corpus, total_examples=len(sentences), epochs=settings.passes)
    return list(model.wv.index_to_key), model.wv.vectors
