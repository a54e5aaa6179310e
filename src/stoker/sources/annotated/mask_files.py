"""A column of masks that are files of their own."""

import copy
from typing import Any

from numpy.typing import NDArray

from stoker.formats.images.decoding import Decoding
from stoker.formats.images.masks import Legend, decode_mask, shown_size
from stoker.sources.image_files import ImageFiles
from stoker.sources.options import Options
from stoker.storage.file_list import FileList
from stoker.storage.files import reading


class MaskFiles:
    """Each is decoded when it is asked for. Its values are kept, but a `legend` turns its colours into classes."""

    def __init__(self, files: FileList, options: Options, legend: Legend | None = None) -> None:
        self._files = ImageFiles(files, options.decoding or Decoding(), options.remote if files.has_urls() else None)
        self._read: dict[int, bytes] | None = None
        self._legend = legend

    def __len__(self) -> int:
        return len(self._files)

    def for_chunk(self) -> "MaskFiles":
        """Return the column for one chunk, which reads each file once, for both its size and its values."""
        column = copy.copy(self)
        column._read = {}
        return column

    def name(self, index: int) -> str:
        return f"its mask {self._files.files.name(index)}"

    def _encoded(self, index: int) -> bytes:
        if self._read is None:
            return self._files.encoded(index)
        return self._read.get(index) or self._read.setdefault(index, self._files.encoded(index))

    def size(self, index: int) -> tuple[int, int]:
        """Return a mask's height and width, without decoding it."""
        with reading(self.name(index)):
            return shown_size(self._encoded(index), self._files.decoding.exif)

    def __getitem__(self, index: int) -> NDArray[Any]:
        with reading(self.name(index)):
            return decode_mask(self._encoded(index), self._files.decoding.exif, self._legend)
