"""`Tokenize`: the step that turns text into token ids."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from stoker.data.chunk import WHOLE, Chunk
from stoker.data.output.memory import BatchMemory
from stoker.data.plan.epochs import sources_with_set_epoch
from stoker.data.sequences.fields import value_in
from stoker.data.sequences.scan import steps_for
from stoker.data.sequences.token_cache import TokenCache
from stoker.data.source import Source
from stoker.data.spec.recipe import Batch, Filter, Map, Operator, Recipe, SampleStep, is_random
from stoker.data.spec.steps import StreamStep
from stoker.errors import UsageError
from stoker.text.encoding import Encoding


class Tokenize(Operator):
    """Add the token ids of a field of text to each sample, as `input_ids`. It needs the extra `text`.

    Where the data has a length and no earlier step is random, all of it is tokenised once and kept in the cache folder.
    Nothing is truncated or padded, whatever the tokenizer is set to do.

    Args:
        tokenizer: A fast Hugging Face tokenizer, its name on the Hub, or its `tokenizer.json` or the folder of that.
        field: The field of text. A sample that is itself text gets this field.
        eos: The token to append to each document, or its id.
        special_tokens: Whether the tokenizer adds its own, such as a start token. A text that begins with the start
            token is not given a second.
        output: The field that gets the ids.
        cache: Whether to keep the tokens.
    """

    def __init__(
        self,
        tokenizer: Any,
        field: str = "text",
        eos: int | str | None = None,
        *,
        special_tokens: bool = True,
        output: str = "input_ids",
        cache: bool = True,
    ) -> None:
        if not (isinstance(field, str) and isinstance(output, str)):
            raise UsageError(f"field and output each take the name of one field, not {field!r} and {output!r}.")
        self._encoding, self._output = Encoding(tokenizer, field, eos, bool(special_tokens)), output
        self._draws, self._ends_documents = self._encoding.is_random, self._encoding.ends_documents
        self._is_cached = bool(cache) and not self._draws
        self._token_caches: tuple[TokenCache, ...] = ()
        # A stage knows only its chunk's source, so one that comes by two ways is tokenised as it is read.
        self._only_way: tuple[TokenCache, ...] = ()

    def __repr__(self) -> str:
        return f"Tokenize(field={self._encoding.field!r}, eos={self._encoding.eos!r})"

    def _identity(self) -> Any:
        return self._encoding.identity, self._output

    def _changes(self, name: Any) -> bool:
        return bool(name == self._output)

    def _after(self, recipe: Recipe) -> Self:
        if recipe.has(Batch) or recipe.has_packed:
            raise UsageError("Tokenize takes single documents, and batches them itself. Put it before batch and pack.")
        placed, caches = copy.copy(self), list[TokenCache]()
        for source, steps in recipe.paths() if self._is_cached and not recipe.has(StreamStep) else ():
            before = [step for step in steps if isinstance(step, SampleStep)]
            if isinstance(source, Source) and not self._may_vary(source, before):
                caches.append(TokenCache(source, before, self._encoding))
        ways = Counter(id(source) for source, _ in recipe.paths())
        placed._token_caches = tuple(caches)
        placed._only_way = tuple(each for each in caches if ways[id(each.source)] == 1)
        placed._needs_indices = any(not each.follows_filter for each in caches)
        return placed

    def _may_vary(self, source: Source, steps: list[SampleStep]) -> bool:
        functions = [each.function for each in steps_for(self._encoding.field, steps) if isinstance(each, Map | Filter)]
        return bool(sources_with_set_epoch(Recipe(source))) or any(
            is_random(function) or getattr(function, "_draws", False) for function in functions
        )

    @staticmethod
    def _fuse(chain: Any) -> "_Tokenising":
        return _Tokenising([step for step, _ in chain])

    def _ids_of(self, chunk: Chunk) -> list[Any]:
        """Return each sample's ids, from the cache if it has them. A sample without text is dropped."""
        cache = next((each for each in self._only_way if each.source is chunk.source), None)
        if cache is not None and (kept := cache.documents(chunk.indices)) is not None:
            chunk.clock.lap("read tokens", len(chunk))
            return kept
        encoding = self._encoding
        texts = chunk.each("Tokenize", lambda i: encoding.text_of(value_in(chunk, i, encoding.field)))
        chunk.sweep()
        ids = list(encoding.encode([text for text in texts if text is not None], np.int64))
        chunk.clock.lap("tokenize", len(chunk))
        return ids


class _Tokenising:
    """The stage of one or more `Tokenize` steps. It leaves other fields unread, so operators after it still fuse."""

    def __init__(self, steps: list[Tokenize]) -> None:
        self._steps = steps

    def chunk_size(self, columns: Mapping[str, Any]) -> int:
        return Encoding.at_once

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        if WHOLE in chunk.table:
            chunk.load_fields()
        if chunk.samples is not None:
            field = self._steps[0]._encoding.field
            chunk.samples = [each if isinstance(each, Mapping) else {field: each} for each in chunk.samples]
        for step in self._steps:
            if len(chunk):
                chunk.set_field(step._output, step._ids_of(chunk))
