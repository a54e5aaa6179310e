"""From the shards of one split to its samples: by position where that can be done, and otherwise as a stream."""

from collections.abc import Sequence

from stoker.data.source import Source
from stoker.data.spec.recipe import Map, Recipe
from stoker.data.spec.sources import Reiterable
from stoker.errors import UsageError, warn
from stoker.formats.framing import ReaderConfig
from stoker.sources.options import Options
from stoker.sources.records import sidecars
from stoker.sources.records.recipe import Reading, reading_of
from stoker.sources.records.shard import Shard
from stoker.sources.records.sources import IndexedRecords, StreamedRecords, map_shards
from stoker.sources.text.source import Documents


def recipe_of(split: str, splits: dict[str, list[Shard]], options: Options, tables: Sequence[str] = ()) -> Recipe:
    """Return the samples of one split. `tables` is as for `reading_of`."""
    reading = reading_of(split, splits, options, tables)
    recipe = Recipe(_source(reading, options))
    return recipe if options.raw or reading.parser is None else recipe.then(Map(reading.parser, True, 0))


def _source(reading: Reading, options: Options) -> Source | Reiterable:
    """Return the source of the records. Of compressed files, only text can be read by position."""
    shards, config, parser, classes, _ = reading
    unit = {"jsonl": "jsonl", "lines": options.sample_by or "line"}.get(shards[0].framing)
    stream = StreamedRecords(shards, config, parser) if any(shard.compression for shard in shards) else None
    if stream and unit is None and options.indexed:
        raise UsageError(f"indexed=True is for compressed text, and {shards[0].name} is none. Unpack it instead.")
    has_stream = unit in (None, "jsonl", "line") and not options.indexed
    if stream and has_stream and (unit is None or options.only_streams):
        return Reiterable(stream, True, classes)
    source = IndexedRecords(*reading) if unit is None else Documents(*reading, unit)
    if stream is None:
        _warn_if_short(shards, source.counts, config)
    elif has_stream:
        source.stream = stream
    return source


def _warn_if_short(shards: list[Shard], counts: list[int], config: ReaderConfig) -> None:
    """Compare the number of records in each shard with what its writer declared."""
    declared = {str(shard.path.parent): shard.path for shard in shards}
    by_folder = {folder: sidecars.declared_counts(path) for folder, path in declared.items()}
    expected = [by_folder[str(shard.path.parent)].get(shard.path.name) for shard in shards]
    if sidecars.downloaded_count(shards[0].path) is not None:
        expected = map_shards(lambda shard: sidecars.downloaded_count(shard.path), shards)
    short = [
        f"{shard.name} holds {count:,} records, though the description beside it says {wanted:,}."
        if wanted
        else f"{shard.name} is empty ({'no records in ' * bool(shard.size)}{shard.size:,} bytes)."
        for shard, count, wanted in zip(shards, counts, expected, strict=True)
        if (count + config.max_corrupt < wanted if isinstance(wanted, int) else not count)
    ]
    if short:
        more = f" {len(short) - 1:,} more shards are short." * (len(short) > 1)
        warn(f"{short[0]}{more} Fetch or write it again, or name the other shards in a list.")
