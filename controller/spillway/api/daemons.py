"""What the daemons that connect to the controller share: their options, and their log of faults."""

import logging
from pathlib import Path

import click

from spillway.api.client import DEFAULT_URL
from spillway.api.values import printable

log = logging.getLogger(__name__)

url_option = click.option(
    "--url",
    envvar="SPILLWAY_URL",
    default=DEFAULT_URL,
    show_default=True,
    show_envvar=True,
    help="The URL of the controller's API. With a standby, give each one's, with commas between.",
)
token_option = click.option(
    "--token-file",
    type=click.Path(readable=False, path_type=Path),
    help="Read the token from this file. The default is SPILLWAY_TOKEN, "
    "or the file that SPILLWAY_TOKEN_FILE names.",
)


class Outage:
    """Logs a fault when it begins or changes, and not at each retry."""

    def __init__(self) -> None:
        self._last_message = ""

    def report(self, fault: Exception) -> None:
        if str(fault) != self._last_message:
            self._last_message = str(fault)
            log.warning("%s; trying again", printable(self._last_message))

    def end(self) -> None:
        self._last_message = ""
