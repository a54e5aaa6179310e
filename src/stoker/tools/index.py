"""Builds a dataset's indexes ahead of time: where its records lie, and the seek points of its JPEGs."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stoker.conventions import IMAGE
from stoker.data.chunk import Chunk, Rows
from stoker.data.dataset import Dataset
from stoker.data.loader import Loader
from stoker.data.output.memory import BatchMemory
from stoker.data.sequences.token_cache import token_caches
from stoker.data.source import Source
from stoker.data.spec.recipe import Standalone
from stoker.errors import StorageError, UsageError
from stoker.formats.images.encoded import EncodedImages
from stoker.host.progress import progress
from stoker.kernels.jpeg.seek import has_record
from stoker.sources.opening import find, open_split, splits_of
from stoker.sources.options import Options
from stoker.sources.parquet.rows import TableRows
from stoker.sources.text.source import Documents
from stoker.storage.seek_index import is_switched_on
from stoker.text import Tokenize
from stoker.vision.files import FileImages
from stoker.vision.images import seek_index_of

_AT_ONCE = 64


@dataclass(frozen=True)
class IndexTotals:
    """How many of a split's samples the seek index serves, their images' size, and the index's files."""

    samples: int
    served: int  # by the seek index
    image_bytes: int
    paths: list[Path]
    files: int = 0  # of text or rows, which have no seek index


class _IndexImages(Standalone):
    """A step that indexes each sample's JPEG, and leaves only its size and whether the index serves it."""

    def __call__(self, chunk: Chunk, batch: BatchMemory | None) -> None:
        column, indices = chunk.table.get(IMAGE, (None, None))
        sizes = np.zeros((len(chunk), 2), np.int64)
        if isinstance(column, EncodedImages) and indices is not None:
            files, index = FileImages(chunk, column, indices.tolist()), seek_index_of(chunk.source)
            files.read()
            contents = files.contents()
            sizes[:, 0] = list(map(len, contents))
            if index is not None:
                pairs = zip(contents, files.headers(), strict=True)
                index.add([(file, header) for file, header in pairs if not has_record(index.table(), file)])
                sizes[:, 1] = [has_record(index.table(), file) for file in contents]
        chunk.samples, chunk.table = None, {"sizes": Rows(sizes, np.arange(len(chunk)))}


def _index_tokens(samples: Dataset, tokenize: Tokenize | None) -> str:
    if tokenize is None:  # opening them has indexed them
        indexes = [source.token_index() for source, _ in samples._recipe.paths() if isinstance(source, Source)]
        return f"{sum(index.total for index in indexes if index):,} tokens in {len(samples):,} documents are indexed."
    if not (caches := token_caches(samples.map(tokenize)._recipe)):
        raise UsageError("This data can only be read in order, so it is tokenised as it is read. Unpack it first.")
    for cache, reach in caches.items():
        cache.fill(reach)
    return " ".join(cache.describe() for cache in caches)


def build_indexes(
    data: list[str], options: Options | None = None, tokenize: Tokenize | None = None
) -> dict[str, IndexTotals | str | None]:
    """Index every split, and return each one's totals, a sentence on its tokens, or None where the seek index is off.

    Records need no work here, since opening them indexes them.
    """
    options = replace(options or Options(), only_streams=False, any_columns=True)
    found, results = find(data, options), dict[str, IndexTotals | str | None]()
    for split in splits_of(found):
        samples, totals = open_split(found, split), np.zeros(3, np.int64)
        if tokenize is not None or all(each.layout == "tokens" for each in found):
            results[split] = _index_tokens(samples, tokenize)
            continue
        sources = [source for source, _ in samples._recipe.paths()]
        if len(rows := [each for each in sources if isinstance(each, Documents | TableRows)]) == len(sources):
            for each in (each for each in rows if isinstance(each, Documents)):
                each.spans()
            results[split] = IndexTotals(len(samples), 0, 0, [], sum(len(each.shards) for each in rows))
            continue
        if not is_switched_on():
            results[split] = None
            continue
        indexes = [
            seek_index_of(source) for source, _ in samples._recipe.paths() if isinstance(source, Source) and len(source)
        ]
        loader = Loader(samples.map(_IndexImages()).batch(_AT_ONCE), world_size=1, pad=False, on_error="skip")
        with loader, progress(f"Indexing {split}", None if samples._recipe.is_stream else len(samples)) as advance:
            for batch in loader:
                totals += len(batch["sizes"]), *batch["sizes"].sum(axis=0)
                advance(len(batch["sizes"]))
                if full := next((index for index in indexes if index and index.problem), None):
                    raise StorageError(f"Cannot write {full.path}: {full.problem}. Set STOKER_CACHE to another folder.")
        paths = list(dict.fromkeys(index.path for index in indexes if index and index.exists()))
        results[split] = IndexTotals(int(totals[0]), int(totals[2]), int(totals[1]), paths)
    return results
