"""`pack` and `bucket`: what rows and batches hold, and the laws of their order."""

import json
import pickle
import random
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
from documents import dataset, documents, megatron, pieces_in, some_lengths, tokens_in
from hypothesis import given, settings
from hypothesis import strategies as st
from support import class_folders, epoch, plain

import stoker
from stoker import vision

LENGTHS = st.lists(st.integers(0, 40), min_size=4, max_size=40).map(lambda lengths: [*lengths, 3, 3, 3])


class Stream:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def halves(lengths):
    return dataset(lengths[::2]), dataset(lengths[1::2], 1 + sum(lengths[::2]))


# Each gives every token once.
ORDERS = {
    "plain": dataset,
    "shuffled": lambda lengths: dataset(lengths).shuffle(),
    "in blocks": lambda lengths: dataset(lengths).shuffle(block=3),
    "joined": lambda lengths: stoker.concat(halves(lengths)).shuffle(),
    "shuffled parts": lambda lengths: stoker.concat([each.shuffle() for each in halves(lengths)]),
    "split": lambda lengths: stoker.concat(dataset(lengths).split(0.3)).shuffle(),
    "stream": lambda lengths: stoker.source(Stream(dataset(lengths))).shuffle(buffer=50),
}
# These give some tokens twice, or not at all.
OTHER_ORDERS = {
    "repeated": lambda lengths: dataset(lengths).shuffle().repeat(2),
    "subset": lambda lengths: dataset(lengths).shuffle().take(len(lengths) - 2),
    "weighted": lambda lengths: dataset(lengths).sample(np.array(lengths) + 1),
    "mixed": lambda lengths: stoker.mix([each.shuffle() for each in halves(lengths)], [2, 1]),
}
WAYS = {
    "concat": lambda data: data.pack(16),
    "best_fit": lambda data: data.pack(16, "best_fit"),
    "rows shuffled": lambda data: data.pack(16).shuffle(),
    "bucket": lambda data: data.bucket(32, long="split"),
}


@pytest.fixture(params=["one group", "many groups"])
def groups(request, monkeypatch):
    if request.param == "many groups":
        for name, value in {"SMALLEST_GROUP": 7, "_GROUP_PER_TOKEN": 0, "_MOST_DEALT_SINGLY": 20, "_RUN": 2}.items():
            monkeypatch.setattr(f"stoker.data.sequences.layout.{name}", value)
        monkeypatch.setattr("stoker.data.packing._MOST_FOR_ANY_ORDER", 10)
        monkeypatch.setattr("stoker.data.sequences.streams._WINDOW", 7)


def units(batches, way):
    """The rows of packed batches, or else the buckets."""
    return plain(batches) if way == "bucket" else [row for batch in batches for row in batch["input_ids"].tolist()]


