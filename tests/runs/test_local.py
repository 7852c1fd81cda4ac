"""`sluiceway.local()`, in a script and in a notebook."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import psutil
import pytest
from hatchling.build import build_wheel
from nbclient import NotebookClient

import sluiceway
from sluiceway import ConfigError, Settings
from tests.support import ROOT
from tests.support import analyst as commands
from tests.support.waiting import wait_until


@pytest.fixture
def analyst(tmp_path):
    with commands.Analyst(tmp_path) as analyst:
        yield analyst


def parts():
    """The processes of the embedded stacks that this process has started."""
    children = psutil.Process().children()
    return [each for each in children if "embedded" in " ".join(each.cmdline())]


def test_a_simulation_in_a_running_loop_keeps_nothing_and_ends_when_it_is_dropped(analyst):
    async def cell():
        job = sluiceway.local(Settings(), simulate=True).submit("Hello")
        gc.collect()  # The job alone keeps the stack up.
        return job.result(60), len(parts())

    reply, processes = asyncio.run(cell())
    gc.collect()

    assert (reply.model, processes, parts()) == ("simulated", 2, [])
    assert analyst.sim.totals.calls == 0
    assert not Path(".sluiceway").exists()


def test_a_wait_is_notified_of_the_result_and_need_not_poll_for_it(analyst, monkeypatch):
    monkeypatch.setattr("sluiceway.queue.watcher.ASK_EVERY_S", 10**9)
    analyst.sim.configure(latency=0.5)  # Past the one look at SQL with which a wait begins.
    with sluiceway.local() as client, ThreadPoolExecutor() as threads:
        # A timeout of its own would end with a last look at SQL.
        waiting = threads.submit(client.submit("Hello").result)
        try:
            assert waiting.result(60).text.endswith("Hello")
        finally:
            client.close()


def test_with_no_model_it_says_so_and_leaves_nothing(analyst):
    with pytest.raises(ConfigError, match="SLUICEWAY_MODEL"):
        sluiceway.local(Settings(providers={}))
    assert parts() == []


@pytest.mark.slow
def test_answers_of_another_model_are_kept_with_a_warning_until_they_are_redone(analyst):
    rows, sim = [{"prompt": letter} for letter in "abc"], analyst.sim
    command = ["run", commands.save("in.jsonl", *rows), "--run", "r"]
    with sluiceway.local() as first:
        first.run(rows[:2], name="r")
        analyst.configure({"model": "sim-2"})
        with sluiceway.local() as second, pytest.warns(UserWarning) as warned:
            assert list(second.run(rows, name="r")[2].values())[1].endswith("c")
    assert str(warned[0].message) == (
        "2 rows kept from before were answered by sim, and the route now has sim-2. "
        "To ask again, add redo=True."
    )
    assert (sim.totals.calls, parts()) == (3, [])
    with pytest.raises(ConfigError, match="closed"):
        first.submit("Hello")

    redone = commands.sluiceway(*command, "--redo")

    assert [row["model"] for row in commands.parsed(redone.stdout)] == ["sim-2"] * 3
    assert sim.totals.calls == 5
    assert "kept from before" not in commands.sluiceway(*command, "--dry-run").stderr
    analyst.configure({"model": "sim-2", "params": {"seed": 7}})
    warning = commands.sluiceway(*command, "--dry-run").stderr
    assert "3 rows" in warning
    assert '{"seed": 7}' in warning
    assert (
        json.loads(commands.sluiceway(*command, "--dry-run", "--redo", "--json").stdout)["to_ask"]
        == 3
    )


@pytest.mark.slow
def test_after_a_kill_jobs_are_finished_but_a_run_waits_to_be_resumed(analyst):
    analyst.configure(worker={"lease": 3600})
    analyst.sim.configure(default="timeout")
    script = "import sluiceway; client = sluiceway.local(); client.submit('Job')\n"
    script += "client.run([{'prompt': 'Row'}], name='r')"
    with psutil.Popen([sys.executable, "-c", script]) as killed:
        try:
            wait_until(lambda: analyst.sim.totals.in_flight == 2, 120)
            started = killed.children(recursive=True)
            refused = commands.sluiceway("run", commands.save("in.jsonl", "Row"), "--run", "r")
        finally:
            killed.kill()
    assert "under way in this folder" in refused.stderr
    wait_until(lambda: not any(map(commands.is_alive, started)), 60)
    analyst.sim.configure(default="ok")
    analyst.sim.reset()

    with sluiceway.local() as client:
        row, job = client.jobs()
        assert job.result(60).text.endswith("Job")
        assert (row.status(), analyst.sim.totals.calls) == ("queued", 1)
        [answered] = client.run([{"prompt": "Row"}], name="r")
    assert (answered["job_id"], answered["state"]) == (row.id, "succeeded")


CELLS = [
    """
    import pandas as pd
    import sluiceway

    print(sluiceway.__file__)
    frame = pd.DataFrame({"prompt": [f"Row {n}." for n in range(12)]}, index=range(100, 112))
    client = sluiceway.local(concurrency=2)
    """,
    'client.run(frame, name="night")',
    'print(len(client.jobs(run="night", state="cancelled")))',
    """
    out = client.run(frame, name="night")
    print(out.loc[111, "answer"], round(out["cost_usd"].sum(), 9))
    """,
    'client.map(frame["prompt"].head(2), progress=True);',
]


@pytest.mark.slow
def test_a_notebook_on_the_installed_wheel_is_interrupted_and_loses_nothing(analyst, monkeypatch):
    with monkeypatch.context() as in_checkout:
        in_checkout.chdir(ROOT)
        wheel = analyst.folder / build_wheel(str(analyst.folder))
    site = analyst.folder / "site"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, wheel], check=True)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(analyst.folder / "jupyter"))
    monkeypatch.setenv("PYTHONPATH", str(site))
    analyst.sim.configure(latency=1)
    cells = [nbformat.v4.new_code_cell(textwrap.dedent(cell)) for cell in CELLS]
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=120, allow_errors=True)
    started = []

    def interrupt():
        wait_until(lambda: analyst.sim.totals.calls >= 3, 120)
        kernel = psutil.Process(notebook.km.provisioner.pid)
        started.extend(kernel.children(recursive=True))
        os.killpg(kernel.pid, signal.SIGINT)  # As Jupyter's Stop button does.
        analyst.sim.configure(latency=0)

    (stop_button := threading.Thread(target=interrupt)).start()
    notebook.execute()
    stop_button.join()

    opened, interrupted, _, resumed, mapped = (json.dumps(c.outputs) for c in cells)
    assert str(site) in opened
    assert "KeyboardInterrupt" in interrupted
    assert "No answer is lost" in interrupted
    assert int(cells[2].outputs[0].text) > 0
    assert "12 of 12 done" in resumed
    assert "Simulated answer to: Row 11. 0.000132" in resumed
    assert "2/2" in mapped
    assert "Warning" not in opened + resumed + mapped
    assert analyst.sim.totals.calls == 12 + 2
    assert started
    wait_until(lambda: not any(map(commands.is_alive, started)), 60)
