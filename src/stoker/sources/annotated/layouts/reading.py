"""Read the many small files of a layout, local or remote, and the sizes of its images."""

import contextlib
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from stoker.errors import DataError
from stoker.formats.images.decoding import Decoding
from stoker.formats.images.masks import shown_size
from stoker.formats.text import decoded, warn_if_assumed
from stoker.sources.annotated.annotations import Annotations
from stoker.sources.annotated.caching import cached
from stoker.sources.image_files import ImageFiles, file_list
from stoker.sources.options import Options
from stoker.storage.files import printable, read_range, reading, version_of
from stoker.storage.remote.client import Url
from stoker.storage.stamps import track_read

_HEAD_BYTES = 1 << 16
# A declaration that reads as ASCII is not in UTF-16, whatever it says.
_DECLARATION = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["'](?!utf)([\w.-]+)""", re.IGNORECASE)


def split_lines(text: str) -> list[str]:
    """Return the lines of a text, stripped. Only a carriage return or a line feed ends one."""
    return [line.strip() for line in re.split(r"\r*\n|\r", text)]


def lines_of(file: Path, options: Options) -> list[str]:
    """Return the stripped lines of a text file."""
    return split_lines(text_of(file, options))


def text_of(file: Path, options: Options) -> str:
    """Return the text of a file, with a warning if its encoding is a guess."""
    with reading(file):
        text, assumed = decoded(file.read_bytes(), options.encoding)
    warn_if_assumed(assumed, printable(file))
    return text


def head_of(file: Path) -> str:
    """Return the ASCII in the beginning of a file, in any encoding, or nothing if it cannot be read."""
    with contextlib.suppress(DataError), reading(file):
        data = read_range(file, 0, min(version_of(file)[0], _HEAD_BYTES))
        return data.replace(b"\0", b"").replace(b"\r", b"\n").decode("ascii", "ignore")
    return ""


class Reader:
    """Reads files by the text of their paths. Its errors do not name them."""

    def __init__(self, options: Options) -> None:
        self._options, self._decoding = options, options.decoding or Decoding()
        self.exif = self._decoding.exif
        self._assumed: str | None = None

    def data(self, path: str) -> bytes:
        """Return a file's bytes."""
        return ImageFiles(file_list([path]), self._decoding, self._options.remote).encoded(0)

    def text(self, path: str) -> str:
        """Return a file's text."""
        return self.decoded(self.data(path))

    def decoded(self, data: bytes) -> str:
        """Return bytes as text, in the encoding that the user names, or else an XML declaration that fits them."""
        if not self._options.encoding and (declared := _DECLARATION.match(data)):
            with contextlib.suppress(DataError, LookupError):
                return decoded(data, declared[1].decode()).text
        text, assumed = decoded(data, self._options.encoding)
        self._assumed = self._assumed or assumed
        return text

    def size(self, path: str) -> tuple[int, int] | None:
        """Return an image's height and width, or None if it cannot be read."""
        if path.lower().endswith((".jpg", ".jpeg")):  # other formats may have their EXIF tag after the pixels
            file = self._located(path)
            with contextlib.suppress(DataError, OSError):
                if not isinstance(file, Url):
                    track_read(path)
                head = read_range(file, 0, min(file.size, _HEAD_BYTES) if isinstance(file, Url) else _HEAD_BYTES)
                if head.startswith(b"\xff\xd8"):
                    return shown_size(head, self.exif)
        with contextlib.suppress(DataError):
            return shown_size(self.data(path), self.exif)
        return None

    def _located(self, path: str) -> Path:
        return Url(path, self._options.remote) if "://" in path else Path(path)  # type: ignore[return-value]

    def cached(
        self, place: Path, identity: object, paths: Iterable[str], parse: Callable[[], Annotations]
    ) -> Annotations:
        """Return what `parse` makes of these files of the dataset at `place`, from the cache if they are unchanged."""
        name = printable(place)
        whole = str(place.resolve()), name, identity, self._options.encoding, self.exif
        files = [self._located(path) if "://" in path else path for path in paths if path]
        annotations = cached(whole, files, lambda: replace(parse(), assumed_encoding=self._assumed))
        warn_if_assumed(annotations.assumed_encoding, name if place.is_file() else f"Some text in {name}")
        return annotations
