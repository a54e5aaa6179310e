"""`share_shards`: each rank reads and filters only its own part of a stream."""

import gzip
import json
from collections import Counter
from itertools import islice

import pytest
from support import epoch

import stoker
from stoker.errors import UsageError
from stoker.sources.records.shard import Shard


def shards(folder, sizes, ending=".gz"):
    numbers = iter(range(sum(sizes)))
    for shard, size in enumerate(sizes):
        lines = "".join(json.dumps({"n": n}) + "\n" for n in islice(numbers, size)).encode()
        (folder / f"part-{shard:03}.jsonl{ending}").write_bytes(gzip.compress(lines) if ending else lines)
    return stoker.open(folder)


def number(row):
    return row["n"]


def steps_of(data, world_size, state=None, stop=None, **options):
    """Returns each rank's batches, and its state after them."""
    batches, states = [], []
    for rank in range(world_size):
        options = {"share_shards": True, "workers": 0} | options
        with stoker.Loader(data, rank=rank, world_size=world_size, **options) as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            batches.append([batch.tolist() for batch in islice(loader, stop)])
            states.append(loader.state_dict())
    return batches, states


def joined(batches):
    return [[sample for batch in step for sample in batch] for step in zip(*batches, strict=True)]


@pytest.mark.parametrize("ending", [".gz", ""])
def test_what_each_of_64_ranks_opens_and_maps(tmp_path, monkeypatch, ending):
    opened, mapped, open_shard = [], [], Shard.open
    data = shards(tmp_path, [16] * 128, ending).shuffle().map(lambda row: mapped.append(row["n"]) or row["n"])
    data = data.filter(lambda n: True).batch(8)
    next(iter(data))  # which indexes plain files
    monkeypatch.setattr(Shard, "open", lambda shard: opened.append(shard.name) or open_shard(shard))
    every, files = [], []
    for rank in range(64):
        del opened[:], mapped[:]
        batches = epoch(data, rank=rank, world_size=64, pad=False, share_shards=True, workers=0)
        assert [n for batch in batches for n in batch.tolist()] == mapped
        assert (len(mapped), len(opened)) == (32, 2 if ending else 0)
        every, files = every + mapped, files + opened
    assert (sorted(every), len(set(files))) == (list(range(2048)), len(files))
    del opened[:], mapped[:]
    with stoker.Loader(data, rank=5, world_size=64, pad=False, workers=0) as loader:
        assert (len(list(loader)), len(mapped), len(opened)) == (4, 2048, 128 if ending else 0)
        assert "Each of the 64 ranks" in loader.explain()
        assert "share_shards=True" in loader.explain()


@pytest.mark.parametrize("sizes", [[1, 30, 4, 9, 2], [23], [11, 6]])
@pytest.mark.parametrize(("world_size", "lanes"), [(1, True), (3, True), (4, True), (2, 7), (3, 2)])
def test_uneven_or_few_shards(tmp_path, sizes, world_size, lanes):
    data = shards(tmp_path, sizes).shuffle().map(number)
    for each in (data, data.take(1000)):
        batches, _ = steps_of(each.batch(2), world_size, pad=False, share_shards=lanes)
        assert sorted(n for own in batches for batch in own for n in batch) == list(range(sum(sizes)))
    if lanes is True:
        batches, _ = steps_of(data.filter(lambda n: n != 20).repeat().batch(2).take(30), world_size)
        assert {len(batch) for own in batches for batch in own} == {2}
        assert list(map(len, batches)) == [30] * world_size


@pytest.mark.parametrize("ending", [".gz", ""])
@pytest.mark.parametrize("stop", [1, 4, 9])
def test_resuming_on_another_world_size_goes_on_exactly(tmp_path, stop, ending):
    data = shards(tmp_path, [7, 12, 5, 9, 8], ending).shuffle(buffer=12)
    data = data.map(lambda row, rng: [row["n"], int(rng.integers(99))]).filter(lambda pair: pair[0] % 7).repeat()
    whole = joined(steps_of(data.take(140).batch(4), 3)[0])
    assert list(map(len, whole)) == [12] * 11 + [8]
    _, states = steps_of(data.take(140).batch(4), 3, stop=stop)
    assert states == states[:1] * 3
    for world_size in (1, 2, 4):
        assert joined(steps_of(data.take(140).batch(12 // world_size), world_size, states[0])[0]) == whole[stop:]
    assert joined(steps_of(data.take(140).batch(6), 2, share_shards=3, workers=2)[0]) == whole


def test_an_iterable_is_filtered_once_and_lanes_draw_differently(tmp_path):
    class Numbers:
        def __iter__(self):
            return iter(range(30))

    seen = Counter()
    data = stoker.source(Numbers()).filter(lambda n: not seen.update([n]))
    assert sorted(n for step in joined(steps_of(data.batch(5), 3, pad=False)[0]) for n in step) == [*range(30)]
    assert set(seen.values()) == {1}
    draws = joined(steps_of(shards(tmp_path, [4] * 3).map(lambda _, rng: rng.random()).batch(4), 3, pad=False)[0])
    assert len(set(draws[0])) == 12


def test_batches_can_be_shuffled(tmp_path):
    data = shards(tmp_path, [6, 6]).map(number).repeat().take(24).batch(2)
    plain, shuffled = (joined(steps_of(each, 2, workers=2, processes=True)[0]) for each in (data, data.shuffle()))
    assert sorted(plain) == sorted(shuffled) != shuffled


def test_a_rank_whose_batch_is_bad_keeps_step(tmp_path):
    data = shards(tmp_path, [6, 6]).map(lambda row: 1 // (row["n"] > 1)).repeat().batch(2).take(3)
    assert list(map(len, steps_of(data, 2, on_error="skip")[0])) == [3, 3]


def test_what_could_leave_a_rank_waiting_is_refused(tmp_path):
    data = shards(tmp_path, [3, 1]).map(number)
    for each, message in [
        (data.batch(2), r"repeat\(\)"),
        (data.take(4).batch(2), r"repeat\(\)"),
        (data.take(4).repeat().batch(2), "take just before batch"),
        (data.batch(2).filter(len).repeat(), "not batches"),
        (data.filter(lambda n: n < 3).repeat().batch(2).take(2), "Lane 1 of 2"),
    ]:
        with pytest.raises(UsageError, match=message):
            steps_of(each, 2)
    with pytest.raises(UsageError, match="in lanes"):
        stoker.Loader(data).load_state_dict(stoker.Loader(data, share_shards=True).state_dict())
