"""Checking a call against a model's inputs."""

import pytest
import torch

from trtkit.runtime.input_spec import InputSpec, validate_inputs

CPU = torch.device("cpu")


def tokens(name):
    stored = {"name": name, "dtype": "int64", "min": [1, 2], "max": [4, 16]}
    return InputSpec.from_json(stored | {"axes": ["batch", "length"], "multiple_of": [1, 2]})


def ones(*shape):
    return torch.ones(shape, dtype=torch.int64)


def test_inputs_given_by_name_come_back_in_the_models_order():
    specs = [tokens("ids"), tokens("mask")]
    given = {"mask": ones(2, 4).numpy(), "ids": 7 * ones(2, 4).int()}
    ids, mask = validate_inputs(specs, (), given, CPU)
    assert ids.dtype == torch.int64
    assert torch.equal(ids, 7 * ones(2, 4))
    assert torch.equal(mask, ones(2, 4))


@pytest.mark.parametrize("builtin", [TypeError, ValueError])
@pytest.mark.parametrize(
    ("mask", "said"),
    [
        (ones(2, 6), "axis 1 of 'mask' is 6, but axis 1 of 'ids' is 4"),
        (ones(2, 5), "axis 1 must be a multiple of 2"),
        (ones(5, 4), r"must be \(1 to 4, 2 to 16\)"),
        (ones(2, 4).float(), "is torch.float32, but must be torch.int64"),
        ("text", "not str"),
    ],
)
def test_a_bad_input_is_named_in_an_error_of_pythons_own(builtin, mask, said):
    with pytest.raises(builtin, match=said):
        validate_inputs([tokens("ids"), tokens("mask")], (ones(2, 4), mask), {}, CPU)


def test_values_that_set_a_shape_have_a_range():
    spec = InputSpec("size", torch.int64, low=(2,), high=(2,), values=((1, 4), (6, 4)))
    assert spec.validate_input(torch.tensor([6, 4]), CPU).tolist() == [6, 4]
    with pytest.raises(ValueError, match=r"holds \[7, 4\], but must be from \[1, 4\] to \[6, 4\]"):
        spec.validate_input(torch.tensor([7, 4]), CPU)
