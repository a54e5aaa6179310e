"""`stoker.mix`."""

import gzip
from itertools import chain, islice, product

import numpy as np
import pytest
from documents import dataset, megatron, some_lengths, tokens_in
from hypothesis import given, settings
from hypothesis import strategies as st
from support import class_folders, epoch, flat, plain

import stoker
from stoker import vision


def parts(*lengths):
    return [stoker.source(range(1000 * n, 1000 * n + length)) for n, length in enumerate(lengths)]


@settings(max_examples=40)
@given(st.lists(st.one_of(st.integers(0, 20), st.floats(0.001, 1)), min_size=1, max_size=9).filter(any))
def test_shares_are_within_one_sample_over_every_prefix(weights):
    endless = stoker.mix([stoker.source({"part": np.full(5, n)}).repeat() for n in range(len(weights))], weights)
    drawn = endless.batch(3000)[0]["part"]
    counts = (drawn[:, None] == np.arange(len(weights))).cumsum(0)
    assert abs(counts - np.arange(1, 3001)[:, None] * np.array(weights) / sum(weights)).max() < 1


def test_each_part_keeps_its_own_order_and_begins_again():
    assert list(stoker.mix(parts(4, 2), [1, 1])) == [0, 1000, 1, 1001, 2, 1000, 3]
    assert list(stoker.mix(parts(4, 2), [1, 1], until="first")) == [0, 1000, 1, 1001]
    assert list(stoker.mix(parts(2, 0), [1, 0])) == [0, 1]
    small = [n for n in stoker.mix([each.shuffle() for each in parts(61, 20)], [1, 1]) if n >= 1000]
    passes = [tuple(small[at : at + 20]) for at in (0, 20, 40)]
    assert len(set(passes)) == 3
    assert {tuple(sorted(each)) for each in passes} == {tuple(range(1000, 1020))}


def test_a_far_position_is_found_at_once():
    data = stoker.mix([stoker.source(range(n * 10**12, (n + 1) * 10**12)) for n in range(3)], [0.5, 0.3, 0.2])
    assert len(data) > 4 * 10**12
    assert sorted(data[10**11 + n] for n in range(10)) == [
        part * 10**12 + turns * 10**10 + n for part, turns in enumerate((5, 3, 2)) for n in range(turns)
    ]


@pytest.mark.parametrize("is_stream", [False, True])
def test_ranks_share_a_mix_and_resume_it(is_stream):
    own = [each.shuffle().filter(lambda n: n % 3) if is_stream else each.shuffle() for each in parts(30, 9, 14)]
    data = stoker.mix(own, [0.6, 0.3, 0.1]).repeat().take(90)
    whole = flat(epoch(data.batch(6)))
    assert abs(np.cumsum(np.array(whole) < 1000) - 0.6 * np.arange(1, 91)).max() < 1
    assert not (is_stream and any(n % 3 == 0 for n in whole))
    for step in range(1, 15, 3):
        with stoker.Loader(data.batch(2), rank=1, world_size=3, workers=0) as loader:
            list(islice(loader, step))
            state = loader.state_dict()
        for rank in range(2):
            with stoker.Loader(data.batch(3), rank=rank, world_size=2, workers=0) as loader:
                loader.load_state_dict(state)
                assert flat(loader) == np.reshape(whole, (-1, 2, 3))[step:, rank].ravel().tolist()


def test_a_mix_of_streams_ends():
    streams = [each.filter(lambda _: True) for each in parts(4, 2)]
    assert set(stoker.mix(streams, [1, 1])) == {0, 1, 2, 3, 1000, 1001}
    assert list(stoker.mix(streams, [1, 1], until="first")) == [0, 1000, 1, 1001, 2]


def test_weights_may_count_tokens():
    short, long = dataset(some_lengths(300, 6)), dataset(some_lengths(300, 60), 10**6)
    data = stoker.mix([short.shuffle(), long.shuffle()], [1, 3], by="tokens")
    tokens = np.concatenate([doc["input_ids"] for doc in data])
    assert np.mean(tokens < 10**6) == pytest.approx(0.25, abs=0.005)
    are_short = np.array(tokens_in(data.pack(32))) < 10**6
    assert abs(are_short.cumsum() - 0.25 * np.arange(len(are_short)))[:3000].max() <= 32
    assert "and 25.0% of the tokens" in stoker.Loader(data).explain()


def test_explain_gives_shares_and_repeats():
    text = stoker.Loader(stoker.mix(parts(30, 5), [3, 1])).explain()
    assert "Part 0 has 75.0% of the samples: an epoch draws 30 of its 30, which is 1.00 passes" in text
    assert "Part 1 has 25.0% of the samples: an epoch draws 10 of its 5, which is 2.00 passes" in text


