"""Every name, parameter, setting, flag and JSON key of each release is still there."""

from tests.release import COMMITS, fixtures_of, public
from tests.support.operator import free_port


def missing(fixture, found):
    released = (fixtures_of(version) / fixture for version in COMMITS)
    return sorted(
        {line for file in released for line in file.read_text().splitlines()} - set(found)
    )


def test_names_settings_and_flags():
    assert missing("names.txt", public.names()) == []


def test_json_keys_columns_and_metrics(stack, monkeypatch):
    monkeypatch.chdir(stack.folder)
    stack.configure({"rpm": 60_000})
    stack.worker("--metrics-port", port := free_port())

    assert missing("output-keys.txt", public.output_keys(stack.client, stack.sim, port)) == []
