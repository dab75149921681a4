"""Reading the text that a language model is fine-tuned on."""

import codecs
from pathlib import Path

BYTE_ORDER_MARKS = {  # UTF-32's first: its little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with plain line ends and no byte order mark."""
    data = path.read_bytes()
    marked = (name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark))
    encoding = next(marked, encoding or "utf-8")
    advice = "If it is plain text, name its encoding, such as --encoding cp1252 or utf-16-le."
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise ValueError(f"there is no text encoding named {encoding!r}") from error
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{path} is not {encoding} text: line {line} has the byte {data[error.start]:#04x}. "
            + advice
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not {encoding} text. {advice}")
    # Files that were joined have marks in the middle too.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
