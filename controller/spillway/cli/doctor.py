"""The command `spillway doctor`."""

import click


@click.command()
def doctor() -> None:
    """Check every link from Zeek to the switch, and say what to fix."""
    raise click.ClickException("this command is not written yet")
