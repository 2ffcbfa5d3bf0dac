"""Makes, checks and finds the tokens by which clients prove who they are."""

import hashlib
import secrets
from collections.abc import Mapping
from pathlib import Path


def new_token() -> str:
    return secrets.token_hex(24)


def token_digest(token: str) -> bytes:
    """Return the digest that a config holds. A long random token needs no salt or slow hash."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def check_token(token: str) -> str:
    if not 16 <= len(token) <= 256 or not all("!" <= c <= "~" for c in token):
        raise ValueError("a token is one word of 16 to 256 printable ASCII characters")
    return token


def read_token(path: Path) -> str:
    try:
        return check_token(path.read_text(encoding="utf-8-sig", errors="replace").strip())
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def find_token(path: Path | None, environment: Mapping[str, str]) -> str:
    """Find a command's token. It is never an argument, because other users can read those."""
    if path is not None:
        return read_token(path)
    if "SPILLWAY_TOKEN" not in environment:
        if environment.get("SPILLWAY_TOKEN_FILE"):
            return read_token(Path(environment["SPILLWAY_TOKEN_FILE"]))
        raise ValueError(
            "no token: set SPILLWAY_TOKEN or SPILLWAY_TOKEN_FILE, or give --token-file"
        )
    try:
        return check_token(environment["SPILLWAY_TOKEN"].strip())
    except ValueError as error:
        raise ValueError(f"SPILLWAY_TOKEN: {error}") from None