def on_ranks(data, way, world_size, state=None, **options):
    """The units that all ranks are given, step by step, and the state after each step."""
    data, steps, states = data if way == "bucket" else data.batch(6 // world_size), {}, {}
    for rank in range(world_size):
        with stoker.Loader(data, rank=rank, world_size=world_size, workers=0, pad=False, **options) as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            for step, batch in enumerate(loader):
                steps.setdefault(step, []).extend(units([batch], way))
                assert states.setdefault(step, loader.state_dict()) == loader.state_dict()
    return list(steps.values()), list(states.values())


def test_the_conventions_of_a_row():
    data = stoker.source([{"input_ids": ids} for ids in ([11, 12, 13], [21, 22, 23, 24], [31, 32])])
    assert {name: rows.tolist() for name, rows in data.pack(6).batch(2)[0].items()} == {
        "input_ids": [[11, 12, 13, 21, 22, 23], [24, 31, 32, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 2], [0, 0, 1, 0, 0, 0]],
        "segment_ids": [[1, 1, 1, 2, 2, 2], [1, 2, 2, 0, 0, 0]],
    }
    rows = [row["input_ids"].tolist() for row in data.pack(6, "best_fit", pad=9)]
    assert rows == [[11, 12, 13, 9, 9, 9], [21, 22, 23, 24, 31, 32]]


@settings(max_examples=100)
@given(LENGTHS, st.sampled_from(list(ORDERS)), st.sampled_from(list(WAYS)), st.integers(0, 99))
def test_every_token_comes_exactly_once(groups, lengths, order, way, seed):
    data = WAYS[way](ORDERS[order](lengths))
    with stoker.Loader(data if way == "bucket" else data.batch(3), seed=seed, workers=0) as loader:
        for _ in range(2):
            length = None if order == "stream" else len(loader)
            batches = list(loader)
            assert sorted(tokens_in(batches)) == list(range(1, 1 + sum(lengths)))
            assert length in (None, len(batches))
    if way == "bucket":
        assert max(batch["input_ids"].size for batch in batches) <= 32
    elif way == "best_fit":
        lengths = lengths[::2] + lengths[1::2] if order in ("joined", "shuffled parts") else lengths
        whole = [doc[at : at + 16].tolist() for doc in documents(lengths) for at in range(0, len(doc), 16)]
        assert sorted(piece for row in pieces_in(batches) for piece in row) == whole
    else:
        assert len(pieces_in(batches)) == -(-sum(lengths) // 16)


@given(LENGTHS, st.sampled_from(list(OTHER_ORDERS)), st.sampled_from(list(WAYS)), st.integers(0, 99))
def test_an_epoch_packs_the_documents_that_it_would_give_unpacked(groups, lengths, order, way, seed):
    docs = OTHER_ORDERS[order](lengths)
    with (
        stoker.Loader(docs, seed=seed, workers=0) as apart,
        stoker.Loader(WAYS[way](docs), seed=seed, workers=0) as loader,
    ):
        for _ in range(2):
            length, given = len(loader), list(loader)
            assert length == len(given)
            assert Counter(tokens_in(given)) == Counter(token for doc in apart for token in doc["input_ids"].tolist())


@settings(max_examples=50)
@given(LENGTHS, st.sampled_from([*ORDERS, *OTHER_ORDERS]), st.sampled_from(list(WAYS)), st.data())
def test_any_ranks_get_the_same_and_resume_each_other(groups, lengths, order, way, draw):
    data = WAYS[way]((ORDERS | OTHER_ORDERS)[order](lengths))
    runs = {world_size: on_ranks(data, way, world_size, seed=3) for world_size in (1, 2, 3)}
    for steps, _ in runs.values():
        assert list(chain(*steps)) == list(chain(*runs[1][0])) if way == "bucket" else steps == runs[1][0]
    steps, states = runs[draw.draw(st.integers(1, 3))]
    step = draw.draw(st.integers(0, len(steps) - 1))
    again = WAYS[way]((ORDERS | OTHER_ORDERS)[order](lengths))
    rest, _ = on_ranks(again, way, draw.draw(st.integers(1, 3)), states[step])
    assert list(chain(*rest)) == list(chain(*steps[step + 1 :]))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("order", ["shuffled", "mixed"])
@pytest.mark.parametrize("repeat", ["before", "after"])
def test_endless_data_goes_on_to_new_passes_and_resumes(groups, way, order, repeat):
    docs = (ORDERS | OTHER_ORDERS)[order](lengths := some_lengths(24, 20))
    data = WAYS[way](docs.repeat()) if repeat == "before" else WAYS[way](docs).repeat()
    with stoker.Loader(data, workers=0) as loader, stoker.Loader(data, workers=0) as resumed:
        first = list(islice(running := iter(loader), 90))
        resumed.load_state_dict(loader.state_dict())
        assert plain(list(islice(resumed, 20))) == plain(list(islice(running, 20)))
    counts = Counter(tokens_in(first))
    assert len(counts) > 0.8 * sum(lengths) < counts.total() / 3
    if order == "shuffled":
        assert (len(counts), max(counts.values()) - min(counts.values())) in [(sum(lengths), 0), (sum(lengths), 1)]


def test_concat_follows_the_order_of_its_documents():
    docs = dataset(some_lengths(50)).shuffle().repeat(2)
    assert tokens_in(epoch(docs.pack(16), seed=4)) == [n for doc in epoch(docs, seed=4) for n in doc["input_ids"]]


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
@pytest.mark.parametrize("count", [400, 20_000])
def test_each_epoch_packs_anew_into_as_many_rows(strategy, count, tmp_path):
    path = megatron(tmp_path / "a", documents(some_lengths(count, 100)), "int32")
    with stoker.Loader(stoker.open(path).shuffle().pack(256, strategy).batch(500)) as loader:
        first, second = ([frozenset(row) for row in units(list(loader), strategy)] for _ in range(2))
    assert len(first) == len(second)
    assert len(set(first) & set(second)) < 0.2 * len(first)
    assert abs(np.corrcoef(np.arange(len(first)), [max(row) for row in first])[0, 1]) < 0.3


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60))
def test_best_fit_needs_as_few_rows_as_the_textbooks(lengths):
    rooms = []
    for size in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= size), default=None)
        rooms.append(30 - size if room is None else rooms.pop(rooms.index(room)) - size)
    assert len(pieces_in(dataset(lengths).shuffle().pack(30, "best_fit"))) == len(rooms)


