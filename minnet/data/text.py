"""Text and other sequences of tokens, cut into windows whose targets are the next tokens."""

import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from minnet.advice import advice
from minnet.data import decoding
from minnet.data.dataset import MAX_TOKENS, Array, ClassCounts, Dataset, Indices, digest
from minnet.data.hub import on_this_machine
from minnet.data.schema import Schema
from minnet.data.source import Source
from minnet.data.subset import Subset, whole_of
from minnet.errors import DataError, UsageError, require
from minnet.notices import announce, counted, listing

TOKEN = np.dtype(np.int64)  # as the engine has them: what NumPy indexes by without a copy


@dataclass(frozen=True)
class Vocabulary:
    """Translates text by its sorted `characters`, or by the JSON of a `tokenizer`."""

    characters: str = ""
    tokenizer: str = ""

    @staticmethod
    def of(details: dict[str, Any]) -> "Vocabulary | None":
        match details.get("vocabulary"):
            case None:
                return None
            case {"characters": str(characters), "tokenizer": str(tokenizer)}:
                return Vocabulary(characters, tokenizer)
        raise DataError("the model's record of its vocabulary is damaged")

    @cached_property
    def _compiled(self) -> Any:
        library = require("tokenizers", "text", "a tokenizer")
        try:
            return library.Tokenizer.from_str(self.tokenizer).compile()
        except ValueError as error:
            raise DataError(f"this is no tokenizer.json: {error!s:.300}") from error

    @property
    def size(self) -> int:
        return len(self.characters) or max(self._compiled.get_vocab().values()) + 1

    def encode(self, text: str) -> Array:
        if self.tokenizer:
            whole = {"add_special_tokens": False, "padding": None, "truncation": None}
            return np.array(self._compiled.encode(text, **whole).ids, np.int32)
        if unknown := sorted(set(text).difference(self.characters)):
            raise DataError(
                f"this text has {counted(len(unknown), 'character')} outside the model's "
                f"vocabulary: {listing(unknown)}"
            )
        numbered = text.translate({ord(one): at for at, one in enumerate(self.characters)})
        return np.frombuffer(numbered.encode("utf-32-le", "surrogatepass"), "<i4")

    def continuation(self, prompt: Array, tokens: Array) -> str:
        """The text that tokens add to a prompt. Alone, they might lose their first space."""
        if not self.tokenizer:
            return "".join(self.characters[token] for token in tokens)
        before, whole = (
            str(self._compiled.decode(ids, skip_special_tokens=False))
            for ids in (prompt.tolist(), prompt.tolist() + tokens.tolist())
        )
        return whole[len(before) :]


class Sequences(Dataset):
    """Rows of tokens x, each with the row y of those that follow. Both are (samples, length)."""

    input_dtype, slow, of_tokens = TOKEN, False, True

    def __init__(
        self, x: Array, y: Array | None, size: int, vocabulary: Vocabulary | None = None
    ) -> None:
        self.x, self.y, self.vocabulary, self.classes = x, y, vocabulary, list(range(size))
        self.input_shape, self.target_shape = x.shape[1:], None if y is None else y.shape[1:]

    def __len__(self) -> int:
        return len(self.x)

    def sample(self, index: int) -> tuple[Array, Any]:
        return self.x[index], None if self.y is None else self.y[index]

    def time_order(self) -> Array:
        return np.arange(len(self))

    def class_counts(self, indices: Indices | None = None) -> ClassCounts:
        counts = np.zeros(len(self.classes or ()), np.int64)
        for index in range(len(self)) if indices is None else indices:
            np.add.at(counts, self.target(index), 1)
        return ClassCounts(counts, np.full_like(counts, counts.sum()))

    def details(self) -> dict[str, Any]:
        return {"vocabulary": asdict(self.vocabulary)} if self.vocabulary else {}

    def fingerprint(self) -> str:
        rows = (row.astype("<i4").tobytes() for sample in self for row in sample if row is not None)
        return digest(self.input_shape, len(self.classes or ()), self.details(), rows)


def sequences(tokens: Any, length: int, vocabulary: int | None = None) -> Sequences:
    """A 1-D array of integers, cut into windows of `length` whose targets are the next tokens.

    `vocabulary` is the number of different tokens: by default, one more than the largest. A memory
    map is not copied. A fraction for validation is taken from the end.
    """
    for name, value in {"length": length, "vocabulary": vocabulary}.items():
        counts = isinstance(value, int | np.integer) and not isinstance(value, bool) and value > 0
        if not counts and (name, value) != ("vocabulary", None):
            raise UsageError(f"{name} must be a whole number from 1 up, not {value!r}")
    tokens = checked_tokens(tokens, 1, vocabulary or MAX_TOKENS)
    if len(tokens) <= length:
        raise DataError(
            f"there are only {counted(len(tokens), 'token')}, and one window needs {length + 1:,}: "
            f"its {length:,}, and the next. Give more text, or a smaller " + advice("length") + "."
        )
    size = int(vocabulary or int(tokens.max()) + 1)
    if size > MAX_TOKENS:
        raise UsageError(f"a vocabulary has at most {MAX_TOKENS:,} tokens, not {size:,}")
    end = (len(tokens) - 1) // length * length
    return Sequences(
        tokens[:end].reshape(-1, length), tokens[1 : end + 1].reshape(-1, length), size
    )


