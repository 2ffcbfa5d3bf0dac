"""Sets up a daemon's log on standard error, as text or as one JSON object on each line."""

import json
import logging
from datetime import UTC, datetime

import click

log_option = click.option(
    "--log-format",
    envvar="SPILLWAY_LOG_FORMAT",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    show_envvar=True,
    help="How to write the log.",
)


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of ASCII JSON. The record's `fields` extra adds keys."""

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds")
        line = {
            "time": at.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        fields = getattr(record, "fields", {})
        return json.dumps(line | {k: v for k, v in fields.items() if k not in line}, default=str)


def start_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(JsonFormatter() if log_format == "json" else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    # Neither format shows these fields, and collecting them would cost time for every shunt.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