@pytest.mark.parametrize("way", WAYS)
def test_all_ranks_take_as_many_steps(way):
    """Otherwise they would hang in their last exchange."""
    data = WAYS[way](OTHER_ORDERS["mixed"](some_lengths(41)))
    data = data if way == "bucket" else data.batch(2)
    for world_size in (2, 3, 7):
        loaders = [stoker.Loader(data, rank=rank, world_size=world_size, workers=0) for rank in range(world_size)]
        assert len({len(loader) for loader in loaders} | {len(list(loader)) for loader in loaders}) == 1


def with_labels(sample, rng):
    ids = np.asarray(sample["input_ids"])
    return sample | {"labels": np.where(np.arange(len(ids)) < 2, -100, ids), "noise": np.full(len(ids), rng.random())}


@pytest.mark.parametrize("way", ["best_fit", "bucket", "rows shuffled"])
def test_workers_change_nothing(way, tmp_path, either_start):
    files = stoker.open(megatron(tmp_path / "a", documents(some_lengths(60))))
    data = WAYS[way](
        stoker.concat([files, dataset([5, 50], 9000)] if way != "bucket" else [files.map(with_labels)]).shuffle()
    )
    data = data if way == "bucket" else data.batch(4)
    expected = plain(list(data))
    assert plain(epoch(data, workers=2)) == expected
    assert plain(epoch(data, workers=1, processes=True)) == expected
    with pickle.loads(pickle.dumps(stoker.Loader(data, workers=0))) as copy:
        assert plain(list(copy)) == expected


def test_a_rank_reads_only_the_documents_of_its_rows():
    read = []
    data = dataset(some_lengths(90, 16)).map(lambda doc: read.append(doc["input_ids"][0]) or doc).shuffle()
    with stoker.Loader(data.pack(16, "best_fit").batch(2), rank=1, world_size=3, workers=0) as loader:
        read.clear()  # of measuring
        rows = pieces_in(list(loader))
    assert sorted(read) == sorted(piece[0] for row in rows for piece in row)


@pytest.mark.parametrize("stream", [False, True])
def test_other_fields_are_packed_alongside(stream):
    docs = [{"input_ids": each.tolist(), "title": "a", "score": 0.5} for each in documents([5, 20, 3])]
    data = stoker.source(Stream(docs) if stream else docs).map(with_labels).pack(8, pad={"input_ids": 7, "noise": -1})
    [batch] = epoch(data.batch(4))
    assert list(batch) == ["input_ids", "position_ids", "segment_ids", "labels", "noise"]
    ids, labels, noise = (batch[name].ravel().tolist() for name in ("input_ids", "labels", "noise"))
    assert ids == [*range(1, 29), 7, 7, 7, 7]
    assert labels == [-100 if n in (1, 2, 6, 7, 26, 27) else n for n in range(1, 29)] + [-100] * 4
    assert (len(set(noise[5:25])), len(set(noise)), noise[-1]) == (1, 4, -1)
    assert stream or "leave out the fields ['score', 'title']" in stoker.Loader(data).explain()


def test_a_source_without_labels_is_learnt_whole(tmp_path):
    files = stoker.open(megatron(tmp_path / "a", documents([3], 50)))
    labelled = stoker.source([{"input_ids": [1, 2], "labels": [-100, 2]}])
    assert stoker.concat([labelled, files]).pack(6)[0]["labels"].tolist() == [-100, 2, 50, 51, 52, -100]


def test_a_hugging_face_dataset_and_bare_lists_are_packed():
    import datasets

    lists = [each.tolist() for each in documents(some_lengths(20))]
    table = datasets.Dataset.from_dict({"input_ids": lists, "attention_mask": [[1] * len(each) for each in lists]})
    for data in (table, table.with_format("torch"), table.data.table, lists):
        assert tokens_in(stoker.source(data).pack(16)) == list(chain(*lists))