def test_images_are_mixed_with_their_classes_merged_and_their_steps_fused(tmp_path):
    pets, birds = (
        stoker.open(class_folders(tmp_path / names[0], names)) for names in (["cat", "dog"], ["bird", "cat"])
    )
    data = stoker.mix([pets.map(vision.RandomCrop(8)), birds.map(vision.RandomCrop(8))], [1, 1])
    assert data.classes == ["bird", "cat", "dog"]
    data = data.map(vision.RandomHorizontalFlip()).batch(4)
    with stoker.Loader(data) as loader:
        batches = list(loader)
        assert "RandomCrop + RandomHorizontalFlip" in loader.explain()
    assert flat(batch["label"] for batch in batches) == [1, 0, 1, 0, 1, 0, 2, 1, 2, 1, 2, 1]
    assert plain(batches) == plain(list(data))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stoker.mix(parts(2, 2), [1]), "2 weights"),
        (lambda: stoker.mix(parts(2, 2), [1, -1]), "negative"),
        (lambda: stoker.mix(parts(2, 2), [0, 0]), "above 0"),
        (lambda: stoker.mix(parts(2, 0), [1, 1]), "Part 1 of the mix has no samples"),
        (lambda: stoker.mix([each.batch(2) for each in parts(2, 2)], [1, 1]), "after it"),
        (lambda: stoker.mix(parts(4, 2), [1, 1]).split(0.5), "both sides"),
        (lambda: stoker.mix(parts(4, 2), [1, 1]).sample("balanced"), "labels"),
    ],
)
def test_what_cannot_work_is_explained(make, message):
    with pytest.raises(stoker.StokerError, match=message):
        list(make())


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_repeated_mix_keeps_its_shares_past_the_end_of_a_pass(is_stream):
    own = [each.filter(lambda _: True) if is_stream else each for each in parts(2, 1)]
    drawn = np.array(list(stoker.mix(own, [0.7, 0.3]).repeat().take(200)))
    assert abs(np.cumsum(drawn < 1000) - 0.7 * np.arange(1, 201)).max() < 1


def test_a_part_of_weight_0_is_never_read():
    never = stoker.source([{}]).map(lambda _: 1 / 0).filter(bool)
    for by in ("samples", "tokens"):
        rows = stoker.mix([never, dataset([3, 5])], [0, 1], by=by).pack(4)
        assert (len(rows), tokens_in(rows)) == (2, list(range(1, 9)))
        assert tokens_in(epoch(rows.repeat().take(3))) == [*range(1, 9), 1, 2, 3, 4]


def test_rows_without_labels_are_learnt_whole_beside_rows_with_them(tmp_path):
    text = stoker.open(megatron(tmp_path / "text", [np.array([7, 8, 9])]))
    pairs = stoker.source([{"input_ids": [1, 2], "labels": [-100, 2]}])
    [batch] = epoch(stoker.mix([text, pairs], [1, 1], by="tokens").pack(4, pad={"labels": -1}).batch(2))
    assert batch["labels"].tolist() == [[7, 8, 9, -1], [-100, 2, -1, -1]]


def test_a_mix_of_compressed_shards_is_dealt_out_in_lanes(tmp_path):
    for name, shard in product("ab", range(4)):
        lines = "".join(f"{name} {shard} {n}\n" for n in range(40))
        (tmp_path / f"{name}{shard}.txt.gz").write_bytes(gzip.compress(lines.encode()))
    mixed = stoker.mix([stoker.open(tmp_path / f"{name}*.txt.gz").shuffle() for name in "ab"], [3, 1]).repeat()

    def loader(rank, ranks):
        return stoker.Loader(mixed.batch(4 // ranks).take(30), rank=rank, world_size=ranks, share_shards=4, workers=0)

    whole = [batch["text"] for batch in loader(0, 1)]
    assert len(set(chain(*whole))) == 120
    assert {sum(line.startswith("a") for line in batch) for batch in whole} == {3}
    list(islice(begun := loader(3, 4), 11))
    for rank in range(2):
        (resumed := loader(rank, 2)).load_state_dict(begun.state_dict())
        own = [batch["text"] for batch in resumed]
        assert own == [batch[2 * rank : 2 * rank + 2] for batch in whole[11:]]
        assert len({line[:3] for line in chain(*own)}) == 4  # two shards of each part


def test_a_part_too_small_for_its_lanes_is_named():
    mixed = stoker.mix([each.filter(lambda _: True) for each in parts(9, 1)], [1, 1]).batch(2)
    with pytest.raises(stoker.StokerError, match="Part 1 of the mix has no samples in lane 1"):
        list(stoker.Loader(mixed, rank=1, world_size=2, share_shards=True, pad=False))
