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
    assert "4 in 2 documents" in command("inspect", path).out


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_document_may_be_a_bare_sequence_and_empty(kind):
    assert tokens_in(stoker.source([kind(each) for each in ([1, 2], [], [3])]).pack(2)) == [1, 2, 3]
