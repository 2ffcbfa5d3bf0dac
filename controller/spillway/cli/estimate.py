"""The command `spillway estimate`."""

import click


@click.command()
def estimate() -> None:
    """Estimate from conn.log what Spillway would take off the firewall and the sensors."""
    raise click.ClickException("this command is not written yet")
