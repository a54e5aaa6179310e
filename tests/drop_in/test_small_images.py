"""Datasets of small images in memory, with classes of the user's own, give torch's very batches."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from same_batches import Samples, catching, compare
from support import noise
from torchvision import datasets
from torchvision import transforms as T
from torchvision.transforms import v2

from stoker.torch.fusion import small

pytestmark = [
    pytest.mark.filterwarnings("error:Stoker's fused"),
    pytest.mark.filterwarnings("ignore:The transform `ToTensor"),
]
IMAGES = noise(12, 32, 32, 3)


def usual(library):
    steps = [library.RandomCrop(32, padding=4), library.RandomHorizontalFlip(), library.ToTensor()]
    return library.Compose([*steps, library.Normalize([0.5], [0.25])])


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    ("base", "pixels"), [(datasets.CIFAR10, IMAGES), (datasets.MNIST, torch.tensor(IMAGES[:, :28, :28, 0]))]
)
def test_a_subclass_of_torchvisions_is_fused_in_one_step(base, pixels, num_workers):
    class WithIndices(base):
        def __init__(self):
            datasets.VisionDataset.__init__(self, transform=usual(T))
            self.data, self.targets = pixels, list(range(len(pixels)))

        def __getitem__(self, index):
            torch.manual_seed(index)
            return *super().__getitem__(index), index

    assert compare(WithIndices, None, num_workers, 6) == {"RandomCrop + RandomHorizontalFlip + ToTensor + Normalize"}


SIDES = st.integers(0, 6)
PADDINGS = st.one_of(SIDES, st.tuples(SIDES, SIDES), st.lists(SIDES, min_size=4, max_size=4), st.just(-1))
FILLS = st.sampled_from([0, 114, 300, 2.5, (1, 2, 3), (9,)])
MODES = st.sampled_from(["constant", "constant", "edge", "reflect", "symmetric"])


def chains(library):
    sizes = st.tuples(st.integers(5, 13), st.integers(5, 13))
    moves = st.one_of(
        st.builds(library.RandomCrop, sizes, st.none() | PADDINGS, st.booleans(), FILLS, MODES),
        st.builds(library.Pad, PADDINGS, FILLS, MODES),
        st.builds(library.RandomHorizontalFlip, st.sampled_from([0, 0.3, 1.0])),
        st.sampled_from([library.RandomVerticalFlip(), library.RandomGrayscale(), library.CenterCrop(8)]),
    )
    endings = [
        [T.ToTensor(), library.Normalize(torch.tensor([0.5]), [0.25]), library.RandomErasing()],
        [library.PILToTensor()],
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.25], inplace=True)],
        [T.PILToTensor(), T.ConvertImageDtype(torch.float16)],
    ]
    return st.builds(lambda a, b: library.Compose(a + b), st.lists(moves, max_size=3), st.sampled_from(endings))


@given(chains(T) | chains(v2))
def test_any_chain_gives_the_same_tensors_errors_and_later_draws(transform):
    arrays = [noise(*shape, seed=n) for n, shape in enumerate([(12, 12, 3), (9, 13, 3), (12, 10), (4, 5, 3)] * 3)]
    sample = catching(lambda array: transform(Image.fromarray(array)))
    compare(lambda: Samples(arrays, lambda array: (sample(array), torch.rand(1))), batch_size=12)


@pytest.mark.parametrize("library", [T, v2])
@pytest.mark.parametrize(
    "edit",
    [
        lambda steps, n: setattr(steps[0], "size", (20 + n, 20)),
        lambda steps, n: setattr(steps[1], "p", n % 2),
        lambda steps, n: steps[3].mean.__setitem__(0, n / 10),
        lambda steps, n: setattr(steps[3], "std", np.full(3, n + 1.0)),
        lambda steps, n: steps[3].std.__setitem__(0, n + 1) if n else setattr(steps[3], "std", torch.ones(3)),
        lambda steps, n: steps.__setitem__(1, T.RandomVerticalFlip(n % 2)),
        lambda steps, n: steps[1].register_forward_hook(lambda *_: Image.new("RGB", (9, 9), n)) if n == 5 else None,
    ],
)
def test_steps_may_change_from_sample_to_sample(library, edit):
    def make():
        transform = copy.deepcopy(usual(library))

        def body(number):
            edit(transform.transforms, number)
            return transform(Image.fromarray(IMAGES[number]))

        return Samples(range(len(IMAGES)), body)

    assert compare(make, batch_size=12)


@pytest.mark.parametrize("side", [32, 100])
@pytest.mark.parametrize("change", [1e-6, 0.1])
def test_a_tensor_of_means_may_be_edited_from_sample_to_sample(side, change):
    def make():
        mean = torch.full([3], 0.5)
        transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, [0.25])])

        def body(number):
            mean[0] += change * (number > 3)
            return transform(Image.fromarray(noise(side, side, 3)))

        return Samples(range(6), body)

    assert compare(make, batch_size=6) == {"ToImage + ToDtype + Normalize"}


def test_a_closed_image_raises_after_the_same_draws():
    transform = usual(v2)

    def body(number):
        image = Image.fromarray(IMAGES[number])
        if number > 3:
            image.close()
        return catching(transform)(image), torch.rand(1)

    assert compare(lambda: Samples(range(6), body), batch_size=6)


def test_a_library_that_pads_otherwise_runs_as_written_and_says_so(monkeypatch):
    monkeypatch.setattr("PIL.ImageOps._border", lambda border: (0, 0, 2 * border, 2 * border))
    monkeypatch.setattr(small._check, "has_failed", False)
    transform = usual(T)
    with pytest.warns(UserWarning, match="fused chain for small images gave another result"):
        compare(lambda: Samples(IMAGES, lambda array: transform(Image.fromarray(array))))
