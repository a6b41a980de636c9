"""From a TOML file to Settings. Every error names the file, the key, and what was expected."""

import os
import pwd
import re
import tomllib
from collections.abc import Iterator
from typing import Any

import msgspec

from stackreel.config import places
from stackreel.config.errors import StackreelError
from stackreel.config.fields import Location
from stackreel.config.settings import Settings
from stackreel.config.units import Duration, Share, Size

PRESETS = ("default", "profile")
MAX_FILE_SIZE = 1 << 20

_PLAIN_WORDS = {
    "`object`": "a table",
    "`array`": "a list",
    "`str` of length >= 1": "text that is not empty",
    "`str`": "text in quotes",
    "`int | str`": "a name or a number",
    "`int`": "a whole number",
    "`float`": "a number",
    "`bool`": "true or false",
    ">=": "of at least",
    "<=": "of at most",
}


def settings_file(given: str | None) -> str | None:
    """The file that was named, or else the usual one if it exists."""
    if given:
        return os.path.abspath(os.path.expanduser(given))
    usual = places.default_settings_file()
    return usual if os.path.lexists(usual) else None


def load_settings(path: str | None = None, preset: str = "default") -> Settings:
    """The keys in the file at `path`, over those of the preset that it names, over the defaults."""
    given = _read(path) if path else {}
    preset = given.pop("preset", preset)
    if preset not in PRESETS:
        raise StackreelError(f'{path}: preset: expected "default" or "profile", got {_shown(preset)}')
    table: dict[str, Any] = {
        "daemon": {"socket": places.default_socket()},
        "storage": {"directory": places.default_directory()},
    }
    for name in dict.fromkeys(("default", preset)):
        table = _merged(table, _read(os.path.join(os.path.dirname(__file__), f"{name}.toml")))
    table = _merged(table, given)

    def convert(kind: type, value: object) -> object:
        if kind in (Duration, Size, Share):
            return kind.parse(value)
        return _location(value, os.path.dirname(path or ""))

    try:
        settings = msgspec.convert(table, Settings, dec_hook=convert)
    except msgspec.ValidationError as error:
        raise StackreelError(f"{path}: {_reworded(str(error), table)}") from None
    for number, target in enumerate(settings.targets):
        if target.user is not None and user_id(target.user) is None:
            raise StackreelError(
                f"{path}: targets[{number}].user: expected a user of this host, got {_shown(target.user)}"
            )
    return settings


def user_id(user: str | int) -> int | None:
    if isinstance(user, int) or (user.isascii() and user.isdigit()):
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return None


def as_table(settings: Settings) -> dict[str, Any]:
    table: dict[str, Any] = msgspec.to_builtins(settings, enc_hook=str)
    return table


def as_toml(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    sections = []
    for key, value in table.items():
        if isinstance(value, dict):
            sections.append((f"[{prefix}{key}]", key, value))
        elif value and isinstance(value, list | tuple) and isinstance(value[0], dict):
            sections += [(f"[[{prefix}{key}]]", key, item) for item in value]
        elif value is not None:
            yield f"{key} = {_shown(value)}"
    for heading, key, section in sections:
        yield from ("", heading, *as_toml(section, f"{prefix}{key}."))


def _read(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise StackreelError(f"{path}: {error.strerror}; name a settings file that can be read") from None
    except UnicodeDecodeError:
        raise StackreelError(f"{path}: expected UTF-8 text; save the file in that encoding") from None
    if len(text) > MAX_FILE_SIZE:
        raise StackreelError(f"{path}: expected a settings file of at most {Size(MAX_FILE_SIZE)}")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        source = text.rstrip().split("\n")[int(line[1]) - 1 if line else -1 :][:1]
        key = re.match(r"\s*([\w.]+)\s*[=:]", "".join(source))  # not the value, which may be a password
        remedy = 'write each key once, as key = value, and text in straight quotes, as in max_age = "7d"'
        if "\N{NO-BREAK SPACE}" in "".join(source):  # as pasted from a web page; no editor shows it
            remedy = "that line has a no-break space, so type its spaces again"
        raise StackreelError(
            f"{path}: {key[1] + ': ' if key else ''}not valid TOML: {error}; {remedy}"
        ) from None


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: base[key] | value if isinstance(value, dict) and key in base else value
        for key, value in changes.items()
    }


def _location(value: object, beside: str) -> Location:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"expected a path in quotes, got {_shown(value)}")
    path = os.path.expanduser(value)
    if path.startswith(("~", "$")):
        raise ValueError(
            f"expected a path with no variable or unknown user at its start, got {_shown(value)}"
        )
    return Location(os.path.abspath(os.path.join(beside, path)))


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"
    return msgspec.json.encode(value).decode()[:4096]


def _reworded(message: str, table: dict[str, Any]) -> str:
    import difflib

    from msgspec import inspect

    problem, _, place = message.partition(" - at `$.")
    key = place.removesuffix("`")
    value: Any = table
    schema: Any = inspect.type_info(Settings)
    kind = schema
    for name, index in re.findall(r"(\w+)|\[(\d+)\]", key):
        if isinstance(kind, inspect.StructType):
            kind = next(field.type for field in kind.fields if field.encode_name == name)
        else:
            kind = getattr(kind, "item_type", None)
        if isinstance(kind, inspect.UnionType):
            kind = kind.types[0]
        value = value[name or int(index)]
    inside = f"{key}." if key else ""

    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        known = [field.encode_name for field in kind.fields]
        sections = [field for field in schema.fields if isinstance(field.type, inspect.StructType)]
        if home := [s.name for s in sections if any(field.name == unknown[1] for field in s.type.fields)]:
            hint = f"it belongs under [{home[0]}]"
        elif close := difflib.get_close_matches(unknown[1].lower(), known, 1):
            hint = f"did you mean {close[0]}?"
        else:
            hint = f"expected one of {', '.join(known)}"
        return f"{inside}{unknown[1]}: unknown key; {hint}"
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return f"{inside}{missing[1]}: missing; this table needs it"
    if isinstance(kind, inspect.LiteralType):
        return f"{key}: expected {' or '.join(map(_shown, kind.values))}, got {_shown(value)}"
    if isinstance(kind, inspect.CollectionType) and isinstance(value, dict):
        return f"{key}: expected [[{key}]], with two brackets"
    if problem.startswith("Expected "):
        expected = problem.removeprefix("Expected ").partition(", got")[0].replace(" | null", "")
        for words, plain in _PLAIN_WORDS.items():
            expected = expected.replace(words, plain)
        return f"{key}: expected {expected.removesuffix('.0')}, got {_shown(value)}"
    return f"{key}: {problem}" if key else problem
