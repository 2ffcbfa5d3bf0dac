"""Remake docs/dashboard.png from real transfers in the lab, with Zeek approving them.

Run as root: .venv/bin/python testing/screenshot.py [FOLDER for a dark and a narrow one too]
"""

import io
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from spillway.api.client import DEFAULT_URL, Client
from spillway_lab import gridftp, sandbox
from spillway_lab.lab import ALLOWED, OTHER, Settings, running
from spillway_lab.processes import wait_for
from support import browser

PICTURE = Path(__file__).parents[1] / "docs/dashboard.png"


def main():
    with running(Settings()) as lab:
        lab.download(gridftp.make_file(ALLOWED / "manifest.tar", 20_000_000)).wait()
        # Files with holes take no room, and outlast the picture.
        for file in (ALLOWED / "genome.bam", ALLOWED / "reads-0042.fastq", OTHER / "backup.tar"):
            with file.open("wb") as opened:
                opened.truncate(50 * 10**9)
            lab.copy("-p", "2", gridftp.url_of(file), "file:///dev/null")

        def under_way():
            rates = lab.api(Client.status).domains[0].rates
            busy = [s for s in lab.api(Client.shunts) if s.rate and s.bytes_out > 50e6]
            return len(busy) >= 2 and rates.firewall > 1e6

        wait_for("the transfers", under_way, timeout=60)
        with sync_playwright() as playwright:
            page = browser.launch(playwright).new_page(viewport={"width": 1360, "height": 900})
            page.goto(DEFAULT_URL)
            page.get_by_label("Token").fill(lab.token)
            page.keyboard.press("Enter")
            page.wait_for_selector("#shunts tbody tr")
            Image.open(io.BytesIO(page.screenshot())).save(PICTURE, optimize=True)
            for folder in map(Path, sys.argv[1:]):
                page.emulate_media(color_scheme="dark")
                page.screenshot(path=folder / "dark.png", full_page=True)
                page.set_viewport_size({"width": 400, "height": 1100})
                page.screenshot(path=folder / "narrow.png")


if __name__ == "__main__":
    sys.exit(main() if sandbox.is_inside() else sandbox.run([sys.executable, *sys.argv]))