@pytest.mark.parametrize(
    "way", [lambda d, long: d.pack(8, "best_fit", long=long), lambda d, long: d.bucket(8, long=long)]
)
@pytest.mark.parametrize(
    ("long", "kept", "said"),
    [
        ("split", 25, "split, which loses nothing"),
        ("cut", 13, "cut, which loses 12 tokens (48.0%)"),
        ("drop", 5, "dropped, which loses 20"),
    ],
)
def test_long_documents_are_lost_only_on_request_and_counted(way, long, kept, said):
    with stoker.Loader(way(dataset([5, 0, 20]), long)) as loader:
        assert sorted(tokens_in(loader)) == list(range(1, kept + 1))
        text = loader.explain()
    assert "25 tokens in 2 documents (shortest 5, median 5, longest 20)" in text
    assert f"1 documents are longer than 8 and are {said}" in text
    assert "1 documents are empty" in text


def test_a_bucket_says_that_it_splits():
    with pytest.warns(stoker.StokerWarning, match=r"sample 1 has a size of 20.*long="):
        assert len(tokens_in(dataset([5, 20]).bucket(8))) == 25


def test_a_cut_that_leaves_no_labels_is_reported():
    docs = [{"input_ids": range(12), "labels": [-100] * prompt + [5] * (12 - prompt)} for prompt in (7, 8)]
    with pytest.warns(stoker.StokerWarning, match="Cutting sample 1 at 8 tokens leaves none of its labels"):
        loader = stoker.Loader(stoker.source(docs).pack(8, long="cut"))
    assert "1 of them are cut before their first label" in loader.explain()


def test_a_fixed_filter_leaves_a_length_and_a_random_one_a_stream():
    data = dataset([3, 9, 4, 9]).filter(lambda doc: len(doc["input_ids"]) < 5)
    assert (len(data.pack(4)), tokens_in(data.pack(4))) == (2, [1, 2, 3, 13, 14, 15, 16])
    assert sorted(tokens_in(data.bucket(8))) == [1, 2, 3, 13, 14, 15, 16]
    some = data.filter(lambda doc, rng: rng.random() < 2).pack(4)
    assert tokens_in(some) == [1, 2, 3, 13, 14, 15, 16]
    with pytest.raises(TypeError, match="no length"):
        len(some)
    assert len(list(data.pack(4).filter(lambda row: row["segment_ids"].all()))) == 1


def test_splitting_rows_divides_their_documents():
    rest, held_out = dataset(some_lengths(30)).shuffle().pack(16).split(0.2)
    sides = [set(tokens_in(epoch(side, seed=seed))) for seed, side in enumerate((rest, held_out))]
    assert sides[0].isdisjoint(sides[1])
    assert len(sides[0] | sides[1]) == sum(some_lengths(30))


@pytest.mark.parametrize("way", ["concat", "bucket"])
def test_a_bad_document_is_named_or_skipped(way):
    data = WAYS[way](stoker.source([{"input_ids": [1, 2]}, {"input_ids": None}, {"input_ids": [3]}]))
    with pytest.raises(stoker.StokerError, match="sample 1: its 'input_ids' is None"):
        epoch(data)
    assert sorted(tokens_in(epoch(data, on_error="skip"))) == [1, 2, 3]


@pytest.mark.parametrize("way", ["concat", "bucket"])
def test_a_step_that_changes_lengths_at_random_is_refused(way):
    data = dataset([9] * 20).map(lambda doc: {"input_ids": doc["input_ids"][: random.randint(1, 9)]})
    with pytest.raises(ValueError, match="when the epoch was planned"):
        epoch(WAYS[way](data), seed=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stoker.source([{"text": "a"}]).pack(4), "no field 'input_ids'.*Tokenize"),
        (lambda: stoker.source([{"input_ids": [1.5]}]).pack(4), "whole numbers"),
        (lambda: stoker.source([{"input_ids": [1, 2], "labels": [1]}]).pack(4), "1 labels for 2 tokens"),
        (lambda: stoker.source([{"input_ids": [1], "m": [1] * n} for n in (1, 1, 2)]).pack(4), "in 2 of the 3"),
        (lambda: dataset([2]).pack(0), "at least 1"),
        (lambda: dataset([2]).pack(4, "first_fit"), "best_fit"),
        (lambda: dataset([2]).pack(4, pad=0.5), "does not fit"),
        (lambda: dataset([2]).pack(4, pad={"lables": 1}), "lables"),
        (lambda: dataset([2, 3]).batch(2, pad={"lables": 1}), "lables"),
        (lambda: dataset([2]).batch(2).pack(4), "before batch"),
        (lambda: dataset([2]).pack(4).cache(), "before batch or pack"),
        (lambda: stoker.concat([dataset([2, 9]).shuffle().take(1).pack(4)]), "fixed number of rows"),
        (lambda: dataset([9]).shuffle().take(1).repeat().pack(4, long="drop"), "never yield"),
        (lambda: stoker.source([{"a": [1], "b": [1, 2]}, {"a": [1, 2], "b": [1]}]).bucket(9), "field="),
        (lambda: stoker.source([{"a": [1.0] * 10}]).bucket(9), "Raise max_tokens"),
    ],
)
def test_what_cannot_work_is_explained(make, message):
    with pytest.raises(stoker.StokerError, match=message):
        next(iter(make()))


