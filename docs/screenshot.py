"""`make screenshot`: run the demo until its charts are full, and save the README's picture."""

import io
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

DOCS = Path(__file__).parent
SECONDS = 280  # In the demo's second outage.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def main() -> None:
    command = [sys.executable, DOCS.parent / "examples" / "demo.py"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as demo:
        try:
            links = (re.search(r"http\S+token=\S+", line) for line in demo.stderr)
            link, taken_at = next(filter(None, links))[0], time.monotonic() + SECONDS
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(
                    executable_path=shutil.which("chromium"), args=OFFLINE
                )
                size = {"width": 1280, "height": 400}
                page = browser.new_page(viewport=size, device_scale_factor=1.25)
                time.sleep(max(0, taken_at - time.monotonic()))
                page.goto(f"{link}&range=5m")
                picture = Image.open(io.BytesIO(page.screenshot(full_page=True)))
        finally:
            demo.terminate()
    picture.save(DOCS / "dashboard.png", optimize=True)


if __name__ == "__main__":
    main()
