"""From files of text, in each of their formats, to packed rows."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from documents import texts, tokenizer, tokens_in
from support import epoch

import stoker
from stoker.storage.cache import cache_folder
from stoker.text import Tokenize

LINES = [*texts(60), ""]
TOKENS = [n for line in LINES for n in (*tokenizer().encode(line).ids, 2)]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=16)
    else:
        compress = {".gz": gzip.compress, ".zst": zstandard.compress}.get(path.suffix, bytes)
        path.write_bytes(compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    return path


def corpus(path):
    return write(path, [{"id": n, "text": line} for n, line in enumerate(LINES)])


def caches():
    return len(list(cache_folder().glob("tokens/*")))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet"])
def test_every_format_is_packed_from_the_tokens_that_index_made(name, tmp_path, command):
    path, tokenize = corpus(tmp_path / name), Tokenize(tokenizer(), eos="</s>")
    tokenizer().save(str(tmp_path / "t.json"))
    command("index", path, "--columns", "text", "--tokenizer", tmp_path / "t.json", "--eos", "</s>")
    assert caches() == 1
    for indexed in (False, True):
        data = stoker.open(path, columns=["text"], indexed=indexed).map(tokenize)
        assert tokens_in(data.pack(16)) == TOKENS
        for batches in (data.shuffle().pack(16, "best_fit").batch(3), data.pack(16).shuffle(), data.bucket(64)):
            assert sorted(tokens_in(epoch(batches))) == sorted(TOKENS)
        with stoker.Loader(data.shuffle().batch(8, pad=0)) as loader:
            assert len(list(loader)) == len(loader) == 8
            assert "read tokens" in loader.explain()
    assert caches() == 1


def test_compressed_text_stays_a_stream_where_no_cache_would_be_read(tmp_path):
    data = stoker.open(corpus(tmp_path / "a.jsonl.gz"))
    uncached = data.map(Tokenize(tokenizer(), eos=2, cache=False))
    for each in (uncached, data.filter(bool).map(Tokenize(tokenizer(), eos=2))):
        assert "an iterable" in repr(each)
        assert [n for sample in epoch(each) for n in sample["input_ids"]] == TOKENS
    assert not caches()


@pytest.mark.parametrize("way", ["pack", "bucket"])
def test_with_shared_shards_each_rank_tokenises_and_packs_only_its_own(way, tmp_path):
    for shard in range(2):
        write(tmp_path / f"{shard}.jsonl.gz", [{"text": f"w{shard} " * 4}] * 8)
    documents = stoker.open(tmp_path / "*.gz").map(Tokenize(tokenizer(), cache=False))
    data = documents.pack(8).batch(2) if way == "pack" else documents.bucket(16)
    ranks = [stoker.Loader(data, rank=rank, world_size=2, share_shards=True, pad=False) for rank in range(2)]
    assert sorted(map(tokens_in, ranks)) == [[3] * 32, [4] * 32]
    repeated = data.repeat() if way == "bucket" else documents.pack(8).repeat().batch(2)
    endless = stoker.Loader(repeated.take(5), rank=1, world_size=2, share_shards=True)
    assert [batch["input_ids"].size for batch in endless] == [16] * 5


def test_eos_is_not_ignored_for_text(tmp_path):
    with pytest.raises(stoker.StokerError, match=r"pass it to text\.Tokenize"):
        stoker.open(corpus(tmp_path / "a.jsonl"), sample_by="line", eos=2)


def test_a_filter_before_tokenising_fills_the_cache_only_for_packing(tmp_path):
    data = stoker.open(corpus(tmp_path / "a.jsonl")).filter(bool).map(Tokenize(tokenizer(), eos=2))
    assert (len(epoch(data)), caches()) == (len(LINES), 0)
    assert (tokens_in(epoch(data.pack(16))), caches()) == (TOKENS, 1)


def test_plain_iteration_does_not_give_stale_tokens(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "w0 w1"}])
    rows = stoker.open(path).map(Tokenize(tokenizer())).pack(2)
    assert tokens_in(rows) == [3, 4]
    write(tmp_path / "b.jsonl", [{"text": "w2 w3"}]).replace(path)
    with pytest.warns(stoker.StokerWarning, match="have changed"):
        assert tokens_in(rows) == [5, 6]


def test_inspect_counts_the_tokens_of_compressed_lines(tmp_path, command):
    path = write(tmp_path / "a.jsonl.gz", [{"input_ids": [1, 2, 3]}, {"input_ids": [4]}])
    assert "4 in 2 documents" in command("inspect", path)


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_document_may_be_a_bare_sequence_and_empty(kind):
    assert tokens_in(stoker.source([kind(each) for each in ([1, 2], [], [3])]).pack(2)) == [1, 2, 3]
