"""Puts the files in static/ together as one HTML page that may load nothing else."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_STATIC = Path(__file__).with_name("static")
_FLAME_SCRIPTS = ["common.js", "tree.js", "flame.js"]


def flame_page(title: str, summary: str, graph: Mapping[str, Any]) -> bytes:
    data = {"title": title, "summary": summary, "graph": graph}
    return _page("standalone.html", ["flame.css"], [*_FLAME_SCRIPTS, "standalone.js"], data, "'none'")


def site_page(data: Mapping[str, Any]) -> bytes:
    scripts = [*_FLAME_SCRIPTS, "axis.js", "timeline.js", "lanes.js", "tables.js", "state.js", "site.js"]
    return _page("site.html", ["flame.css", "site.css"], scripts, data, "'self'")


def _page(body: str, styles: Sequence[str], scripts: Sequence[str], data: Any, connect: str) -> bytes:
    style, script = _read(*styles), _read(*scripts)
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        f"img-src data:; connect-src {connect}; base-uri 'none'; form-action 'none'"
    )
    # Inside a script element only `<` can begin markup. The rest of the escaping is JSON's own.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    icon = base64.b64encode(_read("icon.svg").encode()).decode()
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Stackreel</title>
<link rel="icon" href="data:image/svg+xml;base64,{icon}">
<style>{style}</style>
{_read(body)}<script type="application/json" id="page">{text}</script>
<script>{script}</script>
</html>
""".encode()


def _read(*names: str) -> str:
    return "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in names)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
