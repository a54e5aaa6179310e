"""Compare the drop-in's batches with those of torch's loader."""

import re

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from stoker.torch import DataLoader


class Samples(data.Dataset):
    """Draws by the sample's index, so that both loaders draw alike."""

    def __init__(self, items, body):
        self.items, self.body = items, body

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        torch.manual_seed(index)
        return self.body(self.items[index])


def described(value):
    """All that a script can tell of a value."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.stride(), value.numpy().tobytes(), vars(value)
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.flags.writeable, value.tobytes()
    if hasattr(value, "items"):
        return type(value), {key: described(each) for key, each in value.items()}
    return [described(each) for each in value] if isinstance(value, list | tuple) else value


def compare(make_dataset, collate_fn=list, num_workers=0, batch_size=3):
    """Returns the names of the stages that were fused."""
    theirs, ours = (
        kind(make_dataset(), batch_size, collate_fn=collate_fn, num_workers=num_workers)
        for kind in (data.DataLoader, DataLoader)
    )
    for number, (expected, got) in enumerate(zip(list(theirs), list(ours), strict=True)):
        is_same = described(got) == described(expected)  # pytest would take minutes to show the difference
        assert is_same, f"batch {number}"
    return set(re.findall(r"^(.*): fused ", ours.explain(), re.MULTILINE))


def catching(body):
    def caught(item):
        try:
            return body(item)
        except Exception as error:
            return type(error), str(error).partition("\n")[0]

    return caught
