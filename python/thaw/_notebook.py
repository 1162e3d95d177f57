"""A result as HTML. A notebook runs what it is shown, with the user's rights, so no markup of the guest's passes."""

import base64
from html import escape
from html.parser import HTMLParser

from ._result import Result, picture_in, picture_type, shorten

_TEXT_LIMIT = 20_000
_TABLE_LIMIT = 200_000
_MOST_ITEMS = 50
_TABLE_TAGS = ("table", "thead", "tbody", "tfoot", "tr", "th", "td")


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


def _text(text: str, style: str = "") -> str:
    return f'<pre style="{style}">{escape(shorten(text, _TEXT_LIMIT))}</pre>' if text else ""


def _picture(data: bytes | None) -> str:
    mime = picture_type(data or b"")
    return f'<img src="data:{mime};base64,{base64.b64encode(data).decode()}">' if data and mime else ""


def render(result: Result) -> str:
    parts = [_text(result.stdout), _text(result.stderr, "color: #c33")]
    for value in result.results[:_MOST_ITEMS]:
        parts.append(
            _picture(picture_in(value)) or _table(value.get("text/html", "")) or _text(value.get("text/plain", ""))
        )
    for artifact in list(result.artifacts.values())[:_MOST_ITEMS]:
        parts += _text(f"{artifact.path} ({artifact.size} bytes)"), _picture(artifact.data)
    parts.append(_text(result.problem or "", "color: #c33; font-weight: bold"))
    parts.append(f"<small>{escape(result.status)} after {result.metrics.wall_ms:.0f} ms</small>")
    return f"<div>{''.join(parts)}</div>"
