"""Parquet and compressed text in object storage are read in place, and fetched once."""

import gzip
import os
from pathlib import Path

import pytest
from bucket import serving
from shards import pictures, quietly, table
from support import epoch, plain


@pytest.mark.parametrize("name", ["rows.parquet", "images.parquet", "lines.txt.gz"])
def test_a_second_run_fetches_nothing_and_nothing_is_unpacked(tmp_path, name):
    table(tmp_path / "rows.parquet", n=range(10), ids=[[1, 2]] * 10)
    table(tmp_path / "images.parquet", image=pictures(10), label=range(10))
    (tmp_path / "lines.txt.gz").write_bytes(gzip.compress(b"one\ntwo\n" * 5))
    expected = plain(epoch(quietly(tmp_path / name).batch(4)))
    with serving() as bucket:
        url = f"{bucket.upload(tmp_path, 'set')}/{name}"
        for is_first in (True, False):
            data = quietly(url, storage_options=bucket.options, indexed=True)
            bucket.take_sent()
            assert plain(epoch(data.batch(4), workers=0)) == expected
            assert is_first or not bucket.take_sent()
    cache = Path(os.environ["STOKER_CACHE"])
    assert not [*cache.glob("parquet/*.v1"), *cache.glob("parquet/*.rows"), *cache.glob("lines/*.text")]
