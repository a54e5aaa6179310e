"""The transforms that operators draw are true, and a new operator needs only to draw them."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import epoch, images, noise, photo, plain, save
from toy_operators import RandomQuarterTurn, RandomTranslate

import stoker
from stoker import vision
from stoker.vision.fields import Context
from stoker.vision.ops.base import ImageOperator
from stoker.vision.passes import ImageSpec, Pass
from stoker.vision.window import Chain

HEIGHT, WIDTH = 23, 31
MARKED = np.dstack([*np.indices((HEIGHT, WIDTH)), np.full((HEIGHT, WIDTH), 255)]).astype(np.uint8)  # each pixel its own
sizes = st.tuples(st.integers(3, 50), st.integers(3, 50))
geometry = st.one_of(
    st.builds(vision.Resize, sizes | st.integers(4, 30), st.just("nearest")),
    st.builds(vision.CenterCrop, sizes),
    st.builds(vision.RandomCrop, sizes, st.lists(st.integers(0, 4), min_size=4, max_size=4), st.just(True)),
    st.builds(vision.RandomResizedCrop, sizes, interpolation=st.just("nearest")),
    st.builds(vision.RandomHorizontalFlip),
    st.builds(vision.RandomVerticalFlip),
    st.builds(vision.RandomAffine, st.just(40), st.just((0.2, 0.1)), st.just((0.7, 1.3)), st.none() | st.just(15)),
    st.builds(RandomTranslate, st.integers(0, 5)),
    st.builds(RandomQuarterTurn),
)


class KeepKeys(ImageOperator, Pass):
    """Changes nothing, and keeps the random keys of the samples that pass."""

    def __init__(self):
        self.keys = []

    def _add_to(self, chain, salt):
        chain.add(self)

    def run(self, images, keys, out):
        self.keys += keys.tolist()
        out.array[out.rows] = images.array[images.rows]


def results_and_transforms(operators, count):
    data = images(np.stack([MARKED] * count)).map(*operators, spy := KeepKeys())
    [batch] = epoch(data.batch(count), workers=0)
    spec, moves = ImageSpec(HEIGHT, WIDTH, 3, False), [[] for _ in range(count)]
    for step in data._recipe.steps:
        step.function._add_to(chain := Chain(), step.salt)
        for each in chain.passes:
            for own, key in zip(moves, spy.keys, strict=True):
                own += each.moves(np.array([key], np.uint64), spec[:2])
            spec = each.result(spec)
    return batch["image"], moves


def assert_lands_as_drawn(image, moves):
    """Sample the source at pixel centres, step by step. A centre that falls on an edge may go either way."""
    expected, is_sure = MARKED, np.ones((HEIGHT, WIDTH), bool)
    for move in moves:
        rows, columns = np.indices(move.size) + 0.5
        points = np.stack([columns, rows, np.ones_like(rows)], -1) @ np.reshape(move.matrix, (2, 3)).T
        limits = expected.shape[1::-1]
        x, y = np.moveaxis(np.clip(np.floor(points), -1, limits).astype(int) + 1, -1, 0)
        expected = np.pad(expected, ((1, 1), (1, 1), (0, 0)))[y, x]
        is_sure = np.pad(is_sure, 1, constant_values=True)[y, x] & (abs(points - points.round()) > 0.002).all(-1)
    assert image.shape == expected.shape
    assert np.array_equal(image[is_sure], expected[is_sure])


@given(st.lists(geometry, min_size=1, max_size=5))
def test_every_pixel_lands_where_the_drawn_transforms_say(operators):
    for image, moves in zip(*results_and_transforms(operators, 6), strict=True):
        assert_lands_as_drawn(image, moves)


@pytest.mark.parametrize("policy", [vision.RandAugment(2, 15), vision.TrivialAugmentWide()])
def test_the_transforms_of_a_policy_are_true(policy):
    results, moves = results_and_transforms([policy], 200)
    counts, changes = np.array(list(map(len, moves))), 2 if isinstance(policy, vision.RandAugment) else 1
    assert counts.mean() / changes == pytest.approx(5 / 14, abs=0.08)
    for i in np.flatnonzero(counts == changes):  # a change of colour would spoil the marks
        assert_lands_as_drawn(results[i], moves[i])


@pytest.mark.parametrize("ending", [[], [vision.ToDtype("float32")]])
def test_a_toy_operator_turns_images_as_numpy_does(ending):
    [batch] = epoch(images(np.stack([MARKED] * 20)).map(*ending, RandomQuarterTurn()).batch(20))
    results = np.moveaxis(batch["image"], 1, -1).round() if ending else batch["image"]
    turns = [[turn for turn in (1, -1) if np.array_equal(each, np.rot90(MARKED, turn))] for each in results]
    assert sorted(set(map(tuple, turns))) == [(-1,), (1,)]


def test_toy_operators_between_built_in_ones_are_reproducible(tmp_path):
    for number in range(6):
        save(tmp_path / f"{number}.jpg", photo(110 + number, 140, seed=number))
    toys = pickle.loads(pickle.dumps([RandomTranslate(3), RandomQuarterTurn()]))
    assert repr(toys) == "[RandomTranslate(most=3), RandomQuarterTurn()]"
    chain = vision.RandomCrop((20, 30)), *toys, vision.CenterCrop((20, 30)), vision.Normalize(0.5, 0.2)
    data = stoker.open(tmp_path).map(*chain).batch(4)
    assert plain(epoch(data, workers=2)) == plain(list(data)) != plain(epoch(data, seed=1))
    assert not np.array_equal(*(batch["image"] for batch in epoch(data.take(1).repeat(2))))


def test_two_steps_of_one_toy_draw_apart():
    _, moves = results_and_transforms([RandomTranslate(5)] * 2, 8)
    assert any(first.matrix != second.matrix for first, second in moves)


def test_an_operator_that_draws_the_wrong_shape_is_told():
    class OneForAll(RandomTranslate):
        def _draw(self, keys, height, width):
            return np.eye(2, 3)

    with pytest.raises(stoker.StokerError, match=r"OneForAll\(most=1\) must draw 4 matrices of 2 x 3"):
        epoch(images(noise(4, 5, 5, 3)).map(OneForAll(1)).batch(4), workers=0)


def test_operators_work_on_the_field_that_their_context_names(tmp_path, monkeypatch):
    paths = [tmp_path / f"{number}.jpg" for number in range(4)]
    for number, path in enumerate(paths):
        save(path, photo(40, 50, seed=number))

    def batch_of(field):
        data = stoker.source([{field: str(path), "label": 1} for path in paths])
        data = data.map(vision.Decode(), vision.RandomResizedCrop(9), vision.Apply(lambda image: image.rotate(90)))
        data = data.map(RandomTranslate(2), vision.Normalize(0, 1)).batch(4).map(vision.MixUp(num_classes=2))
        return plain(epoch(data, workers=0)[0][field])

    expected, after = batch_of("image"), Context.after
    monkeypatch.setattr(Context, "after", lambda recipe: replace(after(recipe), image_field="view"))
    assert batch_of("view") == expected
