"""Make a private CA, and certificates for the controller and the switch, with `openssl`."""

import hashlib
import secrets
import ssl
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from spillway.api.values import IPAddress

_CA_DAYS = 3650
# Some browsers refuse a certificate that lasts longer.
_DAYS = 825
# OpenSSL 1.1 needs a config even for a request whose subject is given.
_REQUEST_CONFIG = "[req]\ndistinguished_name = subject\n[subject]\n"
_CA = "basicConstraints = critical, CA:true\nkeyUsage = critical, keyCertSign"
_SIGNED = "basicConstraints = CA:false\nauthorityKeyIdentifier = keyid"


class CertificateError(Exception):
    """The certificates could not be made. The message is for the user."""


def make_certificates(address: IPAddress) -> dict[str, str]:
    """Return the PEM text of NAME.pem and NAME.key, for `ca`, `controller` and `border`."""
    by_ca = f"-days {_DAYS} -CA ca.pem -CAkey ca.key"
    with TemporaryDirectory(prefix="spillway-") as name:
        folder = Path(name)
        (folder / "request.cnf").write_text(_REQUEST_CONFIG)
        _issue(folder, "ca", f"-days {_CA_DAYS} -signkey ca.key", _CA)
        _issue(folder, "controller", by_ca, f"{_SIGNED}\nsubjectAltName = IP:{address}")
        _issue(folder, "border", by_ca, f"{_SIGNED}\nsubjectAltName = DNS:border")
        made = sorted([*folder.glob("*.pem"), *folder.glob("*.key")])
        return {path.name: path.read_text() for path in made}


def fingerprint(certificate: str) -> str:
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).hexdigest()


def _issue(folder: Path, name: str, signing: str, extensions: str) -> None:
    (folder / "extensions.cnf").write_text(f"subjectKeyIdentifier = hash\n{extensions}\n")
    _openssl(
        folder,
        "req -new -config request.cnf -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
        f"-subj /CN=spillway-{name} -keyout {name}.key -out request",
    )
    _openssl(
        folder,
        f"x509 -req -in request -extfile extensions.cnf -set_serial {secrets.randbits(128)} "
        f"{signing} -out {name}.pem",
    )


def _openssl(folder: Path, arguments: str) -> None:
    command = ["openssl", *arguments.split()]
    try:
        subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
        )
    except OSError as error:
        raise CertificateError(
            f"an address beyond loopback needs TLS, and openssl cannot be run ({error.strerror}); "
            "install it"
        ) from None
    except subprocess.CalledProcessError as error:
        raise CertificateError(f"openssl made no certificate: {error.stderr.strip()}") from None
