"""A Hugging Face tokenizer as the cache of tokens needs it: fixed, named by its content, and losing nothing."""

import hashlib
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.data.sequences.fields import value_of
from stoker.data.sequences.scan import Reading
from stoker.data.sequences.shards import Shard
from stoker.data.spec.arguments import whole_number
from stoker.errors import DataError, MissingExtraError, UsageError

_CODES = {2: "H", 4: "I", 8: "q"}
_CHARACTERS_AT_ONCE = 2 << 20  # the tokenizer holds about a hundred bytes for each token of a call


def _own_copy(tokenizer: Any) -> Any:
    """Return a `tokenizers.Tokenizer` that nobody else can change."""
    try:
        from tokenizers import Tokenizer
    except ModuleNotFoundError as error:
        raise MissingExtraError.of("Tokenising", "Hugging Face's tokenizers", "text") from error
    if isinstance(tokenizer, str | os.PathLike):
        name = os.path.expanduser(os.fsdecode(tokenizer))
        path = os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name
        try:
            is_file = os.path.exists(name) or name.endswith(".json") or os.path.isabs(name)
            return Tokenizer.from_file(path) if is_file else Tokenizer.from_pretrained(name)
        except Exception as error:  # the library raises no narrower type
            raise UsageError(
                f"Cannot load the tokenizer {name!r}: {str(error).strip().splitlines()[0]}. Give a tokenizer.json, "
                "its folder, the name of a model on the Hugging Face Hub that has one, or the tokenizer itself."
            ) from error
    backend = getattr(tokenizer, "backend_tokenizer", None) or getattr(tokenizer, "_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        raise UsageError(
            f"Tokenize takes a fast Hugging Face tokenizer or its name, not a {type(tokenizer).__name__}. "
            'With any other, make "input_ids" in a map of your own.'
        )
    own = Tokenizer.from_str(backend.to_str())
    own.encode_special_tokens = getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)
    return own


def _added_before(tokenizer: Any) -> int:
    """Return how many special tokens it puts before a text."""
    owners = tokenizer.encode(" ".join(filter(None, map(tokenizer.id_to_token, range(8))))).sequence_ids
    return int(owners.index(0)) if 0 in owners else 0


class Encoding(Reading):
    """Turns one field of text into token ids."""

    title, at_once = "Tokenising", 256

    def __init__(self, tokenizer: Any, field: str, eos: int | str | None, special_tokens: bool) -> None:
        self._tokenizer = own = _own_copy(tokenizer)
        own.no_truncation()  # some files ask for both, and would lose or invent tokens
        own.no_padding()
        self.field, self._adds_special = field, special_tokens
        self.eos = (
            own.token_to_id(eos) if isinstance(eos, str) else None if eos is None else whole_number("eos", eos, 0)
        )
        if self.eos is None and eos is not None:
            raise UsageError(f"The tokenizer has no token {eos!r}. Give eos= its end token, or that token's id.")
        self.is_random = bool(getattr(own.model, "dropout", None) or getattr(own.model, "alpha", None))
        marked = own.encode("", add_special_tokens=special_tokens)
        before = _added_before(own) if marked.ids else 0
        self._start = marked.ids[0] if before == 1 else None
        self.ends_documents = self.eos is not None or len(marked.ids) > before
        largest = max([*own.get_vocab(with_added_tokens=True).values(), *marked.ids, self.eos or 0])
        if largest >= 2**32:
            raise UsageError(f"eos must be below 2**32, not {eos!r}.")
        self.token_bytes = 2 if largest < 2**16 else 4
        self._splits_special = own.encode_special_tokens
        content = hashlib.sha256(own.to_str().encode()).hexdigest()
        self.identity = "tokens", content, self._splits_special, [field.encode()], self.eos, special_tokens

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._tokenizer.encode_special_tokens = self._splits_special  # which its own pickle leaves out

    def text_of(self, value: Any) -> str:
        """Return a field's value as text, or raise DataError."""
        try:
            if isinstance(value, bytes):
                return value.decode()
            if isinstance(value, str):
                if not value.isascii():
                    value.encode()  # half of a surrogate pair, as JSON allows, would fail the whole batch
                return value
        except UnicodeError as error:
            raise DataError(f"its {self.field!r} is not valid Unicode: {error}. Mend it in a map.") from None
        raise DataError(f"its {self.field!r} is {value!r:.40}, where text belongs. Mend it in a map, or check field=.")

    def encode(self, texts: Sequence[str], dtype: Any) -> Iterator[NDArray[Any]]:
        """Yield each text's ids. The tokenizer works on many at once, on all cores and without the GIL."""
        first = 0
        while first < len(texts):
            stop, size = first, 0
            while stop < len(texts) and size < _CHARACTERS_AT_ONCE:
                stop, size = stop + 1, size + len(texts[stop])
            for encoded in self._tokenizer.encode_batch_fast(texts[first:stop], add_special_tokens=self._adds_special):
                ids = encoded.ids
                if ids[:2] == [self._start, self._start]:  # a chat template has put it there already
                    del ids[0]
                if self.eos is not None:
                    ids.append(self.eos)
                array = np.empty(len(ids), dtype)
                struct.pack_into(f"<{len(ids)}{_CODES[array.itemsize]}", array.data, 0, *ids)  # twice as fast as NumPy
                yield array
            first = stop

    def take(self, sample: Any) -> Any:
        if isinstance(sample, str | bytes):
            return self.text_of(sample), ()
        return self.text_of(value_of(sample, self.field)), sample.keys() if isinstance(sample, Mapping) else ()

    def digest(self, taken: list[Any], bad: list[int]) -> Shard:
        dtype = np.dtype(f"<u{self.token_bytes}")
        encoded = self.encode([each[0] for each in taken if each], dtype)
        tokens = [next(encoded) if each else np.zeros(int(slot in bad), dtype) for slot, each in enumerate(taken)]
        names = {name for each in taken if each for name in each[1]} - {self.field}
        return Shard(np.array([list(map(len, tokens))], np.int32), tokens, fields={str(n): [0, "", []] for n in names})
