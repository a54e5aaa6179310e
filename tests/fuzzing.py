"""Damage sound files at random, and read them. Any outcome but a result or one of our errors is a fault.

python tests/fuzzing.py --seconds 600 [TARGET ...]
"""

import argparse
import contextlib
import faulthandler
import gzip
import io
import json
import logging
import os
import pickle
import random
import shutil
import signal
import struct
import tarfile
import tempfile
import time
import traceback
import warnings
import zipfile
from pathlib import Path

os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ.setdefault("STOKER_COMPILE", "wait")

import msgpack
import numpy as np
import zstandard
from jpegs import forged_record, random_box, random_jpeg
from PIL import Image
from support import ROOT, noise, photo

import stoker
from stoker import vision
from stoker.formats.example import as_example
from stoker.formats.framing import as_recordio, as_tfrecord
from stoker.formats.images import pillow
from stoker.formats.images.decoding import Decoding
from stoker.formats.images.jpegs import JpegFile
from stoker.kernels.jpeg.seek import make_record
from stoker.storage.seek_index import SeekIndex

HANG_S = 120
EXTREMES = [
    b"\0",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"\x7f\xff\xff\xff",
    b"\xff" * 9 + b"\1",
]
EXTREMES += [b"\0" * 8, b"\n", b'"', b",", b"-", b"[", b"{", b"9" * 20, b"1e999", b"null", b"\xff\xd9", b"\xff\xd0"]


def damaged(data, rng, head=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4, 12])):
        at, kind = rng.randrange(1 + min(len(data), rng.choice([head or 64, len(data)]))), rng.randrange(12)
        word = rng.choice(EXTREMES)
        if kind < 3 and at < len(data):
            data[at] ^= 1 << rng.randrange(8)
        elif kind < 6:
            data[at : at + 1] = rng.randbytes(1)
        elif kind < 8:
            data[at : at + len(word)] = word
        elif kind == 8:
            data[at:at] = word
        elif kind == 9:
            del data[at : at + rng.choice([1, 4, 30, len(data)])]
        else:
            start = rng.randrange(len(data) + 1)
            run = data[start : start + rng.choice([2, 8, 100])]
            data[at : at + len(run) * (kind == 10)] = run
    return bytes(data)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def encoded(pixels, format="JPEG", **options):
    return written(lambda file: Image.fromarray(pixels).save(file, format, **options))


def read_all(data):
    with stoker.Loader(data.take(50).batch(8, collate=list), workers=0, on_error="skip") as loader:
        return list(loader)


def opening(folder, files, **options):
    """A target that damages one of these files, and reads it."""

    def run(rng):
        name = rng.choice(list(files))
        (folder / name).write_bytes(damaged(files[name], rng))
        read_all(stoker.open(folder / name, **options))

    return run


def jpeg_files():
    (exif := Image.Exif())[0x0112] = 6
    styles = [{}, {"subsampling": 0, "optimize": True}, {"restart_marker_blocks": 5, "subsampling": 1}]
    styles += [{"exif": exif}, {"progressive": True, "xmp": b"<x/>"}, {"quality": 100}]
    pixels = photo(200, 170) // 2 + noise(200, 170, 3) // 2
    return [*(encoded(pixels, **style) for style in styles), encoded(pixels[..., 0], optimize=True)]


def jpeg(folder):
    """Markers, EXIF, Huffman tables and scans. Whatever the damage, a cut must give the whole decode's pixels."""
    files, crop = jpeg_files(), vision.RandomResizedCrop(12, scale=(0.01, 0.3))

    def run(rng):
        (path := folder / "image.jpg").write_bytes(damaged(rng.choice(files), rng, head=700))
        data, seed = stoker.open(path, draft=rng.choice([None, None, 40])), rng.randrange(1000)
        whole = stoker.source([data[0]])
        cut, expected = (list(stoker.Loader(each.repeat(3).map(crop), workers=0, seed=seed)) for each in (data, whole))
        assert all(np.array_equal(a["image"], b["image"]) for a, b in zip(cut, expected, strict=True))

    return run


