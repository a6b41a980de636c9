"""`stackreel top`"""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from stackreel.cli.exact import call_lines
from stackreel.cli.select import Select, query_options, show
from stackreel.cli.terminal import clean, duration, heading, location, screen_width, shorten, table, width_of
from stackreel.config.errors import StackreelError

_TITLES = {
    "cpu": "CPU",
    "gc": "GC",
    "lock": "LOCK",
    "io": "I/O",
    "sleep": "SLEEP",
    "gil": "GIL",
    "runnable": "QUEUE",
}
_TIMES = {"cpu": "CPU", "wall": "thread time", "gil": "GIL held"}
_ALWAYS = ("cpu", "gc", "lock", "io")  # the others are for wall mode
_MOST_COLUMNS = 4
_NAME_COLUMN = 30
_LIVE_SPAN = "10s"


@click.command()
@click.option(
    "--by",
    type=click.Choice(["function", "line", "package", "thread", "process", "task"]),
    default="function",
    show_default=True,
    help="What a row is.",
)
@click.option(
    "--charge-to-caller", is_flag=True, help="Count a library's time as that of your code that called it."
)
@click.option("--idle", is_flag=True, help="In wall mode, include threads that wait for work.")
@click.option(
    "--sort",
    type=click.Choice(["own", "self", "total"]),
    default="own",
    show_default=True,
    help="own lists your code first, and libraries after it.",
)
@click.option(
    "-n", "--limit", type=click.IntRange(0, 1 << 31), default=20, show_default=True, help="Rows; 0 is all."
)
@click.option(
    "--calls/--no-calls",
    default=None,
    help="Add exact counts from agents.  [default: with --trace or --file]",
)
@click.option("--live", is_flag=True, help=f"Refresh in place each second.  [default range: {_LIVE_SPAN}]")
@query_options
def top(select: Select, live: bool, as_json: bool, **options: Any) -> None:
    """Show where the time went."""
    if not live:
        show(select.ask("top", **options), as_json, render)
    elif select.file or select.at or select.until:
        raise click.UsageError("--live follows the present, so it takes no --file, --at or --until")
    else:
        select = select._replace(since=select.since or (None if select.trace else _LIVE_SPAN))
        _follow(lambda: select.ask("top", **options), as_json)


def _follow(ask: Callable[[], dict[str, Any]], as_json: bool) -> None:
    """Until Ctrl-C. In a pipe the answers come one after another."""
    answer = ask()
    in_place = sys.stdout.isatty() and not as_json
    problem = ""
    if in_place:
        click.echo("\x1b[2J", nl=False)
    while True:
        if in_place:
            columns, rows = shutil.get_terminal_size()
            lines = [problem] if problem else [*heading(answer["coverage"]), *render(answer)]
            screen = "\x1b[K\n".join(shorten(clean(line), columns) for line in lines[: rows - 1])
            click.echo(f"\x1b[H{screen}\x1b[K\n\x1b[J", nl=False)
        elif problem:
            click.echo(clean(problem), err=True)
        else:
            show(answer, as_json, lambda answer: iter([*render(answer), ""]))
        try:
            time.sleep(1)
            answer, problem = ask(), ""
        except StackreelError as error:  # the service or the daemon may be restarting
            problem = str(error)
        except KeyboardInterrupt:
            return


def render(answer: dict[str, Any]) -> Iterator[str]:
    if answer["exact"]:
        yield from call_lines(answer["exact"])
        yield from ("", "from samples, which also see the tracer at work:")
    yield from _sampled(answer)


def _sampled(answer: dict[str, Any]) -> Iterator[str]:
    whole, mode, by = answer["total"]["time"], answer["mode"], answer["by"]
    yield _summary(answer)
    if not answer["rows"]:
        return
    of_code = by in ("function", "line", "package")
    # The columns cover a row's calls as well, since own code waits inside libraries.
    weights = answer["total"]
    columns = [
        name
        for name in _TITLES
        if weights[name] and (name in _ALWAYS or (mode == "wall" and weights[name] >= whole / 20))
    ]
    if of_code and screen_width():
        columns = sorted(columns, key=lambda name: (name != "cpu", -weights[name]))[:_MOST_COLUMNS]
        columns.sort(key=list(_TITLES).index)

    def cells(row: dict[str, Any]) -> list[str]:
        shares = [
            _percent(row[part]["time"], whole) for part in (("self", "total") if of_code else ("self",))
        ]
        times = [duration(row["total"][name]) if row["total"][name] else "-" for name in columns]
        return [*shares, *times, str(row["pid"] or ""), "|"]

    header = [
        *(("SELF", "TOTAL") if of_code else (mode.upper() + "%",)),
        *(_TITLES[name] for name in columns),
    ]
    header += "PID" if by in ("thread", "process") else "", "|"
    starts = [line[:-1] for line in table(map(cells, answer["rows"]), ">" * len(header), header)]
    room = max(20, width - len(starts[0])) if (width := screen_width()) else None
    labels = ["SERVICE" if by == "process" else by.upper(), *_labels(answer["rows"], room)]
    lines = [start + label for start, label in zip(starts, labels, strict=True)]
    if answer["sort"] == "own" and (own := sum(row["own"] for row in answer["rows"])):
        if own < len(answer["rows"]):
            lines.insert(1 + own, "libraries and the rest:")
        lines.insert(1, "your code, by time in it and in the libraries that it calls:")
    yield ""
    yield from lines
    if answer["more"]:
        yield f"and {answer['more']:,} more; -n 0 shows all"
    if any(row["name"] == "[unsampled]" and row["self"]["time"] >= whole / 10 for row in answer["rows"]):
        yield "[unsampled] is CPU time that the kernel counted and no sample saw."


def _labels(rows: list[dict[str, Any]], room: int | None) -> Iterator[str]:
    """Names, then places in a column where there is room. What has to go first is a name's outer scopes."""
    pairs = [(clean(row["name"]), clean(location(row["file"], row["line"]))) for row in rows]
    column = min(_NAME_COLUMN, max(width_of(name) for name, _ in pairs))
    for name, place in pairs:
        while room and place and width_of(name + place) + 2 > room and "." in name.strip("."):
            name = name.partition(".")[2].removeprefix("<locals>.")
        if room and width_of(name + place) + 2 > room:
            place = shorten(place, max(room // 2, room - width_of(name) - 2))
            name = shorten(name, room - (width_of(place) + 2) * bool(place))
        indent = min(column, room - width_of(place) - 2) if room else column
        yield f"{name}{' ' * (indent - width_of(name))}  {place}"


def _summary(answer: dict[str, Any]) -> str:
    whole, coverage = answer["total"]["time"], answer["coverage"]
    rate = whole / max(1, coverage["last"] - coverage["first"])
    unit = {"cpu": "cores", "wall": "threads", "gil": "of one GIL"}[answer["mode"]]
    text = f"{_TIMES[answer['mode']]} {duration(whole)}, {rate:.2f} {unit}"
    if answer["idle"]:
        shown = "of it idle" if answer["idle_shown"] else "idle is hidden (--idle shows it)"
        text += f"; {duration(answer['idle'])} {shown}"
    return text


def _percent(part: int, whole: int) -> str:
    return f"{part / whole:.1%}".replace("100.0", "100") if part else "-"
