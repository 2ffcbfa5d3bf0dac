"""Find the Zeek on this host, and the logs and scripts that zeekctl manages for it."""

import configparser
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

_USUAL_FOLDERS = ("/opt/zeek/bin", "/usr/local/zeek/bin")


class ZeekError(Exception):
    """Zeek is missing, or could not answer. The message is for the user."""


@dataclass(frozen=True)
class Installation:
    zeek: Path
    zeekpath: str
    log_dir: Path
    # This has the folders `site` and `auto`, as the last `zeekctl deploy` wrote them.
    deployed: Path
    site_scripts: tuple[str, ...]


def find_installation() -> Installation:
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), *_USUAL_FOLDERS])
    if (tool := shutil.which("zeek-config", path=path)) is None:
        raise ZeekError(f"Zeek is not on PATH or in {' or '.join(_USUAL_FOLDERS)}")
    asked = [tool, "--prefix", "--config_dir", "--zeekpath"]
    # `zeekctl config` would print the same, but only for a user who may write zeekctl's state.
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    try:
        prefix, config_dir, zeekpath = subprocess.check_output(asked, text=True).splitlines()
        config = Path(config_dir, "zeekctl.cfg")
        lines = config.read_text().splitlines() if config.exists() else []
        settings.read_file(["[zeekctl]", *map(str.strip, lines)], str(config))
    except (OSError, ValueError, subprocess.CalledProcessError, configparser.Error) as error:
        raise ZeekError(f"cannot read Zeek's settings: {error}") from None
    get = settings["zeekctl"].get
    return Installation(
        zeek=Path(tool).with_name("zeek"),
        zeekpath=zeekpath,
        log_dir=Path(get("LogDir", f"{prefix}/logs")),
        deployed=Path(get("SpoolDir", f"{prefix}/spool"), "installed-scripts-do-not-touch"),
        site_scripts=tuple(get("SitePolicyScripts", "local.zeek").split()),
    )
