"""Rendering of the report as one self-contained HTML file."""

import re
from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from qfleet.results.formatting import format_count

_MEDIA_TYPES = {"png": "image/png", "pdf": "application/pdf", "json": "application/json", "csv": "text/csv"}


def _encode_data_url(data: bytes, name: str) -> str:
    return f"data:{_MEDIA_TYPES.get(name.rpartition('.')[2], 'text/plain')};base64,{b64encode(data).decode()}"


def _split_at_break_points(text: str) -> list[str]:
    """Split `text` where it may wrap, so that long names do not make a table wider than the page."""
    return re.split(r"(?<=[/:_])", text)


def render_page(**context: Any) -> str:
    """Return page.html.jinja rendered with the variables in `context`."""
    environment = Environment(
        loader=PackageLoader("qfleet.results.rendering", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "encode_data_url": _encode_data_url,
        "format_count": format_count,
        "split_at_break_points": _split_at_break_points,
    }
    return environment.get_template("page.html.jinja").render(context)
