"""A throw-away certificate authority, and the credentials that `gsiftp://` needs."""

from pathlib import Path

from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import run

USER_NAME = "/O=Spillway Lab/CN=Alice Example"
ACCOUNT = "nobody"
_CA_NAME = "/O=Spillway Lab/CN=Lab CA"
_NEW = (
    "openssl",
    "req",
    "-x509",
    "-newkey",
    "rsa:2048",
    "-nodes",
    "-days",
    "1",
    "-config",
    "/dev/null",
)


class Authority:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._trusted = folder / "trusted"
        self._trusted.mkdir(parents=True)
        self._issue("ca", _CA_NAME, "basicConstraints=critical,CA:true", "keyUsage=keyCertSign")
        digest = run("openssl", "x509", "-noout", "-hash", "-in", folder / "ca.pem").strip()
        (self._trusted / f"{digest}.0").write_bytes((folder / "ca.pem").read_bytes())
        (self._trusted / f"{digest}.signing_policy").write_text(
            f"access_id_CA X509 '{_CA_NAME}'\n"
            "pos_rights globus CA:sign\n"
            "cond_subjects globus '\"/O=Spillway Lab/*\"'\n"
        )
        usage = "keyUsage=digitalSignature,keyEncipherment"
        hosts = ",".join(f"IP:{a}" for host in (DTN, REMOTE) for a in (host.ipv4, host.ipv6))
        self._issue("server", "/O=Spillway Lab/CN=server", usage, f"subjectAltName={hosts}")
        self._issue("user", USER_NAME, usage)
        (folder / "grid-mapfile").write_text(f'"{USER_NAME}" {ACCOUNT}\n')

    def environment(self, holder: str) -> dict[str, str]:
        """Return the environment for a Globus program that acts as the `server` or the `user`."""
        return {
            "X509_CERT_DIR": str(self._trusted),
            "X509_USER_CERT": str(self._folder / f"{holder}.pem"),
            "X509_USER_KEY": str(self._folder / f"{holder}.key"),
            "GRIDMAP": str(self._folder / "grid-mapfile"),
            "GLOBUS_GSSAPI_MIN_TLS_PROTOCOL": "TLS1_3_VERSION",
            "GLOBUS_GSSAPI_MAX_TLS_PROTOCOL": "TLS1_3_VERSION",
        }

    def _issue(self, holder: str, name: str, *extensions: str) -> None:
        stem, ca = self._folder / holder, self._folder / "ca"
        signer = [] if holder == "ca" else ["-CA", f"{ca}.pem", "-CAkey", f"{ca}.key"]
        added = [word for extension in extensions for word in ("-addext", extension)]
        run(*_NEW, "-subj", name, "-keyout", f"{stem}.key", "-out", f"{stem}.pem", *signer, *added)