def jpeg_decoder(folder):
    """Our decoder alone. Whatever it gives of a damaged file, the libraries must give too."""
    files, index = [random_jpeg(random.Random(seed)) for seed in range(100)], SeekIndex(str(folder), 64)

    def run(rng):
        data = random_jpeg(rng, 600) if rng.random() < 0.02 else rng.choice(files)
        scan = data.rindex(b"\xff\xda") + 14
        is_in_scan = rng.random() < 0.5  # most damage anywhere else is refused before any decoding
        data = data[:scan] + damaged(data[scan:-2], rng) + data[-2:] if is_in_scan else damaged(data, rng, head=scan)
        decoding = Decoding(rng.choice(["RGB", "RGB", "RGBA", "L"]), draft=rng.choice([0, 0, 0, 60, 30, 2]))
        jpeg = JpegFile(bytes(data), decoding)
        if not 0 < jpeg.height * jpeg.width < 4_000_000:
            return
        if rng.random() < 0.2:
            index.add([(jpeg.file, jpeg.header)])
        boxes = [(0, 0, jpeg.height, jpeg.width), *(random_box(rng, jpeg.height, jpeg.width) for _ in range(3))]
        parts = {box: part for box in boxes if (part := jpeg.part(box, index.table())) is not None}
        if not parts:
            return
        references = [jpeg.by_library()]
        with contextlib.suppress(stoker.StokerError):
            references.append(pillow.decode(bytes(data), decoding))
        assert any(pixels is not None for pixels in references), "only our decoder takes this file"
        for expected in (pixels for pixels in references if pixels is not None):
            for (top, left, bottom, right), part in parts.items():
                assert np.array_equal(part, expected[top:bottom, left:right])

    return run


def seek_points(folder):
    """Seek points that do not fit their file, as if the index's checksums had failed; and the index's own file."""
    from stoker.tools.index import build_indexes

    files = jpeg_files()
    for number, content in enumerate(files):
        (folder / f"{number}.jpg").write_bytes(content)
    [index] = build_indexes([str(folder)])["train"].paths
    sound, crops = index.read_bytes(), stoker.open(folder).map(vision.RandomCrop(20)).batch(7)
    expected, forged = crops[0]["image"], SeekIndex("forged", 64)

    def run(rng):
        original = rng.choice(files)
        jpeg = JpegFile(bytes(damaged(original, rng, head=700)) if rng.random() < 0.5 else original, Decoding())
        other = rng.choice([jpeg, JpegFile(rng.choice(files), Decoding())])
        points = damaged(make_record(other.file, other.header)[1][:-8].tobytes(), rng)
        forged.put([forged_record(jpeg.file, points)])
        if 0 < jpeg.height * jpeg.width < 4_000_000:
            jpeg.part(random_box(rng, jpeg.height, jpeg.width), forged.table())
        if rng.random() < 0.1:
            index.write_bytes(damaged(sound, rng, head=600))
            assert np.array_equal(next(iter(stoker.Loader(crops, workers=0)))["image"], expected)
            build_indexes([str(folder)])

    return run


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def examples():
    fields = {
        "data": [np.arange(3.0).tobytes()],
        "label": np.array([3]),
        "v": np.float32([1, 2]),
        "n": np.array([-1, 9]),
    }
    return [as_example(fields | {"label": np.array([n])}) for n in range(4)]


def protobuf(folder):
    """Examples, SequenceExamples and SageMaker's tensors, without the checksums that would hide them."""
    steps = field(1, field(3, field(1, b"\1\2"))) * 2
    sequence = examples()[0] + field(2, field(1, field(1, b"steps") + field(2, steps)))
    tensor = field(1, np.float32([1, 2]).tobytes()) + field(2, b"\0\3") + field(3, b"\5")
    record = b"".join(field(n, field(1, b"values") + field(2, field(2, tensor))) for n in (1, 2)) + field(3, b"id")
    image = as_example({"image/encoded": [encoded(noise(4, 4, 3), "PNG")], "image/class/label": np.array([1])})

    def run(rng):
        records = rng.choice([examples() * 4, [sequence] * 9, [record] * 9, [image] * 9])
        records[at] = damaged(records[at := rng.randrange(len(records))], rng)
        (path := folder / "data.recordio").write_bytes(b"".join(map(as_recordio, records)))
        read_all(stoker.open(path, dtypes=rng.choice([None, {"data": "float64"}]), max_record_bytes=1 << 20))

    return run


def tfrecord(folder):
    """With compression around it, and lines of JSON, which share its reader."""
    records = b"".join(map(as_tfrecord, examples()))
    files = {"a.tfrecord": records, "b.tfrecord.gz": gzip.compress(records)}
    files["c.jsonl"] = b'{"a": [1, 2.5], "b": {"c": "text"}, "label": 1}\n' * 3
    return opening(folder, files, max_record_bytes=1 << 20)


