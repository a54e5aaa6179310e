"""A zip file as a folder: it is unpacked once into the cache folder."""

import contextlib
import errno
import hashlib
import logging
import lzma
import os
import re
import shutil
import stat
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock

from stoker.errors import DataError, StokerError, StorageError
from stoker.storage.cache import cache_folder
from stoker.storage.files import MOST_NESTED, entries, is_shown, printable, reading, version_of
from stoker.storage.remote import Url, unsigned

_IS_UTF8, _IS_ENCRYPTED = 1 << 11, 1
_MOST_GROWTH, _ALWAYS_ALLOWED_BYTES = 200, 1 << 30
_TAIL_BYTES = 1 << 20
_DAMAGE = zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, OverflowError
_REMEDY = "Unpack it yourself, and open the folder."


def unpacked(archives: dict[str, Path]) -> Path:
    """A folder with a subfolder of each name. It appears whole, or not at all; changed archives get a new one."""
    identity = ascii([(name, _identity(archive)) for name, archive in archives.items()])
    home = cache_folder() / "unpacked" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    target, partial, archive = home / "content", home / ".partial", next(iter(archives.values()))
    if target.is_dir():
        return target
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".lock"):  # the ranks of a job all ask at once
            if not target.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                try:
                    partial.mkdir()
                    for name, archive in archives.items():
                        _unpack(archive, partial / name)
                        _lift(partial / name)
                    partial.rename(target)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except DataError as error:
        raise DataError(f"{printable(archive)}: {error}") from error
    except OSError as error:
        if isinstance(error, StokerError):
            raise
        raise StorageError(
            f"Cannot unpack {printable(archive)} into {home}: {error.strerror or error}. Set STOKER_CACHE to a folder "
            "with room, or unpack it yourself."
        ) from error
    return target


def _lift(folder: Path) -> None:
    """val.zip may hold a folder val, or only what that holds."""
    if entries(folder) == ([folder.name], []) and not entries(folder / folder.name)[1]:  # with files, it is a class
        (folder / folder.name).rename(spare := folder.with_name(".inner"))
        folder.rmdir()
        spare.rename(folder)


def _identity(archive: Path) -> tuple[object, ...]:
    """A zip file ends with its members' checksums."""
    size, version = version_of(archive)
    with reading(archive), archive.open("rb") as file:
        file.seek(max(0, size - _TAIL_BYTES))
        modified = version if isinstance(archive, Url) else archive.stat().st_mtime_ns
        return unsigned(str(archive)), size, modified, zlib.crc32(file.read())


def _parts_of(member: zipfile.ZipInfo) -> list[str]:
    name = member.filename
    if not member.flag_bits & _IS_UTF8:  # macOS and Linux write UTF-8 without saying so
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    if ".." in parts or any(os.path.splitdrive(part)[0] for part in parts):
        raise DataError(f"its member {name!r} lies outside the archive. Make it again from within the folder.")
    if len(parts) > MOST_NESTED:
        raise DataError(f"its member {name[:80]!r} lies more than {MOST_NESTED} folders deep. Make it flatter.")
    return parts


def _unpack(archive: Path, folder: Path) -> None:
    with reading(archive):
        file = archive.open("rb")
    try:
        with file, zipfile.ZipFile(file) as opened:
            members = [(each, parts) for each in opened.infolist() if all(map(is_shown, parts := _parts_of(each)))]
            size = sum(member.file_size for member, _ in members)
            _check_room(size, version_of(archive)[0], folder.parent)
            logging.getLogger("stoker").warning("Unpacking %s once, into %s.", printable(archive), folder.parents[1])
            folder.mkdir()
            for member, parts in members:
                _extract(opened, member, folder.joinpath(*parts))
    except DataError:
        raise
    except NotImplementedError as error:
        raise DataError(f"Python cannot read this kind of zip file ({error}). {_REMEDY}") from error
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.ENAMETOOLONG):
            raise
        raise DataError(f"the archive is cut off or damaged ({error}). Fetch it again.") from error


def _check_room(size: int, packed: int, folder: Path) -> None:
    if size > max(_MOST_GROWTH * packed, _ALWAYS_ALLOWED_BYTES):
        raise DataError(f"it claims to hold {size:,} bytes, over {_MOST_GROWTH} times its size. {_REMEDY}")
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"it needs {size:,} bytes, and {free:,} are free")


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> None:
    if member.flag_bits & _IS_ENCRYPTED:
        raise DataError(f"it needs a password. {_REMEDY}")
    if stat.S_ISLNK(member.external_attr >> 16):
        raise DataError(f"its member {member.filename!r} is a link. {_REMEDY}")
    try:
        is_folder = member.filename.endswith(("/", "\\"))
        (target if is_folder else target.parent).mkdir(parents=True, exist_ok=True)
        if not is_folder:
            with archive.open(member) as content, target.open("xb") as file:
                shutil.copyfileobj(content, file)
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise DataError(f"it has {member.filename!r} twice. {_REMEDY}") from None
