import csv
import math
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import openpyxl
import pytest

import statevar as sv
from tests.reports.models import BatchNorm, Linear

DTYPES = "float32 float16 bfloat16 float8_e4m3fn int4 int8 uint8 int32 bool complex64"
AWKWARD = ["=1+1", "+1", "@a", "https://example.com/a", "<b>", "<r><t>x</t></r>", "{=A1}", "007"]


def of_array(array, tmp_path):
    np.savez(tmp_path / "a.npz", a=array)
    return sv.stats(tmp_path / "a.npz").rows[0]


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_against_numpy(dtype):
    rng = np.random.default_rng(0)
    data = rng.integers(0 if dtype == "uint8" else -8, 8, (3, 300, 100)) * 1.0
    if dtype == "complex64":
        data = data + 1j * rng.integers(-1, 2, data.shape)
    data = data.astype(jnp.dtype(dtype))
    exact = data.astype(complex if dtype == "complex64" else float)
    ordered = abs(exact) if dtype == "complex64" else exact
    (row,) = sv.stats({"w": sv.TrainVar(data)}).rows
    del row["bytes_natural"]
    words = [row.pop(key) for key in ("name", "kind", "size", "dtype")]
    assert words == ["w", "TrainVar", "3x300x100", dtype]
    assert row == pytest.approx(
        {
            "rank": 3,
            "count": 90_000,
            "bytes": data.nbytes,
            "mean_dense": abs(exact).mean(),
            "mean": exact.mean(),
            "std": exact.std(),
            "min": ordered.min(),
            "max": ordered.max(),
            "zeros": (exact == 0).mean(),
            "nans": 0,
            "infs": 0,
        },
        rel=1e-12,
    )


def test_nans_and_infinities_are_counted_and_left_out(tmp_path):
    row = of_array(np.array([np.nan, np.inf, -np.inf, 0, -4]), tmp_path)
    keys = ("nans", "infs", "mean", "mean_dense", "std", "min", "max", "zeros")
    assert [row[key] for key in keys] == [1, 2, -2, 2, 2, -4, 0, 0.2]
    assert math.isnan(of_array(np.array([np.nan]), tmp_path)["mean"])


@pytest.mark.parametrize("scale", [1e308, 1e-300])
def test_extreme_floats(scale, tmp_path):
    data = np.concatenate([np.zeros(70_000), np.random.default_rng(0).uniform(-1, 1.5, 70_000)])
    row = of_array(data * scale, tmp_path)
    found = [row[key] / scale for key in ("mean", "std", "mean_dense")]
    assert found == pytest.approx([data.mean(), data.std(), abs(data).mean()], rel=1e-12)


def test_large_offsets_and_wide_integers(tmp_path):
    assert of_array(1e9 + np.arange(200_000) % 2, tmp_path)["std"] == pytest.approx(0.5)
    assert of_array(np.array([2**64 - 1], np.uint64), tmp_path)["max"] == 2**64 - 1
    row = of_array(np.array([-(2**63)]), tmp_path)
    assert (row["min"], row["mean_dense"]) == (-(2**63), 2.0**63)


def assorted():
    return {
        "bn": BatchNorm(2),
        "empty": sv.Variable((0, 3)),
        "half": sv.Parameter(jnp.bfloat16(1.5)),
        "rng": sv.RandomState(0),
    }


def test_keys_empty_arrays_and_abstract_variables():
    model = assorted() | {"abstract": sv.eval_shape(lambda: sv.Variable((512,)))}
    rows = {row["name"]: row for row in sv.stats(model).rows}
    keys = ("size", "dtype", "count", "bytes_natural", "mean", "nans")
    assert [rows["rng"][key] for key in keys] == ["scalar", "key<fry>", 1, "8 Bytes", None, None]
    assert [rows["empty"][key] for key in keys] == ["0x3", "float32", 0, "0 Bytes", None, 0]
    assert [rows["abstract"][key] for key in keys] == ["512", "float32", 512, "2.0 KiB", None, None]


def test_a_sharded_variable():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    variable = sv.Variable(jax.device_put(np.arange(16.0), jax.NamedSharding(mesh, jax.P("x"))))
    assert sv.stats(variable).rows[0]["mean"] == 7.5


@pytest.mark.parametrize(("save", "name"), [("save", "c"), ("save_safetensors", "c.safetensors")])
def test_a_file_gives_the_rows_of_its_model(save, name, tmp_path):
    model = assorted()
    model["tied"] = [model["bn"].scale]
    getattr(sv, save)(tmp_path / name, model)
    for filters in [
        (),
        (sv.TrainVar,),
        ("tied.*",),
        ((sv.RandomState, "bn.*"), lambda path, v: v.ndim == 0),
        (lambda path, v: isinstance(v, sv.Parameter) and v.dtype == jnp.bfloat16,),
    ]:
        rows = sv.stats(tmp_path / name, *filters).rows
        assert [row["name"] for row in rows] == list(sv.variables(model, *filters))
        assert rows and rows == sv.stats(model, *filters).rows