def recordio(folder):
    """In one part and several, and MXNet's."""
    parts = b"".join(struct.pack("<II", 0xCED7230A, flag << 29 | 4) + b"part" for flag in (1, 2, 3))
    files = {"a.recordio": b"".join(map(as_recordio, examples())) + parts}
    files["b.rec"] = as_recordio(struct.pack("<IfQQ", 0, 1, 0, 0) + encoded(noise(4, 4, 3), "PNG")) * 3
    return opening(folder, files, max_record_bytes=1 << 20)


def tar(folder):
    """WebDataset's headers and members."""
    members = {"png": encoded(noise(4, 4, 3), "PNG"), "cls": b"1", "json.gz": gzip.compress(b'{"a": 1}')}
    members |= {"npy": written(lambda file: np.save(file, np.eye(2))), "msgpack": msgpack.packb({"a": [1]})}

    def packed(format, change=lambda content: content):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
            for key in ("a", "long" * 30):
                for name, content in members.items():
                    (member := tarfile.TarInfo(f"{key}.{name}")).size = len(content := change(content))
                    archive.addfile(member, io.BytesIO(content))
        return file.getvalue()

    def run(rng):
        format, in_members = rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]), rng.randrange(2)
        data = bytearray(packed(format, lambda each: damaged(each, rng) if in_members and rng.random() < 0.2 else each))
        for at in range(0, len(data), 512) if not in_members else ():
            if data[at + 257 : at + 262] == b"ustar" and rng.random() < 0.2:  # with a checksum to match
                header = bytearray(damaged(data[at : at + 512], rng, head=160).ljust(512, b"\0")[:512])
                header[148:156] = b"%06o\0 " % (sum(header[:148]) + sum(header[156:]) + 256)
                data[at : at + 512] = header
        (path := folder / "data.tar").write_bytes(data)
        read_all(stoker.open(path, max_record_bytes=1 << 20))

    return run


def zips(folder):
    with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("x/cat/1.png", "x/dog/2.png"):
            archive.writestr(name, encoded(noise(4, 4, 3), "PNG"))
    return opening(folder, {"data.zip": zipped.getvalue()})


def idx(folder):
    content = b"\0\0\x08\3" + struct.pack(">3I", 2, 3, 3) + bytes(18)
    return opening(folder, {"train-images-idx3-ubyte": content, "t10k-images-idx3-ubyte.gz": gzip.compress(content)})


def cifar(folder):
    rows = noise(1, 3072)
    files = {f"data_batch_{n}": pickle.dumps({b"labels": [1], b"data": rows}, n) for n in (2, 4, 5)}
    return opening(folder, files | {"data_batch_1.bin": b"\1" + rows.tobytes()})


def npz(folder):
    arrays = {"x": noise(2, 3, 3), "y": [0, 1], "classes": ["a", "b"]}
    files = {"a.npz": written(lambda file: np.savez(file, **arrays))}
    return opening(folder, files | {"b.npz": written(lambda file: np.savez_compressed(file, **arrays))})


def one_image(folder):
    (folder / "data" / "cat").mkdir(parents=True)
    (folder / "data" / "cat" / "a.png").write_bytes(encoded(noise(4, 4, 3), "PNG"))


def manifest(folder):
    one_image(folder)
    table = 'Title\nimage;label;split\ndata/cat/a.png;cat;train\n"data\\cat\\a.png";2;val\n'
    line = json.dumps({"source-ref": "data/cat/a.png", "label": 1}).encode() + b"\n"
    return opening(folder, {"a.csv": table.encode(), "b.csv": table.encode("utf-16"), "c.manifest": line * 3})


def text(folder):
    """Lines and paragraphs by their index, also compressed and in UTF-16."""
    lines = b'{"text": "a b", "ids": [1, 2]}\r\n\n{"text": "\xc3\xa9"}\n' * 3
    rows = {"a.jsonl.zst": zstandard.compress(lines) * 2, "b.jsonl.gz": gzip.compress(lines), "c.jsonl": lines}
    prose = {"a.txt": b"one\ntwo\n \nthree\n", "b.txt": "one\n\n\u4e0a\n".encode("utf-16")}
    prose["c.txt.zst"] = zstandard.compress(prose["a.txt"])
    runs = [opening(folder, rows, indexed=indexed) for indexed in (False, True)]
    runs += [opening(folder, prose, sample_by=unit) for unit in ("line", "paragraph", "document")]
    return lambda rng: rng.choice(runs)(rng)