def read_text(path: Any, length: int = 128, tokenizer: Any = None) -> Sequences:
    """A text file as `sequences`: of its characters, or of the tokens that `tokenizer` gives.

    That is the path of a tokenizer.json, or a name such as "hf:distilbert/distilgpt2". A model
    keeps the vocabulary, and reads any later text by it.
    """
    text, vocabulary = _contents(path), None
    if tokenizer is not None:
        vocabulary = Vocabulary(tokenizer=_contents(on_this_machine(tokenizer, "tokenizer.json")))
    vocabulary = vocabulary or Vocabulary("".join(sorted(set(text))))
    data = _from_text(text, length, vocabulary)
    data.name = os.fspath(path)
    each, size = counted(length, "token" if tokenizer else "character"), vocabulary.size
    announce(f"{path}: {counted(len(data), 'window')} of {each}; a vocabulary of {size:,}.")
    return data


def _contents(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(os.path.expanduser(path)):
        raise DataError(f"there is no file {path!r:.200}")
    if not (text := decoding.read_text(Path(path).expanduser())):
        raise DataError(f"{path} is empty")
    return text


def _from_text(text: str, length: int, vocabulary: Vocabulary) -> Sequences:
    data = sequences(vocabulary.encode(text), length, vocabulary.size)
    data.vocabulary = vocabulary
    return data


def checked_tokens(given: Any, axes: int, size: int) -> Array:
    """As an array with so many axes, of a vocabulary of that `size`."""
    try:
        tokens = np.asarray(given)
    except ValueError:
        raise DataError("these sequences of tokens differ in length") from None
    if tokens.ndim != axes or (tokens.size and tokens.dtype.kind not in "iu"):
        raise DataError(
            f"tokens must be integers of shape {'(samples, length)' if axes == 2 else '(length,)'}"
            f", not {tokens.dtype} of shape {tokens.shape}"
        )
    for token in (int(tokens.min()), int(tokens.max())) if tokens.size else ():
        if not 0 <= token < size:
            raise DataError(f"the token {token} is outside the vocabulary, from 0 to {size - 1:,}")
    return tokens


def token_source(schema: Schema, data: Any, targets: bool) -> Source:
    """For a language model: sequences, a text file, an array of tokens, or a pair of those."""
    own, (length,), size = Vocabulary.of(schema.details), schema.input_shape, schema.outputs
    if own and isinstance(data, str | os.PathLike):
        data = _from_text(_contents(data), length, own)
    if not isinstance(data, Dataset):
        pair = isinstance(data, tuple | list) and len(data) == 2 and np.ndim(data[0]) == 2
        x, y = (checked_tokens(one, 2, size) for one in (data if pair else (data, data)))
        if (targets and not pair) or x.shape != y.shape or not x.size:
            raise DataError("give minnet.sequences(tokens, length), or (x, y) of one shape")
        data = Sequences(x, y if pair else None, size, own)
    whole, indices = whole_of(data)
    if not isinstance(whole, Sequences):
        raise DataError(f"this model was trained on sequences of tokens, and not on {data!r}")
    if own and whole.vocabulary not in (own, None):
        whole = _translated(whole, own)
        data = whole if indices is None else Subset(whole, indices)
    if len(whole.classes or ()) > size:
        for tokens in (whole.x, whole.y):
            checked_tokens(whole.x if tokens is None else tokens, 2, size)
    if data.input_shape[0] > length:
        raise DataError(
            f"these sequences have {data.input_shape[0]:,} tokens, and the model's length is "
            f"{length:,}. Cut them into shorter ones."
        )
    return Source(schema, data, schema.inputs, None, targets, None, 0)


def _translated(data: Sequences, own: Vocabulary) -> Sequences:
    """Another text numbers its characters in another way."""
    assert data.vocabulary
    if own.tokenizer or data.vocabulary.tokenizer:
        raise DataError(
            "this text was read with another vocabulary than the model's. Give it the same "
            + advice("tokenizer")
            + " as the training text had."
        )
    numbers = own.encode(data.vocabulary.characters)
    return Sequences(numbers[data.x], None if data.y is None else numbers[data.y], own.size, own)
