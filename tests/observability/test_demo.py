"""`make demo`, for its first seconds."""

import re
import subprocess
import sys

import httpx2
import psutil
import pytest

from tests.support import ROOT
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_the_demo_fills_the_dashboard_and_leaves_nothing_behind(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    log, command = tmp_path / "log", [sys.executable, ROOT / "examples" / "demo.py"]
    with log.open("w") as output, subprocess.Popen(command, cwd=scratch, stderr=output) as demo:
        try:
            link = wait_until(lambda: re.search(r"(http\S+)/\?token=\S+", log.read_text()), 90)
            with httpx2.Client(base_url=link[1], trust_env=False, timeout=30) as web:
                web.get(link[0])
                wait_until(lambda: "main <small" in web.get("/runs").text, 60, "a batch")
                wait_until(lambda: "helpdesk" in web.get("/spend").text, 60, "some spend")
            children = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.terminate()

    assert demo.returncode == 0 and "Traceback" not in log.read_text()
    assert psutil.wait_procs(children, 10)[1] == []
    assert list(scratch.iterdir()) == []
