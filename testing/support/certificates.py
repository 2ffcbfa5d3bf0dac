"""Makes temporary CAs and certificates, and turns TLS on in the lab."""

import asyncio
import hashlib
import ssl

from spillway.api.client import Client
from spillway_lab.firewall import CONTROLLER_ADDRESS
from spillway_lab.lab import FOLDER
from spillway_lab.processes import run
from support.daemons import reload

SECURE_URL = "https://127.0.0.1:8653"
_NEW = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"


def issue(folder, name, signer=None, addresses=("127.0.0.1",)):
    """Write NAME.pem and NAME.key, and return the fingerprint. With no signer, it is a CA."""
    if signer is None:
        signing, extensions = [], ["basicConstraints=critical,CA:true", "keyUsage=keyCertSign"]
    else:
        signing = ["-CA", folder / f"{signer}.pem", "-CAkey", folder / f"{signer}.key"]
        extensions = ["subjectAltName=" + ",".join(f"IP:{each}" for each in addresses)]
    files = "-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem"
    added = [word for extension in extensions for word in ("-addext", extension)]
    run(*_NEW.split(), "-config", "/dev/null", "-subj", f"/CN={name}", *files, *signing, *added)
    der = ssl.PEM_cert_to_DER_cert((folder / f"{name}.pem").read_text())
    return hashlib.sha256(der).hexdigest()


def trusting(folder, name="ca"):
    return ssl.create_default_context(cafile=folder / f"{name}.pem")


def turn_tls_on(lab):
    """Make the lab's API use TLS, with a certificate from the CA in the lab's ca.pem."""
    issue(FOLDER, "ca")
    issue(FOLDER, "controller", "ca", ["127.0.0.1", CONTROLLER_ADDRESS])
    tls = {"certificate": "controller.pem", "key": "controller.key"}
    reload(lab, lambda config: config["api"].update(allow_plaintext=False, tls=tls))

    async def ask(call):
        async with Client(SECURE_URL, lab.token, trusting(FOLDER)) as client:
            return await call(client)

    lab.api = lambda call: asyncio.run(ask(call))