def test_a_state_of_other_lengths_is_refused():
    state = stoker.Loader(dataset([3, 4]).pack(4)).state_dict()
    with pytest.raises(ValueError, match=r"7 tokens.*8 tokens"):
        stoker.Loader(dataset([4, 4]).pack(4)).load_state_dict(state)


def test_pad_takes_a_value_for_each_field():
    docs = [{"input_ids": [1, 2], "labels": [1, 2], "label": 1}, {"input_ids": [3], "labels": [3], "label": 0}]
    batch = stoker.source(docs).batch(2, pad={"input_ids": 9, "labels": -100})[0]
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[1, 2], [3, 9]], [[1, 2], [3, -100]])


@given(st.lists(st.integers(1, 300), min_size=1, max_size=80), st.integers(300, 3000))
def test_buckets_pad_little_and_keep_each_samples_fields(lengths, limit):
    docs = [{"input_ids": ids, "labels": ids, "n": n} for n, ids in enumerate(documents(lengths))]
    batches = list(stoker.source(docs).shuffle().bucket(limit, pad=7))
    assert sum(lengths) > 0.95 * sum(batch["input_ids"].size for batch in batches)
    for batch in batches:
        mask = batch["attention_mask"] == 1
        assert mask.sum(1).tolist() == [lengths[n] for n in batch["n"]]
        assert set(batch["input_ids"][~mask]) <= {7}
        assert np.array_equal(batch["labels"], np.where(mask, batch["input_ids"], -100))


def test_buckets_are_full_where_lengths_are_alike():
    batches = list(dataset(some_lengths(2000, 50)).bucket(512))
    assert np.mean([batch["input_ids"].size for batch in batches]) > 0.9 * 512


def test_sound_and_images_are_bucketed(tmp_path):
    sounds = [(np.full((n, 2), n, np.float32), n) for n in some_lengths(50)]
    for sound, label in stoker.source(sounds).bucket(100, pad=-1):
        assert (sound[:, :, 0] > 0).sum(1).tolist() == label.tolist()
        assert sound.shape[0] * sound.shape[1] <= 100
    for name, size in {"wide": (20, 40), "tall": (40, 20)}.items():
        class_folders(tmp_path, [name], 4, size)
    data = (
        stoker.open(tmp_path)
        .shuffle()
        .map(vision.Resize(10), vision.RandomHorizontalFlip(), vision.Normalize(0.5, 0.5))
    )
    batches = epoch(data.bucket(400))
    assert (
        sorted((*each["image"].shape, *each["label"]) for each in batches)
        == [(2, 3, 10, 20, 1, 1)] * 2 + [(2, 3, 20, 10, 0, 0)] * 2
    )


def test_captioned_images_are_bucketed_by_their_captions_and_stay_fused():
    pixels = np.arange(12, dtype=np.uint8)[:, None, None, None] * np.ones((8, 8, 3), np.uint8)
    data = stoker.source({"image": pixels, "input_ids": [np.full(1 + n % 3, n) for n in range(12)]})
    with stoker.Loader(data.map(vision.RandomCrop(4), vision.RandomHorizontalFlip()).bucket(6)) as loader:
        for batch in loader:
            assert batch["image"][:, 0, 0, 0].tolist() == batch["input_ids"][:, 0].tolist()
        assert "RandomCrop + RandomHorizontalFlip" in loader.explain()
