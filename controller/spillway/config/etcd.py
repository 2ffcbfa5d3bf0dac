"""The `[etcd]` section, with which several controllers elect a leader."""

import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, NoReturn, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StrictBool, model_validator

from spillway.api.settings import BadKey, ConfigError, Duration, Listed, Section, read_text
from spillway.api.values import Id
from spillway.config.listening import Endpoint, Listening

# These are OpenSSL's codes for a certificate that lacks a host's name, or its address.
_WRONG_HOST = 62, 64


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if "," in url:
        raise ValueError("expected one URL; give each its own quotes")
    if parts.scheme not in ("http", "https") or not parts.hostname or not parts.port:
        raise ValueError('expected a URL with a port, such as "https://10.255.0.251:2379"')
    if parts.username is not None or parts.path.strip("/"):
        raise ValueError("expected a URL with only a scheme, a host and a port")
    return f"{parts.scheme}://{parts.netloc}"


Url = Annotated[str, AfterValidator(_check_url)]


class EtcdConfig(Section):
    """The etcd cluster through which the controllers elect their leader and share its state."""

    endpoints: Annotated[tuple[Url, ...], Listed, Field(min_length=1, max_length=9)]
    """The client URL of each of etcd's members. Beyond loopback they need `https` or
    `allow_plaintext`."""
    name: Id | None = None
    """This controller's name. The default is the host's. A change takes a restart."""
    url: Url | None = None
    """The URL at which others reach this controller's API. The default follows from `api`."""
    prefix: Annotated[str, Field(pattern=r"^[!-~]{1,200}$")] = "/spillway/"
    """The start of the site's keys. Sites that share an etcd need different ones. A change takes
    a restart."""
    lease: Annotated[Duration, Field(ge=2, le=60)] = 2.0
    """How long the leader may be silent before a standby takes over, in whole seconds."""
    ca: Path | None = None
    """The PEM file of the CA that signed the members' certificates. The default is the system's
    CAs."""
    certificate: Path | None = None
    """The PEM file of a client certificate to show to etcd. It needs `key`."""
    key: Path | None = None
    """The PEM file of that certificate's private key, without a passphrase."""
    user: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    """The etcd user to sign in as. It needs `password_file`."""
    password_file: Path | None = None
    """A file that holds that user's password."""
    allow_plaintext: StrictBool = False
    """Allow an `http` endpoint beyond loopback."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for pair in (("certificate", "key"), ("user", "password_file")):
            for key, other in (pair, pair[::-1]):
                if getattr(self, other) and not getattr(self, key):
                    raise BadKey(key, f"missing; {other} needs it")
        for url in (url for url in self.endpoints if url.startswith("http:")):
            if self.ca or self.certificate:
                raise BadKey("endpoints", f"{url} would not use the certificates; write https")
            if not (self.allow_plaintext or _is_loopback(url)):
                raise BadKey(
                    "endpoints",
                    f"{url} is beyond loopback, and would not be encrypted; "
                    "use https, or ask for that with allow_plaintext = true",
                )
        if self.lease != int(self.lease):
            raise BadKey("lease", "etcd counts whole seconds")
        return self


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class EtcdAccess:
    """The section with its defaults filled in, and its files read."""

    config: EtcdConfig
    name: str
    url: str
    context: ssl.SSLContext
    password: str | None = field(repr=False)


def read_access(config: EtcdConfig, api: Listening, endpoint: Endpoint, folder: Path) -> EtcdAccess:
    def read(key: str) -> str | None:
        try:
            return read_text(folder / path) if (path := getattr(config, key)) else None
        except ConfigError as error:
            raise BadKey(f"etcd.{key}", str(error)) from None

    def refuse_passphrase() -> NoReturn:
        raise BadKey("etcd.key", "it has a passphrase; remove that with `openssl pkey`")

    texts = {key: read(key) for key in ("ca", "certificate", "key", "password_file")}
    try:
        context = ssl.create_default_context(cafile=folder / config.ca if config.ca else None)
    except OSError:
        raise BadKey("etcd.ca", f"{config.ca} holds no certificate in PEM format") from None
    if config.certificate and config.key:
        files = folder / config.certificate, folder / config.key
        try:
            context.load_cert_chain(*files, refuse_passphrase)
        except OSError:
            why = f"it must be in PEM format, and belong to the key {config.key}"
            raise BadKey("etcd.certificate", why) from None
    password = texts["password_file"]
    if password is not None and not (password := password.strip()):
        raise BadKey("etcd.password_file", "the file is empty")
    host = socket.gethostname()
    address = f"{host}:{api.listen.port}" if api.listen.host.is_unspecified else api.listen
    url = config.url or f"{'https' if api.tls else 'http'}://{address}"
    if api.tls and endpoint.context and url.startswith("https:"):
        named = urlsplit(url).hostname or ""
        if _lacks_name(endpoint.context, folder / api.tls.certificate, named):
            raise BadKey(
                "api.tls.certificate",
                f"it does not name {named}, so clients would refuse this controller; "
                "give each controller its own certificate, or set etcd.url to a name that it has",
            )
    return EtcdAccess(config, config.name or host, url, context, password)


def _lacks_name(listener: ssl.SSLContext, certificate: Path, host: str) -> bool:
    """Shake hands with the listener in memory, as a client that trusts its certificate."""
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(certificate)
    trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = trust.wrap_bio(back, there, server_hostname=host)
    try:
        for end in (client, listener.wrap_bio(there, back, server_side=True), client):
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError as error:
        return error.verify_code in _WRONG_HOST
    return False
