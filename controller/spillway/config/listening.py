"""What every listener has: an address, and TLS unless plain text is asked for by name."""

import hashlib
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn, Self

from pydantic import PlainValidator, StrictBool, model_validator

from spillway.api.settings import BadKey, ConfigError, Section, read_bytes
from spillway.model.units import Listen, ListenAddress


def _read_digests(value: object) -> frozenset[bytes]:
    texts = value if isinstance(value, list | tuple) else [value]
    plain = [text.replace(":", "") if isinstance(text, str) else "" for text in texts]
    if not 1 <= len(plain) <= 8 or not all(re.fullmatch("[0-9a-fA-F]{64}", t) for t in plain):
        raise ValueError("expected a SHA-256 digest of 64 hex digits, or a list of 1 to 8 of them")
    return frozenset(map(bytes.fromhex, plain))


# Several are valid together while one replaces another.
Digests = Annotated[frozenset[bytes], PlainValidator(_read_digests)]


class Tls(Section):
    certificate: Path
    key: Path


class MutualTls(Tls):
    # Peers must show a certificate that this has signed.
    ca: Path


class Listening(Section):
    listen: ListenAddress
    tls: Tls | None = None
    allow_plaintext: StrictBool = False

    @property
    def listens(self) -> bool:
        return True

    @model_validator(mode="after")
    def _check_exposure(self) -> Self:
        if self.tls and self.allow_plaintext:
            raise BadKey("allow_plaintext", "a listener with tls speaks nothing else; remove one")
        if self.listens and not (self.listen.host.is_loopback or self.tls or self.allow_plaintext):
            raise BadKey(
                "listen",
                f"{self.listen} is beyond loopback, and would not be encrypted; "
                "set tls, or ask for that with allow_plaintext = true",
            )
        return self


@dataclass(frozen=True)
class Endpoint:
    """A listener, with its certificates read."""

    address: Listen
    context: ssl.SSLContext | None = None
    # A digest of the CA that peers must have.
    trust: bytes = b""

    @property
    def terms(self) -> tuple[object, ...]:
        """While these stay the same, so may the connections that were let in on them."""
        return self.address, self.context is None, self.trust


def read_endpoint(name: str, section: Listening, folder: Path) -> Endpoint:
    if (tls := section.tls) is None:
        return Endpoint(section.listen)
    contents = {}
    for key, path in tls:
        try:
            contents[key] = read_bytes(folder / path)
        except ConfigError as error:
            raise BadKey(f"{name}.tls.{key}", str(error)) from None

    def refuse_passphrase() -> NoReturn:
        raise BadKey(f"{name}.tls.key", "it has a passphrase; remove that with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(folder / tls.certificate, folder / tls.key, refuse_passphrase)
    except OSError as error:
        why = str(getattr(error, "reason", None) or "both must be in PEM format")
        raise BadKey(
            f"{name}.tls",
            f"cannot use {tls.certificate} with the key {tls.key}: "
            + (why.lower().replace("_", " ") if why.isupper() else why),
        ) from None
    if not isinstance(tls, MutualTls):
        return Endpoint(section.listen, context)
    try:
        context.load_verify_locations(folder / tls.ca)
    except OSError:
        raise BadKey(f"{name}.tls.ca", f"{tls.ca} holds no certificate in PEM format") from None
    context.verify_mode = ssl.CERT_REQUIRED
    return Endpoint(section.listen, context, hashlib.sha256(contents["ca"]).digest())
