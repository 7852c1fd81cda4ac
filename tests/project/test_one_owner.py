"""Only two files change a job's row."""

import ast
import re

from tests.support import ROOT

SOURCE = ROOT / "src/sluiceway"
WRITES = re.compile(r"(insert|update|delete)", re.IGNORECASE)
SQL_WRITE = re.compile(r"(insert into|update|delete from)\s+sluiceway_jobs", re.IGNORECASE)


def writes_to_jobs(node):
    """Whether this is `update(jobs)`, `jobs.update()`, a helper like them, or SQL to that end."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="jobs"), attr=name)):
            return bool(WRITES.match(name))
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments):
            return bool(WRITES.match(name)) and "jobs" in map(ast.unparse, arguments)
        case ast.Constant(value=str(text)):
            return bool(SQL_WRITE.search(text))
    return False


def test_only_transitions_and_edits_write_to_the_table_of_jobs():
    writers = {
        path.name
        for path in SOURCE.rglob("*.py")
        if "alembic" not in path.parts
        if any(map(writes_to_jobs, ast.walk(ast.parse(path.read_text()))))
    }
    assert writers == {"transitions.py", "edits.py"}
