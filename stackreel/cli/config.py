"""`stackreel config check|show`"""

import json

import click

from stackreel.cli import json_option
from stackreel.config.loading import PRESETS, as_table, as_toml, load_settings, settings_file
from stackreel.config.places import default_settings_file


@click.group()
def config() -> None:
    """Check or show settings."""


@config.command()
@click.argument("file", required=False)
def check(file: str | None) -> None:
    """Say whether the daemon would accept a settings file."""
    path = settings_file(file)
    load_settings(path)
    shown = click.format_filename(path or default_settings_file())
    click.echo(f"{shown} is fine" if path else f"there is no {shown}, so the defaults apply")


@config.command()
@click.argument("file", required=False)
@json_option
def show(file: str | None, as_json: bool) -> None:
    """Print the settings that result from a file or a preset, defaults included."""
    if file in PRESETS:
        table = as_table(load_settings(preset=file))
    else:
        table = as_table(load_settings(settings_file(file)))
    click.echo(json.dumps(table) if as_json else "\n".join(as_toml(table)).strip())
