"""`stoker bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stoker.cli.options import Flags, with_data_flags
from stoker.errors import StorageError, as_storage_error
from stoker.host.atomic import write_text


@with_data_flags()
def bench(
    data: Annotated[str, Argument(metavar="DATA | MODULE:CALLABLE", show_default=False)],
    batch_size: Annotated[
        list[int] | None, Option(min=1, help="Repeat it for several. Default: 32 and 128, or the pipeline's own.")
    ] = None,
    workers: Annotated[list[int] | None, Option(min=0, help="Repeat it. Default: from 0 to twice the cores.")] = None,
    size: Annotated[int, Option(min=1, help="The side to which photos are cropped.")] = 224,
    seconds: Annotated[float, Option(min=0.01, help="How long each setting is measured.")] = 1.0,
    out: Annotated[Path, Option(metavar="PAGE", help="Where to write the plot.")] = Path("bench.html"),
    *,
    flags: Flags,
) -> None:
    """Measure how fast data can be fed: by stage, and for each number of workers and batch size.

    A callable takes no arguments, and returns a stoker.Dataset or Loader, or torch's Dataset or DataLoader.
    """
    from stoker.report.data import sweep as results
    from stoker.tools.bench import subject_of, sweep, worker_counts

    if out.is_dir() or not out.parent.is_dir():
        raise StorageError(f"Cannot write the page {out}. Give --out a file in a folder that exists.")
    make, kinds, own_size, subject = subject_of(data, size, flags)
    sizes = sorted(set(batch_size or ([own_size, 4 * own_size] if own_size else [32, 128])))
    print(f"{subject}\n\nbatch  {'workers':<28}  {'samples/s':>10}")
    points = []
    for point in sweep(make, kinds, sizes, sorted(set(workers or worker_counts())), seconds):
        print(f"{point.batch_size:>5}  {point.label:<28}  {point.rate:>10,.0f}", flush=True)
        points.append(point)
    print(f"\n{results.text_of(points)}")
    with as_storage_error(f"Cannot write {out}", "Choose another --out."):
        write_text(out, results.page_of(subject, points))
    print(f"Plot: {out}")
