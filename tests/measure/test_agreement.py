import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from nbhelpers import NbhelpersError, compare


@given(rows=st.integers(1, 2000), scale=st.sampled_from([1e-4, 1.0, 1e12]), data=st.data())
def test_one_wrong_row_is_caught_at_any_size_and_scale(rows, scale, data):
    expected = (torch.rand(rows, 10) + 1) * scale
    actual = expected * 1.001
    assert compare(actual, expected)
    actual[data.draw(st.integers(0, rows - 1))] *= 1.1
    assert not compare(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "said"),
    [
        (torch.tensor([float("nan")]), torch.tensor([1.0]), "NaN"),
        (torch.tensor([float("nan")]), torch.tensor([float("nan")]), "NaN"),
        (torch.ones(1, 3), torch.ones(2, 3), "shape"),
        (torch.ones(2), torch.zeros(2), "relative error"),
        (torch.tensor([1000, 2]), torch.tensor([1001, 2]), "integers"),
        ((torch.ones(2),), (torch.ones(2), torch.ones(2)), "1 outputs"),
        (None, torch.ones(2), "NoneType where Tensor"),
        ({"a": torch.ones(2)}, {"b": torch.ones(2)}, "keys"),
        (["a cat"], ["a hat"], "'a cat' where 'a hat'"),
    ],
)
def test_differences_are_named(actual, expected, said):
    with pytest.raises(AssertionError, match=said):
        compare(actual, expected).require()


def test_arrays_dict_order_and_matching_infinities_agree():
    masked = torch.tensor([1.0, -torch.inf])
    assert compare({"b": masked, "a": np.ones(2)}, {"a": torch.ones(2), "b": masked})


def test_an_empty_reference_is_refused():
    with pytest.raises(NbhelpersError, match="nothing to compare"):
        compare(torch.ones(0), torch.ones(0))