def test_a_run_means_its_latest_step(tmp_path):
    variable = sv.Variable(1.0)
    with sv.Checkpointer(tmp_path, variable) as run:
        for step in (9, 10):
            variable.value = step
            run.save(step)
    assert sv.stats(str(tmp_path)).rows[0]["mean"] == 10


def test_a_foreign_file_has_no_classes_and_may_hold_text(tmp_path):
    np.savez(tmp_path / "a.npz", a=np.array(["text"]), b=np.ones(2))
    assert [row["mean"] for row in sv.stats(tmp_path / "a.npz").rows] == [None, 1]
    with pytest.raises(sv.StateError, match="glob"):
        sv.stats(tmp_path / "a.npz", sv.TrainVar)


def test_one_array_is_held_at_a_time(tmp_path):
    array = np.ones(2 << 20, np.float32)
    sv.save_safetensors(tmp_path / "a.safetensors", [sv.Variable(array) for _ in range(4)])
    sv.stats(tmp_path / "a.safetensors", "0")
    tracemalloc.start()
    sv.stats(tmp_path / "a.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert array.nbytes < peak < 1.5 * array.nbytes


def test_columns_of_the_users_own():
    def total(name, array):
        return array.sum()

    model = {"w": sv.Variable(np.arange(4.0))}
    row = sv.stats(model, columns={"total": total, "upper": lambda n, a: n.upper()}).rows[0]
    assert (row["mean"], row["total"], type(row["total"]), row["upper"]) == (1.5, 6, float, "W")
    assert sv.stats(model, columns=["max", total]).rows == [{"name": "w", "max": 3, "total": 6}]
    with pytest.raises(ValueError, match=r"(?s)read-only.*column 'bad', for 'w'"):
        sv.stats(model, columns={"bad": lambda name, array: array.fill(0)})
    with pytest.raises(ValueError, match="'median' is no column"):
        sv.stats(model, columns=["median"])
    with pytest.raises(ValueError, match="'mean' is taken"):
        sv.stats(model, columns={"mean": total})


def test_it_is_refused_inside_a_transform():
    variable = sv.Variable(1.0)
    with pytest.raises(sv.TraceError, match="outside transforms"):
        sv.jit(lambda: sv.stats(variable))()


def test_the_workbook_read_back(tmp_path):
    model = [sv.Variable(np.full(3, value)) for value in (np.nan, 2j, *range(120))]
    found = sv.stats(model)
    found.to_xlsx(tmp_path / "a.xlsx", worksheet="weights")
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx")["weights"]
    header, nans, complex_, *rows = sheet.values
    assert [dict(zip(header, row, strict=True)) for row in rows] == found.rows[2:]
    assert (nans[header.index("mean")], complex_[header.index("mean")]) == ("nan", "2j")
    assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("A2", "A1:P123")
    bars = {str(f.sqref): f.rules[0].type for f in sheet.conditional_formatting}
    letters = [chr(65 + header.index(name)) for name in ("bytes", "mean_dense", "rank")]
    assert bars == {f"{c}2:{c}123": "dataBar" for c in letters}


def test_names_stay_text(tmp_path):
    found = sv.stats({name: sv.Variable(-1.0) for name in AWKWARD})
    names = [row["name"] for row in found.rows]
    assert sorted(names) == sorted(AWKWARD)
    found.to_xlsx(tmp_path / "a.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx")["sheet"]["A"][1:]
    assert [(c.value, c.data_type, c.hyperlink) for c in cells] == [(n, "s", None) for n in names]
    found.to_csv(tmp_path / "a.csv")
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == [f"'{n}" if n[0] in "=+@" else n for n in names]
    assert {row["mean"] for row in rows} == {"-1.0"}
    assert "<b>" in str(found)
    assert "<b>" not in found._repr_html_()


def test_a_failed_export_leaves_the_old_file(tmp_path):
    found, file = sv.stats(Linear(1, 1), "nothing"), tmp_path / "a.xlsx"
    found.to_xlsx(file)
    before = file.read_bytes()
    with pytest.raises(ValueError, match="cannot name a worksheet"):
        found.to_xlsx(file, worksheet="a/b")
    with pytest.raises(FileNotFoundError, match=r"a\.csv"):
        found.to_csv(tmp_path / "missing" / "a.csv")
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (before, [file])