def rows(folder):
    """Parquet and Arrow with any columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"text": ["a", None, "c"] * 3, "ids": [[1], [], [2, 3]] * 3, "meta": [{"n": 1.5}] * 9})

    def arrow(new, file):
        with new(file, table.schema) as writer:
            writer.write_table(table, 4)

    files = {"a.parquet": written(lambda file: pq.write_table(table, file, row_group_size=4))}
    files["b.arrow"] = written(lambda file: arrow(pa.ipc.new_stream, file))
    files["c.arrow"] = written(lambda file: arrow(pa.ipc.new_file, file))
    return opening(folder, files)


def settings(folder):
    """Those of `stoker train`, and param.json."""
    from typer.main import get_command

    from stoker.cli import app
    from stoker.cli.classifier.train_config import as_options, read_config

    one_image(folder)
    files = [
        b'{"epochs": 2, "lr": "0.1", "data": ["a"], "dtype": {"a": "b"}}',
        b'sync = "half"\nkeep_best = true\nclip = 1',
    ]
    context = get_command(app).commands["train"].make_context("train", [])

    def run(rng):
        if rng.randrange(3):
            (folder / "settings").write_bytes(damaged(rng.choice(files), rng))
            as_options(read_config(folder / "settings"), "settings", context)
        else:
            (folder / "data" / "param.json").write_bytes(damaged(b'{"num_classes": 8}', rng))
            stoker.open(folder / "data")

    return run


def with_stored(folder, patterns, read):
    """A target that damages one of the files that Stoker wrote itself."""
    shutil.copytree(ROOT / "tests" / "stored" / "v1", folder, dirs_exist_ok=True)
    victims = sorted(path for pattern in patterns for path in folder.glob(pattern))

    def run(rng):
        sound = (path := rng.choice(victims)).read_bytes()
        path.write_bytes(damaged(sound, rng, head=len(sound)))
        try:
            read(path)
        finally:
            path.write_bytes(sound)

    return run


def run_record(folder):
    from stoker.report import comparison
    from stoker.report.files import report, summary_of

    def read(_):
        comparison.describe(sound, summary_of(folder / "run"))
        report(folder / "run", io.StringIO())

    run = with_stored(folder, ["run/record/*"], read)
    sound = summary_of(folder / "run")
    return run


def stored(folder):
    """Loader states, and packed data's description and indexes."""
    loader = stoker.Loader(stoker.source(range(20)).shuffle().batch(4), workers=0)

    def read(path):
        if path.parent.name == "tfrecord":
            return read_all(stoker.open(path.parent).split(0.5)[0])
        try:
            state = json.loads(path.read_bytes())
        except ValueError:
            return None
        loader.load_state_dict(state)
        return list(loader)

    return with_stored(folder, ["tfrecord/*.index", "tfrecord/stoker.json", "loader.json"], read)


PARSERS = jpeg, jpeg_decoder, seek_points, protobuf, tfrecord, recordio, tar, zips, idx, cifar, npz, manifest, settings
PARSERS += text, rows
TARGETS = {each.__name__: each for each in (*PARSERS, run_record, stored)}


def survives(run, seed):
    """Whether it gave a result, and not one of our errors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            run(random.Random(seed))
        except stoker.StokerError as error:
            # The loader words any error of a sample as its own, a kernel's bounds check too.
            if isinstance(error.__cause__, IndexError | AttributeError | KeyError | TypeError) and " raised " in str(
                error
            ):
                raise AssertionError(f"seed {seed}") from error
            return False
    return True


def fuzz(name, seconds, first_seed):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as os.environ["STOKER_CACHE"]:
        run, faults, results, seed = TARGETS[name](Path(folder)), {}, 0, first_seed
        began = time.process_time()
        while time.process_time() - began < seconds:
            signal.setitimer(signal.ITIMER_PROF, HANG_S)
            try:
                results += survives(run, seed := seed + 1)
            except Exception as error:
                place = tuple(traceback.extract_tb((error.__cause__ or error).__traceback__)[-1:][0][:2])
                if faults.setdefault(place, seed) == seed:
                    print(f"{name}, seed {seed}:", *traceback.format_exception(error, limit=-4), flush=True)
    print(
        f"{name}: {seed - first_seed:,} cases in {seconds:g} CPU seconds, {results:,} read, {len(faults)} faults",
        flush=True,
    )
    return len(faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time, for each target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable()
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # a hang shows where it is, and ends the run
    raise SystemExit(any([fuzz(name, options.seconds, options.seed) for name in options.targets or TARGETS]))  # noqa: C419