def test_rms_norm_overflow_gives_zeros_and_is_caught():
    def rms_norm(x, wide):
        return (x.to(wide) * x.to(wide).square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    x = 300 + torch.randn(4, 64)
    expected = rms_norm(x, torch.float32)
    overflowed = rms_norm(x.half(), torch.float16)
    assert overflowed.count_nonzero() == 0
    assert not compare(overflowed, expected)
    assert compare(rms_norm(x.half(), torch.float32), expected)


rn = torch.randn
TYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
SHAPES = st.sampled_from([(64, 32), (8, 1000), (4, 40, 24), (1, 300, 16), (2, 16, 12, 12)])


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def disguised(values, disguise):
    """Add one of the things that used to hide a fault in the values at [0, ..., 1:]."""
    values = values.clone()
    if disguise == "offset":
        values -= 8
    elif disguise == "row offsets":
        values += torch.linspace(-8, 8, values[..., 0].numel()).view(*values.shape[:-1], 1)
    elif disguise == "large channel":
        values[..., 0] *= 3000
    elif disguise == "large samples":
        values[1:] *= 3000
    elif disguise:
        mask = torch.rand(values.shape, generator=torch.Generator().manual_seed(1)) < 0.4
        values[mask] = disguise
    return values


DISGUISES = st.sampled_from(
    [None, "offset", "row offsets", "large channel", "large samples", -1e4, -1e9, -torch.inf]
)


@settings(max_examples=100)
@given(shape=SHAPES, dtype=TYPES, disguise=DISGUISES, seed=st.integers(0, 999))
def test_rounding_always_agrees(shape, dtype, disguise, seed):
    torch.manual_seed(seed)
    values = rn(shape)
    if disguise == "large channel" and len(shape) == 2:  # the rule refuses it near zero
        values[:, 0] += values[:, 0].sign()
    noisy = values + torch.finfo(dtype).eps * rn(shape)
    assert compare(disguised(noisy, disguise).to(dtype), disguised(values, disguise))


@settings(max_examples=100)
@given(
    shape=SHAPES,
    dtype=TYPES,
    disguise=DISGUISES,
    seed=st.integers(0, 999),
    fault=st.sampled_from(["sample", "channel", "token"]),
)
def test_a_planted_fault_never_agrees(shape, dtype, disguise, seed, fault):
    hidden = dtype == torch.bfloat16 and fault == "token" and disguise in ("offset", "row offsets")
    assume(not hidden)  # the manual says that the rule does not see this
    torch.manual_seed(seed)
    values = rn(shape)
    index = {"sample": 0, "channel": (..., 1), "token": (0,) * (len(shape) - 1)}[fault]
    wrong = changed(values, index, 3 * rn(values[index].shape))
    assert not compare(disguised(wrong, disguise).to(dtype), disguised(values, disguise))


@given(shape=st.lists(st.integers(1, 9), max_size=4), dtype=TYPES, scale=st.integers(-3, 3))
def test_rounding_agrees_in_tiny_outputs_too(shape, dtype, scale):
    values = rn(shape) * 10.0**scale
    assert compare(values.to(dtype), values)


def pairs():
    torch.manual_seed(0)
    u, v = rn(2, 4, 9)
    logits = changed(1.5 * rn(8, 1000) - 10, (..., 7), -2.0)
    found = torch.cat([torch.rand(1, 300, 4) * 640, torch.rand(1, 300, 2)], -1)
    head = torch.cat([torch.rand(1, 2100, 4) * 640, torch.rand(1, 2100, 80) ** 30], -1)
    tied = changed(logits, (..., 8), -2.001)
    lowest = changed(u, (..., 0), torch.finfo(torch.float32).min)
    sparse = (rn(16, 64, 7, 7) - torch.linspace(0, 4, 64)[:, None, None]) * 5
    short = rn(4096, 2)
    tokens = rn(2, 4096, 64)
    many = changed(rn(8, 100_000), (..., slice(7, 9)), torch.tensor([7.0, 5.0]))
    wrong = {
        "in sample 3": (changed(logits, (3, 8), -1.9).half(), logits),
        "winner changed in sample 5": (changed(many, (5, 8), 7.1).half(), many),
        "100% of its size at index 4 of axis 2": (changed(found, (..., 4), 0).half(), found),
        "in token 3000 of sample 1": (changed(tokens, (1, 3000), 0).half(), tokens),
        "in channel 4": (changed(found[0, :4, :5], (..., 4), 0), found[0, :4, :5]),
        "in sample 9": (changed(short, 9, short[9] + 0.05), short),
        r"at index \d+ of axis 2": (changed(head, (..., slice(4, None)), 0).half(), head),
        "relative error": (1000 + u, 1000 + v),
        r"of output \[0\]": ((u * 1.08, u.bfloat16()), (u, u)),
        "'cat' where 'dog'": ((u, ["cat"]), (u, ["dog"])),
        r"of output \['p'\]": ({"y": u, "p": 0.1}, {"y": u, "p": 0.9}),
        r"of output \['[ab]'\]": ([{"b": u, "a": v}], [{"a": u, "b": v}]),
        "1 outputs where 2": (u, (u, 0.5)),
        "infinite": (torch.tensor([1.0, 1e5]).half(), torch.tensor([1.0, 1e5])),
    }
    right = {
        "a near tie that flips": (changed(tied, (..., 8), -1.999), tied),
        "each type's lowest value": (changed(u.half(), (..., 0), -65504), lowest),
        "keys in another order": ([{"b": v, "a": u}], [{"a": u, "b": v}]),
        "dust beside zeros": ((u, torch.full((4, 3), 1e-9)), (u, torch.zeros(4, 3))),
        "nearly dead channels": ((sparse + 0.01 * rn(sparse.shape)).relu().half(), sparse.relu()),
        "one image many times": ((logits[:1] + 0.01 * rn(32, 1000)).half(), logits[[0] * 32]),
        "an engine's flat tuple": ((u, v), {"a": u, "none": None, "b": [v]}),
        "one step apart near 3,000": ((3000 + u).half() + 2, (3000 + u).half().float()),
        "a dead channel": (changed(u, (..., 7), 1e-6).half(), changed(u, (..., 7), 1e-30)),
        "an empty mask": ((u - 12).sigmoid() + 1e-7, (u - 12).sigmoid()),
        "complex": (torch.complex(u, v * 1.0001), torch.complex(u, v)),
    }
    return wrong, right


WRONG, RIGHT = pairs()


@pytest.mark.parametrize("said", WRONG)
def test_a_hidden_fault_is_found_and_placed(said):
    with pytest.raises(AssertionError, match=said):
        compare(*WRONG[said]).require()


@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name):
    assert compare(*RIGHT[name])


def test_integers_are_exact_unless_a_share_is_allowed():
    mask = torch.randint(5, (126, 126))
    flipped = changed(mask, (0, slice(13)), 7)
    assert "13 of 15876" in repr(compare(flipped, mask, tolerance=0.5))
    assert compare(flipped, mask, mismatch=0.001)
    assert not compare(flipped, mask, mismatch=0.0005)


