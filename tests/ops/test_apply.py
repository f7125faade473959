import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.ops.scans import fitted
from tests.ops.stages import image, random_mask, random_values
from xrfmap.errors import InputError, RunError
from xrfmap.ops import Apply, Reduce
from xrfmap.patches import PatchGrid

# Functions are made inside the tests: a worker process cannot import this module.


def test_a_halo_gives_the_whole_image_answer(run):
    def steps_down(values, rows):
        result = values * 0
        result[rows:] = values[rows:] - values[:-rows]
        return result

    data = random_values("float32", (13, 9))
    result = run(data, {"d": Apply(steps_down, halo=(2, 0), args={"rows": 2})}, block=(4, 5))
    assert_array_equal(result["d"], steps_down(data, 2))


def test_it_gets_the_devices_arrays(run, device):
    step = Apply(lambda v: (v == v) * (type(v).__module__ == "cupy"), dtype=bool, components="same")
    assert run(np.ones((2, 2)), {"on_gpu": step})["on_gpu"].all() == (device.name == "gpu")


def test_a_trial_finds_the_axes_and_dtype(run):
    data = random_values("uint16", (7, 9, 6))
    steps = {
        "image": Apply(lambda v: v[..., 0] > 30000),
        "stack": Apply(lambda v: v.transpose(2, 0, 1)[:2] / 2),
        "named": Apply(lambda v: v.transpose(2, 0, 1)[:2], components=["Ca", "Fe"]),
        "cube": Apply(lambda v: v[..., ::2], dtype="float32"),
    }
    result = run(data, steps, block=(4, 5))
    assert [result[name].dtype for name in steps] == ["uint8", "float64", "uint16", "float32"]
    assert_array_equal(result["image"], data[..., 0] > 30000)
    assert_array_equal(result["stack"][1], data[..., 1] / 2)
    assert_array_equal(result["named"].sel(component="Fe"), data[..., 1])
    assert_array_equal(result["cube"], data[..., ::2])


def test_it_cannot_spoil_the_block_for_other_steps(run):
    def erase(values):
        values[...] = 0
        return values

    steps = {"erased": Apply(erase), "total": Reduce("sum", over="all")}
    assert run(np.ones((7, 9)), steps, block=(4, 5))["total"] == 63


def test_masked_pixels_arrive_as_nan_and_stay_nan(run):
    data, mask = np.ones((7, 9), np.uint16), random_mask((7, 9))
    steps = {"sees_nan": Apply(lambda v: (v == v) * 0 + (v != v).sum())}
    assert_array_equal(
        run(data, steps, mask=mask)["sees_nan"], np.where(mask, (~mask).sum(), np.nan)
    )


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_identity_over_blended_patches_returns_the_image(run, dtype):
    def identity(patch, shape):
        assert patch.shape == shape
        return patch

    data = random_values(dtype, (19, 23))
    steps = {
        "constant": Apply(identity, patch=(5, 8), overlap=0.3, args={"shape": (5, 8)}),
        "gaussian": Apply(identity, patch=6, overlap=0.5, blend="gaussian", args={"shape": (6, 6)}),
        "rows": Apply(identity, patch=(4, 0), args={"shape": (4, 23)}),
    }
    result = run(data, steps, block=(10, 9))
    for name in steps:
        assert result[name].dtype == dtype
        assert_array_equal(result[name], data)


@pytest.mark.parametrize("blend", ["constant", "gaussian"])
def test_patches_are_blended_as_over_the_whole_map(run, blend):
    data = random_values("float64", (19, 23, 2))
    step = Apply(lambda v: (v - v.mean()).transpose(2, 0, 1), patch=8, overlap=0.5, blend=blend)
    line = np.exp(-0.5 * (np.arange(8) - 3.5) ** 2) if blend == "gaussian" else np.ones(8)
    total, weight = np.zeros((2, 19, 23)), np.zeros((19, 23))
    for window in PatchGrid((19, 23), (8, 8), 0.5):
        total[:, *window.slices] += step.function(data[window.slices]) * np.outer(line, line)
        weight[window.slices] += np.outer(line, line)
    assert_allclose(run(data, {"p": step}, block=(10, 9))["p"], total / weight)


