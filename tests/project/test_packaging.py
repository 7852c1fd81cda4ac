import ast
import re
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from hatchling.build import build_wheel

from tests.support import ROOT


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package_and_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        shipped = {Path(name) for name in wheel.namelist() if ".dist-info/" not in name}

    files = (path for path in (ROOT / "src").rglob("*") if path.is_file())
    assert shipped == {path.relative_to(ROOT / "src") for path in files if path.suffix != ".pyc"}
    assert {".lua", ".html", ".css", ".mako", ".typed"} <= {path.suffix for path in shipped}
    assert any(path.match("alembic/versions/0001_*.py") for path in shipped)


@pytest.mark.slow
def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [group for name, group in project["optional-dependencies"].items() if name != "dev"]
    declared = {_name(each) for group in (project["dependencies"], *extras) for each in group}
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()

    foreign = imported - sys.stdlib_module_names - {"sluiceway"}
    assert [each for each in foreign if not declared & {*map(_name, providers[each])}] == []


def _name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")