def test_it_needs_less_memory_than_its_inputs():
    script = (
        "import resource, torch, nbhelpers; peak = lambda: resource.getrusage(0).ru_maxrss * 1024\n"
        "a, e = torch.randn(2, 32, 500, 1000); nbhelpers.compare(a[0], e[0]); before = peak()\n"
        "nbhelpers.compare(a, e); print((peak() - before) / (a.nbytes + e.nbytes))"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 0.5


@pytest.mark.parametrize("count", [1, 4, 7, 8, 50])
def test_scores_of_zero_beside_boxes_in_pixels_differ(count):
    boxes = torch.cat([torch.rand(count, 4) * 600, 0.8 + 0.2 * torch.rand(count, 1)], 1)
    assert compare(boxes.half(), boxes)
    assert not compare(changed(boxes, (..., 4), 0), boxes)


def test_agreeing_with_a_tiny_reference_says_that_it_proves_little():
    x = rn(4, 9)
    assert "proves little" in repr(compare((x * 1e-9).half(), x * 1e-9))
    assert "proves little" not in repr(compare(x.half(), x))


@pytest.mark.parametrize(
    ("actual", "expected", "hint"),
    [
        (torch.ones(2), torch.zeros(2), "--tolerance"),
        (torch.tensor([1, 2]), torch.tensor([1, 3]), "--mismatch"),
        (["a cat"], ["a hat"], "--mismatch"),
        (torch.tensor([torch.inf]), torch.ones(1), "keep that step in FP32"),
        (torch.ones(1), torch.ones(2), "the same outputs"),
    ],
)
def test_every_refusal_says_what_to_try(actual, expected, hint):
    assert hint in repr(compare(actual, expected))


OUTPUTS = sorted(Path(__file__).with_name("outputs").glob("*.npz"))
WRONG_ENGINES = {("wav2vec2", "tensorrt_fp16"), ("efficientnet_b0", "tensorrt_fp16_no_workaround")}


def test_real_outputs_from_an_h100_are_judged_rightly():
    verdicts = {}
    for path in OUTPUTS:
        outputs = dict(np.load(path))
        expected = outputs.pop("fp32")
        for name, output in outputs.items():
            verdicts[path.stem, name] = compare(output, expected)
    assert len(verdicts) == 11
    assert {key for key, verdict in verdicts.items() if not verdict} == WRONG_ENGINES


@pytest.mark.parametrize("shape", [(700,), (9, 70), (3, 9, 70), (2, 70, 3, 5)])
def test_the_size_of_a_block_changes_no_verdict(shape, monkeypatch):
    expected = 3 + rn(shape)
    calls = [expected + 0.01 * rn(shape), changed(expected, (..., 2), 0)]
    whole = [repr(compare(actual, expected, 0.4)) for actual in calls]
    monkeypatch.setattr("trtkit.measure.compare.BLOCK", 37)
    assert [repr(compare(actual, expected, 0.4)) for actual in calls] == whole


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_ids_rounded_to_fp16_differ(dtype):
    ids = torch.tensor([2049, 30001], dtype=dtype)
    assert not compare(ids.half(), ids)
    assert compare(ids.double(), ids)


def test_rounded_pixels_and_large_floats_agree():
    picture = 255 * torch.rand(1, 3, 16, 16)
    large = 5000 + 1000 * rn(1, 20_000)
    assert compare(picture.half().round(), picture.round())
    assert compare(large.half(), large)


@pytest.mark.parametrize("ours", ["uint8", "uint16", "uint32", "uint64", "int64"])
@pytest.mark.parametrize("theirs", ["uint16", "int64", "float32"])
def test_integers_of_any_two_types_are_compared(ours, theirs):
    assert compare(np.arange(9, dtype=ours), np.arange(9, dtype=theirs))
    assert not compare(np.arange(1, 10, dtype=ours), np.arange(9, dtype=theirs))


@pytest.mark.parametrize("beside", [0, 5])
def test_very_low_scores_are_compared_like_any_others(beside):
    expected = torch.cat([-2e4 - 1e4 * torch.rand(4, 10), rn(4, beside)], 1)
    low = expected < -1e4
    assert compare(expected.half(), expected)
    assert not compare(expected.where(~low, 1.5 * expected), expected)
    assert not compare(expected.masked_fill(low, -torch.inf), expected)


def test_only_a_constant_mask_beside_other_values_may_saturate():
    masked = changed(rn(4, 10), (..., slice(7, None)), -1e9)
    assert compare(masked.half(), masked)
    assert compare(masked.clamp(min=-65504), masked)
    assert not compare(masked.clamp(min=-100), masked)
    all_low = torch.full((4, 10), -1e9)
    assert not compare(all_low.half(), all_low)
    fits_in_fp16 = masked.clamp(min=-2e4)
    assert not compare(masked.clamp(min=-6e4), fits_in_fp16)


def test_one_wild_value_in_a_large_output_differs():
    expected = rn(2, 1, 2048, 2048)
    expected[1, 0, 5, 7] = 0.5
    wild = changed(expected, (1, 0, 5, 7), 9.0).half()
    found = compare(wild, expected)
    assert found.broken == "value"
    assert found.where == "in sample 1"
    assert compare(wild, expected, tolerance=0.06)


@pytest.mark.parametrize("shape", [(256,), (256, 1)])
def test_each_lone_score_is_a_sample(shape):
    expected = torch.linspace(-5, 5, 256).view(shape)
    assert compare((expected + 0.01).half(), expected)  # a right logit near zero
    found = compare(changed(expected, 200, 3.5).half(), expected)
    assert found.broken == "sample"
    assert found.where == "in sample 200"


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_a_changed_winner_among_few_classes_differs_unless_it_was_a_near_tie(classes):
    expected = torch.full((2, classes), 200.0)
    clear = changed(expected, (..., 0), 204.0)
    assert compare(clear.flip(1).half(), clear).broken == "winner"
    near_tie = changed(expected, (..., 0), 200.2)
    assert compare(near_tie.flip(1).half(), near_tie)
