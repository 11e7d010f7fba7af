"""Get the text out of a plain-text, Markdown or PDF file."""

import io
from pathlib import Path
from typing import BinaryIO

MAX_FILE_BYTES = 50_000_000
MAX_PAGES = 300
MAX_CHARACTERS = 1_000_000
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def load_paper(path: str | Path) -> str:
    """The text of a paper. Markdown stays as it is, since its headings help the reader.

    Raises ValueError if the file is unreadable, holds no text, or is past a limit: 50 MB,
    300 pages or 1,000,000 characters.
    """
    try:
        with open(path, "rb") as file:
            return read_paper(file, str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error


def read_paper(file: BinaryIO, name: str) -> str:
    """As `load_paper`, for a file that is already open, such as standard input."""
    try:
        content = _read_bytes(file)
        is_pdf = content.lstrip().startswith(b"%PDF-") or name.lower().endswith(".pdf")
        text = _pdf_text(content) if is_pdf else _plain_text(content)
        check_size(text)
    except ValueError as error:
        raise ValueError(f"cannot read {name}: {error}") from error
    return text


def check_size(text: str) -> None:
    """Raise ValueError unless there is something to read, and not too much of it."""
    if not text.strip():
        raise ValueError("there is no text")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the text is longer than the limit of {MAX_CHARACTERS:,} characters")


def _read_bytes(file: BinaryIO) -> bytes:
    content = file.read(MAX_FILE_BYTES + 1)
    if not content:
        raise ValueError("it is empty, so there is no text")
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    return content


def _plain_text(content: bytes) -> str:
    from charset_normalizer import from_bytes

    decoded = from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise ValueError("it is not text (in UTF-8, UTF-16 or Windows-1252), Markdown or PDF")
    return text


def _pdf_text(content: bytes) -> str:
    try:
        from pypdf import PdfReader
    except ImportError:
        raise ValueError(
            "reading a PDF needs the extra advgen[pdf]. Add it with: pip install pypdf"
        ) from None

    try:
        pages = PdfReader(io.BytesIO(content)).pages
        too_long = len(pages) > MAX_PAGES
        text = "" if too_long else "\n".join(page.extract_text() for page in pages)
    except Exception as error:  # On damaged files pypdf also raises KeyError, TypeError and more.
        raise ValueError(f"the PDF is damaged or encrypted ({error})") from error
    if too_long:
        raise ValueError(f"the PDF is longer than the limit of {MAX_PAGES} pages")
    if not text.strip():
        raise ValueError("the PDF has no text layer; run OCR on it first")
    return text
