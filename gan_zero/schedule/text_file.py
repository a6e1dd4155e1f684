"""The text of a schedule file, however an editor saved it."""

import codecs
import os
import re

from gan_zero.schedule.errors import did_you_mean, fault, show

MAX_FILE_BYTES = 256 * 1024
UNDECODABLE = "\ufffd"

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# With no mark, the zero bytes of the first character tell the encoding.
_ZERO_BYTE_PATTERNS = {
    rb"\0\0\0[^\0]": "utf-32-be",
    rb"[^\0]\0\0\0": "utf-32-le",
    rb"\0[^\0]": "utf-16-be",
    rb"[^\0]\0": "utf-16-le",
}
# Text pasted from a web page or a chat holds these, and nobody can see them.
_ODD_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_ZERO_WIDTH = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")


def read_text(path: str) -> str:
    """The file with plain spaces and line ends. Bytes that don't decode become `UNDECODABLE`."""
    data = _read_bytes(path)
    text = data.decode(_encoding(data), errors="replace")
    text = _ZERO_WIDTH.sub("", _ODD_SPACES.sub(" ", text))
    return re.sub("\r\r?\n|\r", "\n", text)


def _read_bytes(path: str) -> bytes:
    if "\n" in path or not path:
        raise fault("", f"{show(path)} is not a path.", "Pass the path of a YAML file, or the schedule as a mapping.")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        folder, name = os.path.split(os.path.abspath(path))
        neighbours = os.listdir(folder) if os.access(folder, os.R_OK) else []
        fix = f"{did_you_mean(name, set(neighbours) - {name})}Check the path; it was looked for in {folder}."
        raise fault(path, "there is no such file.", fix) from None
    except OSError as error:
        raise fault(path, f"can't be read: {error.strerror}.", "Pass the path of a readable YAML file.") from None
    if len(data) > MAX_FILE_BYTES:
        limit = f"{MAX_FILE_BYTES // 1024} KiB"
        raise fault(
            path, f"the file is larger than {limit}, the limit for a schedule.", "Check the path, or shorten the file."
        )
    return data


def _encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    for pattern, encoding in _ZERO_BYTE_PATTERNS.items():
        if re.match(pattern, data):
            return encoding
    return "utf-8"
