"""The guest's texts and pictures, made safe to show.

A notebook runs what it is shown, with the user's rights, so no markup of the guest's passes.
"""

import base64
import binascii
from html import escape
from html.parser import HTMLParser

_PICTURES = {"image/png": b"\x89PNG\r\n\x1a\n", "image/jpeg": b"\xff\xd8\xff"}
_TEXT_LIMIT = 20_000
_TABLE_LIMIT = 200_000
_TABLE_TAGS = ("table", "thead", "tbody", "tfoot", "tr", "th", "td")


def picture_type(data: bytes) -> str | None:
    return next((mime for mime, start in _PICTURES.items() if data.startswith(start)), None)


def picture_in(formats: dict[str, str]) -> bytes | None:
    """Of one of a cell's values."""
    for mime in _PICTURES:
        try:
            if picture_type(data := base64.b64decode(formats.get(mime, ""))):
                return data
        except (binascii.Error, ValueError):
            continue
    return None


def printable(text: str) -> str:
    """So that the guest cannot steer the terminal that shows a traceback."""
    return "".join(each if each.isprintable() or each in "\n\t" else repr(each)[1:-1] for each in text)


def shorten(text: str, limit: int) -> str:
    """Keeps both ends, since an error is mostly at the last."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[len(text) - half :]}"


class _Table(HTMLParser):
    """Writes a table anew from its shape and its texts."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.open: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "table" or (tag in _TABLE_TAGS and self.open):
            spans = [
                f' {name}="{int(value)}"'
                for name, value in attrs
                if name in ("colspan", "rowspan") and value and value.isdecimal() and len(value) < 4
            ]
            self.parts.append(f"<{tag}{''.join(spans)}>")
            self.open.append(tag)

    def handle_endtag(self, tag: str) -> None:
        if self.open[-1:] == [tag]:
            self.parts.append(f"</{self.open.pop()}>")

    def handle_data(self, data: str) -> None:
        if self.open:
            self.parts.append(escape(data))


def _table(markup: str) -> str:
    table = _Table()
    try:
        table.feed(markup if len(markup) <= _TABLE_LIMIT else "")
    except AssertionError:  # The parser's word for a declaration that it cannot read.
        return ""
    return "".join(table.parts) + "".join(f"</{tag}>" for tag in reversed(table.open))


def html_of_text(text: str, style: str = "") -> str:
    return f'<pre style="{style}">{escape(shorten(text, _TEXT_LIMIT))}</pre>' if text else ""


def html_of_picture(data: bytes | None) -> str:
    mime = picture_type(data or b"")
    return f'<img src="data:{mime};base64,{base64.b64encode(data).decode()}">' if data and mime else ""


def html_of_value(value: dict[str, str]) -> str:
    table = value.get("text/html", "")
    return html_of_picture(picture_in(value)) or _table(table) or html_of_text(value.get("text/plain", ""))
