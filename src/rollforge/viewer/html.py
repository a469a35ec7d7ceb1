"""Assembles the page as a single HTML document, for both the server and an exported report.

Its Content Security Policy allows only the bundled script and style, and requires Trusted Types, so logged text is
never parsed as HTML.
"""

import hashlib
from base64 import b64encode
from pathlib import Path

import orjson

REPORT_HEADER = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="rollforge view">\n'
_STATIC = Path(__file__).parent / "static"
_STYLES = ("uplot/uPlot.min.css", "page.css")
_SCRIPTS = (
    "uplot/uPlot.iife.min.js",
    "dom.js",
    "numbers.js",
    "route.js",
    "source.js",
    "axes.js",
    "chart.js",
    "seeds.js",
    "curves.js",
    "messages.js",
    "group.js",
    "episodes.js",
    "findings.js",
    "app.js",
)


def render_page(report: object = None) -> str:
    """Return the page's HTML. With `report`, that data is embedded and the page can make no network request."""
    style = "\n".join(map(_read_static_file, _STYLES))
    script = "\n".join([f"/* uPlot: {_read_static_file('uplot/LICENSE')}*/", *map(_read_static_file, _SCRIPTS)])
    policy = (
        f"default-src 'none'; script-src '{_compute_csp_hash(script)}'; style-src '{_compute_csp_hash(style)}'; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    if report is None:
        policy += "; connect-src 'self'"
    data = orjson.dumps(report).decode().replace("<", "\\u003c")
    return (
        f'{REPORT_HEADER}<meta http-equiv="Content-Security-Policy" content="{policy}">\n<style>{style}</style>\n'
        f'{_read_static_file("page.html")}<script type="application/json" id="report">{data}</script>\n'
        f"<script>{script}</script>\n"
    )


def _read_static_file(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _compute_csp_hash(text: str) -> str:
    return "sha256-" + b64encode(hashlib.sha256(text.encode()).digest()).decode()
