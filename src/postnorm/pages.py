"""Self-contained HTML pages that hold users' text."""

import json
from importlib.resources.abc import Traversable
from typing import Any


def render_page(template: Traversable, data: Any) -> str:
    """Insert `data` into the template's script. The template must display strings only through `textContent`.

    Escaping "<" prevents a string from closing the script element.
    """
    serialized = json.dumps(data).replace("<", "\\u003c")
    return template.read_text(encoding="utf-8").replace("{/* data */}", serialized)
