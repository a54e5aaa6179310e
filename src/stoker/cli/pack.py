"""`stoker pack`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from stoker.cli.options import Data, Flags, OnError, with_data_flags
from stoker.errors import UsageError

Format = Literal["webdataset", "tfrecord", "recordio"]


@with_data_flags("format", targets=True)
def pack(
    data: Data,
    out: Annotated[str, Argument(metavar="OUT", help="A new folder.")],
    format: Annotated[Format, Option(help="TFRecord and RecordIO hold tf.train.Example records.")] = "webdataset",
    seed: Annotated[int, Option(help="Decides the order.")] = 0,
    shuffle: Annotated[bool, Option(help="Shuffle the samples.")] = True,
    shard_mb: Annotated[float, Option(min=0.001, help="A shard ends once it is this large.")] = 256,
    short_side: Annotated[
        int | None, Option(min=1, help="Shrink larger images until their shorter side is this.")
    ] = None,
    quality: Annotated[int, Option(min=1, max=100, help="Of JPEGs that are resized.")] = 90,
    on_error: OnError = "raise",
    *,
    flags: Flags,
) -> None:
    """Write data as shuffled shards of records, for object storage or a pipe."""
    from stoker.sources.arguments import options_from_flags
    from stoker.tools import pack as packing

    if "://" in out:
        raise UsageError(f"{out} is a URL. Pack into a local folder, and upload that.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the partial folder is removed
    order, skip = seed if shuffle else None, on_error == "skip"
    how = packing.Packing(format, order, int(shard_mb * 1e6), short_side, quality, skip, flags.get("bits"))
    written = packing.pack(data, Path(out), how, options_from_flags(flags))
    for split, (samples, shards) in written.items():
        print(f"{split}: {samples:,} samples in {shards:,} shard(s) in {out}")
