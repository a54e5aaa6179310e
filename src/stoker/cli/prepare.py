"""`stoker index` and `stoker warm`, which do ahead of time what a first run would otherwise wait for."""

from typing import Annotated

from typer import Option

from stoker.cli.options import Data, Eos, Flags, TextField, Tokenizer, tokenizing, with_data_flags


@with_data_flags(text=True)
def index(data: Data, tokenizer: Tokenizer = None, field: TextField = "text", eos: Eos = None, *, flags: Flags) -> None:
    """Tokenise text and build indexes ahead of time: of lines and rows, and of JPEGs, to decode only each crop."""
    from stoker.sources.arguments import options_from_flags
    from stoker.tools.index import build_indexes

    for split, done in build_indexes(data, options_from_flags(flags), tokenizing(tokenizer, field, eos)).items():
        if isinstance(done, str):
            print(f"{split}: {done}")
            continue
        if done is None:
            print(f"{split}: the seek index is off, by STOKER_SEEK_INDEX or on this system. Any records are indexed.")
            continue
        if done.files:
            print(f"{split}: {done.samples:,} samples indexed, in {done.files:,} file{'s' * (done.files > 1)}.")
            continue
        if not done.served:
            print(f"{split}: none of {done.samples:,} samples is a JPEG that a seek index would speed up.")
            continue
        size = sum(path.stat().st_size for path in done.paths)
        print(
            f"{split}: {done.served:,} of {done.samples:,} images indexed, in {size / 1e6:,.1f} MB "
            f"({size / done.image_bytes:.1%} of their size): {', '.join(map(str, done.paths))}"
        )


def warm(
    portable: Annotated[
        bool, Option("--portable", help="Also compile for other processors, as a container image needs.")
    ] = False,
) -> None:
    """Compile the kernels of usual pipelines, so that their first run starts at once."""
    from stoker.tools import warm

    done = warm.warm(portable)
    counts = ", ".join(f"{count} for {processor}" for processor, count in done.kernels.items())
    print(f"Compiled kernels are in {done.folder}: {counts}.")
    if not portable:
        print("Another kind of processor compiles its own. For a container image, pass --portable.")
