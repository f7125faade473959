"""What a Python user sees of each op: its signature, its docstring, and a type checker's view."""

import doctest
import inspect
import pydoc
import re

import numpy as np
import pytest

from xrfmap import ops
from xrfmap.errors import InputError

each_op = pytest.mark.parametrize("op", [getattr(ops, name) for name in ops.__all__])


def run_examples(op):
    """The ops that the examples in a docstring make."""
    names = {"ops": ops, "np": np}
    for example in doctest.DocTestParser().get_examples(op.__doc__):
        exec(example.source, names)
    return [value for value in names.values() if isinstance(value, op)]


@each_op
def test_the_signature_and_the_docstring_have_every_key(op):
    keys = list(inspect.signature(op).parameters)
    assert sorted(keys) == sorted(op.model_fields)
    section = inspect.getdoc(op).partition("Parameters\n----------\n")[2].partition("\n\n")[0]
    assert re.findall(r"^(\w+)\n    \S", section, re.MULTILINE) == keys
    assert re.search(rf"{op.__name__}\((\*, )?{keys[0]}: ", pydoc.plain(pydoc.render_doc(op)))


@each_op
def test_the_defaults_in_the_signature_are_those_that_are_used(op):
    example, *_ = run_examples(op)
    given = {key: getattr(example, key) for key in example.model_fields_set}
    for key, parameter in inspect.signature(op).parameters.items():
        field = op.model_fields[key]
        assert (parameter.default is parameter.empty) == field.is_required()
        if not field.is_required():
            used = field.get_default(call_default_factory=True)
            assert parameter.default == used or (
                op(**given | {key: parameter.default}) == op(**given | {key: used})
            )


def test_keys_go_by_position_or_by_name():
    assert ops.Reduce("sum", "channel") == ops.Reduce(over="channel", stat="sum")
    assert ops.Bin(2, 3) == ops.Bin(Y=2, x=3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Median(sise=3), "unknown key 'sise'; did you mean 'size'"),
        (lambda: ops.Reduce("sum"), "the key 'over' is required"),
        (lambda: ops.Median(3, "nearest"), "Median takes size by position"),
        (lambda: ops.Median(3, size=5), "only once"),
        (lambda: ops.Roi({"Fe": (1, 2)}), "Roi takes nothing by position"),
    ],
)
def test_a_wrong_call_raises_an_input_error(make, message):
    with pytest.raises(InputError, match=message):
        make()
