"""Opening files that may be compressed, with a limit on how far they expand."""

import bz2
import gzip
import io
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..errors import PostNormError

COMPRESSION_NAMES = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "Zstandard", ".zip": "zip"}
CHUNK_BYTES = 2**18
# A file may expand to MIN_EXPANDED_LIMIT, or to MAX_EXPANSION_RATIO times its size if that is more. Text has 3 to 10.
MAX_EXPANSION_RATIO = 200
MIN_EXPANDED_LIMIT = 2**28


def get_extension(path: Path) -> str:
    """The lower-case extension of the content: ".tsv" for "a.TSV.gz", and for a zip file that holds "a.tsv"."""
    if path.suffix.lower() == ".zip":
        with _wrap_decompression_errors(path), zipfile.ZipFile(path) as archive:
            return Path(_find_only_member(archive, path).filename).suffix.lower()
    return (Path(path.stem) if path.suffix.lower() in COMPRESSION_NAMES else path).suffix.lower()


def check_expanded_size(path: Path, expanded_bytes: int, compressed_bytes: int) -> None:
    if expanded_bytes > max(MIN_EXPANDED_LIMIT, MAX_EXPANSION_RATIO * compressed_bytes):
        raise PostNormError(
            f"{path} expands to over {MIN_EXPANDED_LIMIT >> 20} MiB and over {MAX_EXPANSION_RATIO} times its size, "
            "which is the limit. If that is expected, decompress it first."
        )


@contextmanager
def open_decompressed(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    """A binary stream of the file's content."""
    if path.suffix.lower() not in COMPRESSION_NAMES:
        with path.open("rb") as file:
            yield file
        return
    if path.is_file():  # parsing is far slower than decompressing, so a file that starts dense is measured first
        with _DecompressingStream(path) as stream:
            while stream.expanded_bytes >= MAX_EXPANSION_RATIO * (stream.file.tell() - CHUNK_BYTES):
                if not stream.read(CHUNK_BYTES):
                    break
    with io.BufferedReader(_DecompressingStream(path), CHUNK_BYTES) as content:
        yield content


@contextmanager
def decompress_to_file(path: Path) -> Iterator[Path]:
    """`path`, or a temporary decompressed copy, for a library that needs a seekable file."""
    if path.suffix.lower() not in COMPRESSION_NAMES:
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, "content" + get_extension(path))
        with open_decompressed(path) as source, copy_path.open("wb") as destination:
            shutil.copyfileobj(source, destination)
        yield copy_path


class _DecompressingStream(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self.path, self.expanded_bytes = path, 0
        self._resources = ExitStack()
        self.file = self._resources.enter_context(path.open("rb"))
        with _wrap_decompression_errors(path):
            self._content = self._resources.enter_context(_open_decompressor(path, self.file))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _wrap_decompression_errors(self.path):
            byte_count = self._content.readinto(buffer)
        self.expanded_bytes += byte_count
        check_expanded_size(self.path, self.expanded_bytes, self.file.tell())
        return byte_count

    def close(self) -> None:
        self._resources.close()
        super().close()


def _open_decompressor(path: Path, file: io.BufferedReader) -> Any:
    extension = path.suffix.lower()
    if extension == ".zip":
        archive = zipfile.ZipFile(file)
        return archive.open(_find_only_member(archive, path))
    if extension == ".zst":
        try:
            from compression import zstd
        except ImportError:
            raise PostNormError(f"{path}: reading Zstandard needs Python 3.14. Decompress the file first.") from None
        return zstd.open(file)
    opener: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}[extension]
    return opener(file)


def _find_only_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir()
        and not member.filename.startswith("__MACOSX/")
        and not Path(member.filename).name.lower().startswith((".", "_about", "readme", "license", "licence"))
    ]
    if len(members) != 1:
        names = ", ".join(repr(member.filename) for member in members[:5])
        raise PostNormError(f"{path} holds {len(members)} data files ({names}), not one. Extract the one to read.")
    return members[0]


@contextmanager
def _wrap_decompression_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_corrupt = isinstance(error, EOFError | RuntimeError | zlib.error | lzma.LZMAError | zipfile.BadZipFile)
        is_corrupt |= type(error).__name__ == "ZstdError" or (isinstance(error, OSError) and error.errno is None)
        if not is_corrupt:
            raise
        format_name = COMPRESSION_NAMES[path.suffix.lower()]
        raise PostNormError(f"{path}: truncated or corrupt {format_name} file ({error})") from error
