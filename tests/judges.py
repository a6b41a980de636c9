"""Readers that are not ours. scripts/install-test-tools.sh puts them in .tools/."""

import contextlib
import json
import shutil
import subprocess
from urllib.parse import urlsplit

import jsonschema
from playwright.sync_api import expect, sync_playwright
from support import ROOT, require

TOOLS = ROOT / ".tools"
PATIENCE = 60_000  # milliseconds
expect.set_options(timeout=PATIENCE)

# Each tries to end a script, a folded line or a JSON string, or to take over a terminal.
HOSTILE_NAMES = [
    "</script><script>window.harmed=1</script>",
    "<img src=x onerror=window.harmed=1><!--",
    'a;b "c" \\ 7\nd',
    "\x1b]0;title\x07\x1b[2J\x9b31m\u202eé漢",
]


def is_text(output):
    return all(line.isprintable() for line in output.split("\n"))


def tool(name):
    return require((TOOLS / name).exists() and TOOLS / name, f"{name} of scripts/install-test-tools.sh")


def go_pprof(path, *options):
    done = subprocess.run(
        [tool("go/bin/go"), "tool", "pprof", *options, path], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def check_speedscope(text):
    document = json.loads(text)
    jsonschema.validate(document, json.loads(tool("speedscope-schema.json").read_text()))
    return document


@contextlib.contextmanager
def chromium():
    """It can reach nothing but loopback. While it is open, no asyncio test can run."""
    path = require(shutil.which("chromium") or shutil.which("chromium-browser"), "chromium")
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextlib.contextmanager
def watched_page(browser, home, **options):
    """A page that fails the test on an error, a target's markup, or a request for anything but `home`."""
    options = {"viewport": {"width": 1280, "height": 800}, "timezone_id": "UTC"} | options
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda note: "Content Security Policy" in note.text and faults.append(note.text))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        yield page
        assert faults == []
        assert page.evaluate("[window.harmed, document.images.length]") == [None, 0]


@contextlib.contextmanager
def perfetto_reader(text):
    """Loads a trace into Perfetto's UI, and gives a function from SQL to its trace processor's rows."""
    folder = tool("perfetto")

    def serve(route):
        url = urlsplit(route.request.url)
        file = folder / (url.path[1:] or "index.html")
        route.fulfill(path=file) if url.netloc == "localhost" and file.is_file() else route.abort()

    with chromium() as browser:
        context = browser.new_context(service_workers="block", viewport={"width": 1400, "height": 900})
        context.route("**/*", serve)
        page = context.new_page()
        page.set_default_timeout(PATIENCE)
        page.goto("http://localhost/")
        page.locator("input.trace_file").set_input_files(
            {"name": "trace.json", "mimeType": "application/json", "buffer": text.encode()}
        )
        page.wait_for_function("() => window.app.trace")

        def sql(query):
            return [tuple(row) for row in page.evaluate(_RUN_QUERY, query)]

        sql.page = page
        assert sql("select name, value from stats where value > 0 and severity != 'info'") == []
        yield sql


_RUN_QUERY = """async (query) => {
  const result = await window.app.trace.engine.query(query);
  const rows = [];
  for (const row = result.iter({}); row.valid(); row.next()) {
    const values = result.columns().map((name) => row.get(name));
    rows.push(values.map((value) => (typeof value == "bigint" ? Number(value) : value)));
  }
  return rows;
}"""
