"""Get the text out of a plain-text, Markdown or PDF file."""

import io
from pathlib import Path

MAX_FILE_BYTES = 50_000_000
MAX_PAGES = 300
MAX_CHARACTERS = 1_000_000


def load_paper(path: str | Path) -> str:
    """The text of a paper. Markdown stays as it is, since its headings help the reader.

    Raises ValueError if the file is unreadable, holds no text, or is past a limit: 50 MB,
    300 pages or 1,000,000 characters.
    """
    content = _read_bytes(Path(path))
    is_pdf = content.lstrip().startswith(b"%PDF-") or Path(path).suffix.lower() == ".pdf"
    try:
        text = _pdf_text(content) if is_pdf else _plain_text(content)
        check_size(text)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    return text


def check_size(text: str) -> None:
    """Raise ValueError unless there is something to read, and not too much of it."""
    if not text.strip():
        raise ValueError("there is no text")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the text is longer than the limit of {MAX_CHARACTERS:,} characters")


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if not content:
        raise ValueError(f"cannot read {path}: the file is empty")
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"cannot read {path}: larger than the limit of {MAX_FILE_BYTES:,} bytes")
    return content


def _plain_text(content: bytes) -> str:
    has_utf16_mark = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        text = content.decode("utf-16" if has_utf16_mark else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError("it is not text, Markdown or PDF")
    return text


def _pdf_text(content: bytes) -> str:
    try:
        from pypdf import PdfReader
    except ImportError:
        raise ValueError('a PDF needs pypdf: pip install "advgen[pdf]"') from None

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
