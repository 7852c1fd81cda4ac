"""The types of the answer columns follow the schema, in every kind of table."""

import json
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Literal

import narwhals as nw
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from sluiceway.testing.simulator import Answer
from tests.support.analyst import sluiceway

pytestmark = [pytest.mark.in_process, pytest.mark.filterwarnings("ignore:No model answered")]


class Size(Enum):
    SMALL = 1
    LARGE = 2


class Part(BaseModel):
    name: str
    weight: float
    size: Size | None


class Order(BaseModel):
    score: float
    count: int
    urgent: bool
    mood: Literal["calm", "cross"] | None
    ids: list[int]
    main: Part
    spares: list[Part]
    stock: dict[str, int]
    either: int | str


PART = pa.struct({"name": pa.string(), "weight": pa.float64(), "size": pa.int64()})
TYPES = {
    "score": pa.float64(),
    "count": pa.int64(),
    "urgent": pa.bool_(),
    "mood": pa.string(),
    "ids": pa.list_(pa.int64()),
    "main": PART,
    "spares": pa.list_(PART),
    "stock": pa.string(),
    "either": pa.string(),
    "degraded": pa.bool_(),
    "cost_usd": pa.float64(),
}
# No value here shows its property's type.
ORDER = {
    **{"score": 1, "count": 3.0, "urgent": True, "mood": None, "ids": [], "spares": []},
    **{"main": {"name": "bolt", "weight": 2, "size": None}, "stock": {"a": 1}, "either": 7},
}
PROMPTS = {"one fails": ["Good", "Bad"], "all fail": ["Bad"]}


@pytest.fixture
def sim(sim):
    sim.configure(default=Answer(data=ORDER))
    sim.on("Bad", "bad_request")
    return sim


def types_of(table):
    return {name: nw.from_native(table).schema[name] for name in TYPES}


@pytest.mark.parametrize("prompts", PROMPTS.values(), ids=PROMPTS)
@pytest.mark.parametrize("make", [pl.DataFrame, pa.table], ids=["polars", "arrow"])
def test_types_follow_the_schema_whatever_the_values(client, make, prompts):
    out = client.run(make({"prompt": prompts}), schema=Order)

    assert types_of(out) == types_of(pa.schema(TYPES).empty_table())
    *good, failed = nw.from_native(out).select(*ORDER).rows(named=True)
    assert good == [ORDER | {"stock": '{"a": 1}', "either": "7"}] * len(good)
    assert failed == dict.fromkeys(ORDER)


def test_pandas_own_operations_work_on_a_frame_with_a_failed_row(client):
    out = client.run(pd.DataFrame({"prompt": ["Good", "Bad"]}, index=[7, 3]), schema=Order)

    dtypes = out.dtypes[["score", "count", "urgent", "mood"]]
    assert list(map(str, dtypes)) == ["float64", "Int64", "boolean", str(out["prompt"].dtype)]
    assert out.loc[7, list(ORDER)].drop("mood").to_dict() == {
        name: value for name, value in (ORDER | {"either": "7"}).items() if name != "mood"
    }
    assert (out["cost_usd"] * 0.5).sum() == pytest.approx(0.0000055)
    assert list(out[~out["degraded"]].index) == list(out[out["urgent"]].index) == [7]
    assert out["main"].str["weight"].sum() == 2


def test_a_parquet_file_has_the_same_types_and_pandas_reads_them(sim):
    Path("in.csv").write_text("prompt\nGood\nBad\n")
    Path("order.json").write_text(json.dumps(Order.model_json_schema()))

    sluiceway("run", "in.csv", "--schema", "order.json", "-o", "out.parquet")

    assert types_of(pq.read_table("out.parquet")) == types_of(pa.schema(TYPES).empty_table())
    out = pd.read_parquet("out.parquet")
    assert (list(out[~out["degraded"]].index), out["count"].dtype) == ([0], "Int64")


TREE = {"type": "object", "properties": {"child": {"$ref": "#/$defs/tree"}}}


@pytest.mark.parametrize(
    ("declared", "value", "cell"),
    [
        ({"type": "integer"}, 2**62 + 1, 2**62 + 1),
        ({"type": "integer"}, 2**70, str(2**70)),
        ({"type": "number"}, 2**62 + 1, str(2**62 + 1)),
        ({"type": "array", "items": {"type": "integer"}}, [1, 2**70], ["1", str(2**70)]),
        ({"type": ["number", "null"]}, 1, 1.0),
        ({"enum": [1, 2.5]}, 1, 1.0),
        ({"type": "array", "prefixItems": [{"type": "integer"}]}, [1, "a"], ["1", "a"]),
        ({"type": "object", "properties": {}}, {}, "{}"),
        ({"$ref": "#/$defs/tree"}, {"child": {"child": {}}}, {"child": '{"child": {}}'}),
        (True, [[1], []], [[1], []]),
    ],
)
def test_an_unusual_schema_or_value_loses_nothing(client, sim, declared, value, cell):
    sim.configure(default=Answer(data={"x": value}))
    schema = {"type": "object", "properties": {"x": declared}, "$defs": {"tree": TREE}}

    out = client.run(pl.DataFrame({"prompt": ["Good"]}), schema=schema)

    assert repr(out["x"].to_list()) == repr([cell])


@pytest.mark.parametrize("declared", [True, {"type": "array", "items": TREE}])
def test_a_member_that_only_a_later_answer_has_is_kept(client, sim, declared):
    first, later = [{"child": {}}], [{"child": {}, "age": 7}]
    sim.configure(default=Answer(data={"x": first}))
    sim.on("Later", Answer(data={"x": later}))
    schema = {"type": "object", "properties": {"x": declared}, "$defs": {"tree": TREE}}

    out = client.run(pd.DataFrame({"prompt": ["First", "Later"]}), schema=schema)

    assert [list(cell[0]) for cell in out["x"]] == [["child"], ["child", "age"]]


@pytest.mark.slow
def test_a_hugging_face_data_set_comes_back_as_one_with_its_order_and_features(client, sim):
    import datasets

    features = {
        "prompt": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["no", "yes"]),
        "day": datasets.Value("date32"),
    }
    columns = {"prompt": ["Bad", "Left out", "Good"], "label": [0, 0, 1], "day": [date.max] * 3}
    whole = datasets.Dataset.from_dict(columns, datasets.Features(features), split="test")
    rows = whole.select([2, 0])

    out = client.run(rows, schema=Order)

    assert (type(out), out.split, sim.totals.calls) == (datasets.Dataset, "test", 2)
    assert out.select_columns(list(columns)).to_list() == rows.to_list()
    assert {name: out.features[name] for name in features} == features
    assert {name: out.features.type.field(name).type for name in TYPES} == TYPES
    assert list(out.filter(lambda row: row["urgent"])["main"]) == [ORDER["main"]]
    assert rows.column_names == list(columns)

    again = client.run(out.with_format("pandas"), schema=Order, limit=1)
    assert (again.column_names, again[:]["count"].tolist()) == (out.column_names, [3])