def test_an_error_names_the_block_and_shows_the_users_traceback(run):
    def fragile(values):
        if values.max() > 500:
            raise ZeroDivisionError("too bright")
        return values

    data = np.zeros((7, 9))
    data[5, 7] = 1000
    with pytest.raises(RunError) as caught:
        run(data, {"mine": Apply(fragile)}, block=(4, 5))
    for part in ("'mine'", "y 4:7, x 5:9", "test_apply.py", "raise Zero", "Error: too bright"):
        assert part in str(caught.value)
    assert "user_function.py" not in str(caught.value)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Apply(lambda v: v[1:], dtype="float32", components=0), r"returned \(2, 3\)"),
        (Apply(lambda v: v if v.max() < 500 else v / 2), "returned float64, but int64"),
    ],
)
def test_a_result_unlike_the_one_expected_is_an_error(run_cpu, step, message):
    with pytest.raises(RunError, match=message):
        run_cpu(np.full((3, 3), 1000), {"mine": step})


def test_a_module_beside_the_workflow_is_run_as_it_is_now(run, tmp_path):
    workflow, module = tmp_path / "workflow.yaml", tmp_path / "recipes" / "mine.py"
    workflow.write_text("steps: {s: {op: apply, function: 'recipes.mine:add', args: {more: 1}}}")
    module.parent.mkdir()
    module.write_text("def add(values, more):\n    return values + more\n")
    assert run(np.ones((3, 3)), workflow, tmp_path / "out.zarr")["s"].mean() == 2
    module.write_text("def add(values, more):\n    return values - more\n")
    with pytest.raises(InputError, match="overwrite"):
        run(np.ones((3, 3)), workflow, tmp_path / "out.zarr")
    assert run(np.ones((3, 3)), workflow)["s"].mean() == 0


def test_a_library_function_by_name(run):
    assert run(np.full((3, 3), 4.0), {"root": Apply("numpy:sqrt")})["root"].mean() == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"function": "numpy.sqrt"}, "package.module:name"),
        ({"function": "absent_module:f"}, "cannot import.*absent_module"),
        ({"function": "numpy:sqrtt"}, "did you mean 'sqrt'"),
        ({"function": "numpy:pi"}, "not a function"),
        ({"function": lambda v: None}, "returned NoneType"),
        ({"function": lambda v: v.sum(axis=0)}, "over the same pixels"),
        ({"function": lambda v: v * 1j}, "not complex"),
        ({"function": lambda v: v, "components": 2}, r"not one of \(2, 3, 4\)"),
        ({"function": lambda v: v.absent}, "(?s)trial.*AttributeError.*declare both"),
        ({"function": abs, "dtype": "floaty"}, "not a numpy dtype"),
        ({"function": abs, "patch": 9}, "does not fit"),
        ({"function": abs, "patch": 2, "halo": 1}, "no 'halo'"),
        ({"function": abs, "overlap": 0.5}, "need a 'patch'"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(InputError, match=message):
        Apply(**keys).bind(image(np.ones((3, 4))))


def test_what_a_function_masks_is_nan(run_cpu):
    data = np.arange(63, dtype=np.uint8).reshape(7, 9)
    keys = {"function": "numpy.ma:masked_greater", "args": {"value": 40}}
    result = run_cpu(data, {"m": Apply(dtype="float32", **keys)})
    assert_array_equal(result["m"], np.where(data > 40, np.nan, data))
    with pytest.raises(RunError, match="masked array; give a float 'dtype'"):
        run_cpu(data, {"m": Apply(**keys)})


def test_a_function_that_cannot_travel_is_refused_before_any_work(run_cpu, tmp_path):
    lock = threading.Lock()
    steps = {"a": Apply(lambda values: values + lock.locked())}
    with pytest.raises(InputError, match=r"cannot be sent.*lock.*module:name"):
        run_cpu(np.ones((2, 2)), steps, tmp_path / "out.zarr")
    assert not (tmp_path / "out.zarr").exists()


def test_the_units_of_the_input_are_not_claimed_for_the_result(run_cpu, tmp_path):
    counts, fit = fitted(tmp_path)
    result = run_cpu(counts, {"fit": fit, "squared": Apply("numpy:square", input="fit")})
    assert "units" in result["fit"].attrs
    assert "units" not in result["squared"].attrs


def test_a_function_may_return_the_same_buffer_again(run_cpu):
    def scaled(values, by):
        kept = vars(threading.current_thread()).setdefault("buffers", {})
        return np.multiply(values, by, out=kept.setdefault(values.shape, np.empty(values.shape)))

    data = random_values("float64", (5, 6))
    result = run_cpu(data, {f"by{by}": Apply(scaled, args={"by": by}) for by in (2, 3)})
    assert_array_equal(result["by2"], 2 * data)
    assert_array_equal(result["by3"], 3 * data)
