"""Lines of users' text, and the one normal form that every text is put in."""

import codecs
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ..errors import PostNormError
from .compression import CHUNK_BYTES, open_decompressed

MAX_LINE_LENGTH = 2**24  # characters


def read_lines(path: Path | None) -> Iterator[str]:
    """The lines of a UTF-8 file, compressed or not, or of stdin, each ending in "\\n"."""
    return (line + "\n" for lines in read_line_batches(path) for line in lines)


def read_line_batches(path: Path | None) -> Iterator[list[str]]:
    """Lists of lines without their terminators, as soon as each arrives.

    LF and CRLF end a line. A lone CR does so only in a file whose lines end that way; elsewhere it is text.
    """
    pending, line_count, has_cr_terminators = "", 0, None
    try:
        for chunk in read_text_chunks(path):
            pending += chunk
            if has_cr_terminators is None and ("\n" in pending or "\r" in pending[:-1]):
                has_cr_terminators = uses_cr_terminators(pending)
            if "\r" in pending:
                pending = pending.replace("\r\n", "\n")
                if has_cr_terminators:  # a final CR may be the first half of a CRLF
                    pending = pending[:-1].replace("\r", "\n") + pending[-1]
            *lines, pending = pending.split("\n")
            if len(lines[0] if lines else pending) > MAX_LINE_LENGTH:
                raise PostNormError(
                    f"{path or 'stdin'}, line {line_count + 1}: over the limit of {MAX_LINE_LENGTH:,} characters"
                )
            if lines:
                line_count += len(lines)
                yield lines
    except EncodingError as error:
        raise PostNormError(f"{path or 'stdin'}, line {line_count + 1}: {error.reason}") from None
    if pending:
        yield [pending.removesuffix("\r")]


def uses_cr_terminators(start: str) -> bool:
    """Whether most line breaks at the start of a file are a lone CR."""
    return start[:-1].count("\r") > start.count("\r\n") + start.count("\n")


class EncodingError(PostNormError):
    def __init__(self, path: Path | None, byte: int) -> None:
        self.reason = f"the byte 0x{byte:02x} is not UTF-8 text. Save the file as plain UTF-8."
        super().__init__(f"{path or 'stdin'}: {self.reason}")


def read_text_chunks(path: Path | None) -> Iterator[str]:
    """The decoded content of a UTF-8 file or of stdin. The text before an invalid byte is yielded before the error."""
    decoder = codecs.getincrementaldecoder("utf-8-sig")()
    with open_decompressed(path) if path else open(sys.stdin.fileno(), "rb", closefd=False) as file:
        while True:
            data, invalid_byte = file.read1(CHUNK_BYTES), None
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                text, invalid_byte = error.object[: error.start].decode(), error.object[error.start]
            if "\0" in text:
                text, invalid_byte = text.partition("\0")[0], 0
            if text:
                yield text
            if invalid_byte is not None:
                raise EncodingError(path, invalid_byte)
            if not data:
                return


def normalize_text(text: str) -> str:
    """Composed accents (NFC), single plain spaces, and none at either end."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").split())


def format_excerpt(text: str, width: int = 80) -> str:
    """Users' text for a message: quoted, short, and with control characters escaped."""
    return repr(text if len(text) <= width else text[:width] + "…")
