"""Read Zeek's JSON logs while they are being written."""

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def read_log(path: Path) -> list[Row]:
    if not path.exists():
        return []
    # What follows the last newline is a row that Zeek has not finished.
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
