"""From packed rows to what a Hugging Face language model takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.data.spec.packing import IDS, LABELS, NO_LABEL, POSITIONS, SEGMENTS
from stoker.errors import MissingExtraError, UsageError, warn


def causal_lm_inputs(rows: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the arguments with which a Hugging Face causal model treats each packed document as if it were alone.

    Use it as `.batch(n).map(causal_lm_inputs)`, in the loop as `model(**causal_lm_inputs(batch))`, or as a `Trainer`'s
    `data_collator`. It gives no `attention_mask`, and `use_cache=False`: otherwise documents attend to each other.

    Args:
        rows: A batch of packed rows, as arrays or tensors, or a list of such rows.

    Returns:
        Tensors on the batch's device. `input_ids` and `position_ids`; `labels`, which the model shifts, and which are
            -100 on padding, on the first token of each piece, and wherever the rows' own `labels` are; and for
            FlashAttention `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`, over all rows end to
            end. The padding of a row counts as one more sequence.
    """
    try:
        import torch
    except ModuleNotFoundError as error:
        raise MissingExtraError.of("causal_lm_inputs", "PyTorch", "train") from error
    fields = rows if isinstance(rows, Mapping) else rows[0]
    if not (IDS in fields and SEGMENTS in fields):
        raise UsageError(
            f"causal_lm_inputs takes the rows of pack, with {IDS!r} and {SEGMENTS!r}, but got the fields "
            f"{list(fields)}. For Hugging Face's Trainer, set remove_unused_columns=False."
        )

    def tensor(name: str) -> Any:
        values = rows[name] if isinstance(rows, Mapping) else np.stack([np.asarray(row[name]) for row in rows])
        return torch.as_tensor(values, dtype=torch.int64).reshape(-1, np.shape(values)[-1])

    ids, segments = tensor(IDS), tensor(SEGMENTS)
    are_first = torch.ones_like(ids, dtype=torch.bool)
    are_first[:, 1:] = segments[:, 1:] != segments[:, :-1]
    # Padding is known by its segment and never by its value, which may be that of the end token.
    labels = (tensor(LABELS) if LABELS in fields else ids).masked_fill(are_first | (segments == 0), NO_LABEL)
    if not (labels != NO_LABEL).any():
        warn("A batch has no label, so its loss is 0 or not a number. Check the labels, and what pack cuts off.")
    starts = are_first.flatten().nonzero().flatten()
    edges = torch.cat([starts, starts.new_tensor([ids.numel()])])
    positions = torch.arange(ids.numel(), device=ids.device) - starts.repeat_interleave(edges.diff())
    cumulative, longest = edges.to(torch.int32), int(edges.diff().max())
    return {
        IDS: ids,
        POSITIONS: positions.view_as(ids),
        LABELS: labels,
        "cu_seq_lens_q": cumulative,
        "cu_seq_lens_k": cumulative,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }
