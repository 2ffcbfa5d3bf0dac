"""The keys that every listener has: an address, and TLS unless plain text is asked for by name."""

import hashlib
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from pydantic import StrictBool, model_validator

from spillway.api.settings import BadKey, ConfigError, Section, read_bytes
from spillway.model.units import Listen, ListenAddress


class Tls(Section):
    certificate: Path
    """The PEM file of the listener's certificate, followed by any intermediate ones."""
    key: Path
    """The PEM file of the certificate's private key, without a passphrase."""


class MutualTls(Tls):
    ca: Path
    """The PEM file of the CA that must have signed each switch's certificate."""


class Listening(Section):
    listen: ListenAddress
    tls: Tls | None = None
    """The certificate and key for TLS. Without this, the listener speaks plain text."""
    allow_plaintext: StrictBool = False
    """Allow an address beyond loopback without TLS."""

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
    """A listener's address and its loaded certificates."""

    address: Listen
    context: ssl.SSLContext | None = None
    # A digest of the CA that must have signed the peers' certificates.
    trust: bytes = b""

    @property
    def terms(self) -> tuple[object, ...]:
        """The settings whose change makes a reload close the listener's open connections."""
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
