"""Compares what Spillway answers with what an earlier version answered.

`make record` writes the files in recorded/. They are never edited.
"""

import json
import os
import re
from pathlib import Path

FOLDER = Path(__file__).with_name("recorded")
# These fields hold sentences for people, which may be reworded. So does a refusal's `reason`.
SENTENCES = {"problem", "warning", "return_warning", "store_problem", "faults", "lost", "errors"}
SENTENCES |= {"notes", "warnings", "detail", "ipv6", "multicast"}
# These differ from one run to the next.
VARYING = {"seconds_left", "secret", "feed", "token_sha256", "version", "mac_addr", "seq"}
# These depend on when the switch was last read.
MEASURED = {"bytes_complete", "rate", "sensor_rate", "lan", "wan", "bypass"}
_RANDOM_ID = re.compile(r"\b(scipass|revoke)-[0-9a-f]{10,}")
_COMMENT = re.compile(r"^#.*\n", re.MULTILINE)


def stable(value, key=""):
    """Replace the sentences, times and random parts of a JSON value by their kinds."""
    if isinstance(value, dict):
        refusal = "code" in value and value.get("reason")
        masked = {name: stable(each, name) for name, each in value.items()}
        return masked | {"reason": "<text>"} if refusal else masked
    if isinstance(value, list):
        items = [stable(each, key) for each in value]
        # Refusals reach the audit trail a moment late, so their place among other events varies.
        if key == "events":
            return sorted(items, key=lambda event: event["event"] == "refused")
        # The order of the policies follows their measured rates.
        return sorted(items, key=str) if key == "policies" else items
    if value and key in SENTENCES and isinstance(value, str):
        return "<text>"
    if (value and key in VARYING) or (isinstance(value, bool | float) and key in MEASURED):
        return f"<{type(value).__name__}>"
    if isinstance(value, str):
        return _RANDOM_ID.sub(r"\1-<random>", _COMMENT.sub("", value))
    if isinstance(value, float) and 1e9 < value < 1e10:
        return "<time>"
    return value


def differences(old, new, where=""):
    """Describe all that is changed or lost. A field that is added is no difference."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from differences(old[key], new[key], f"{where}/{key}")
            else:
                yield f"{where}/{key} is lost"
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) == len(new):
            for index, pair in enumerate(zip(old, new, strict=True)):
                yield from differences(*pair, f"{where}/{index}")
        else:
            lost, added = [v for v in old if v not in new], [v for v in new if v not in old]
            yield f"{where} had {len(old)} items and has {len(new)}: lost {lost}, added {added}"
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield f"{where} was {old!r} and is {new!r}"


def assert_as_recorded(name, answers):
    path = FOLDER / f"{name}.json"
    if os.environ.get("RECORD"):
        assert os.environ.get("SPILLWAY_COMMIT"), "a recording is made only from a named commit"
        path.write_text(json.dumps(answers, indent=1) + "\n")
    found = list(differences(json.loads(path.read_text()), answers))
    assert not found, "\n".join(found)
