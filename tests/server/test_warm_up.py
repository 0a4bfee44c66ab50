"""What stops the server from starting, and what turns its padding off."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from server_support import Reply, expression_folder, post, text_folder, warmed

from trtkit.deploy.opening import open_folder
from trtkit.deploy.server.app import make_app
from trtkit.deploy.server.tensor_model import TensorModel
from trtkit.deploy.server.warm_up import warm_up
from trtkit.errors import BadInput

STORED = Path(__file__).parents[1] / "stored"
DECIBELS = "(lambda db: db.maximum(db.max() - 80))(20 * x.abs().clamp(min=1e-4).log10())"


def test_every_bucket_is_met_before_the_first_request(tmp_path):
    folder = open_folder(text_folder(tmp_path))
    shapes = set()
    folder.model.prepare = lambda ids, mask: shapes.add(ids.shape)
    warm_up(TensorModel(folder, batches=[1, 4], lengths=[8]))
    assert shapes == {(1, 8), (1, 16), (4, 8), (4, 16)}


def test_a_bucket_outside_the_range_is_refused(tmp_path):
    with pytest.raises(BadInput, match="outside the saved range, 1 to 4"):
        warmed(text_folder(tmp_path), batches=[1, 8])


@pytest.mark.parametrize(
    "expression",
    [
        "x - x.mean(0)",
        "x.sum()",
        "x.T",
        "x.flip(0)",
        "x.cumsum(0)",  # as in a recurrent layer whose axis 0 is time: the first row is right
        "x / len(x)",
        DECIBELS,  # only a loud neighbour shows this
        "x * (x.min() > 0)",  # and only a silent one this
    ],
)
def test_a_model_that_mixes_rows_is_served_alone_and_never_batched(tmp_path, expression):
    folder = expression_folder(tmp_path, expression)
    model = runpy.run_path(str(folder / "run.py"))["model"]
    inputs = [torch.rand(2, 2) * scale for scale in (1e4, 1e-3, 1, 0)]
    replies = post(folder, *({"x": x.tolist()} for x in inputs))
    assert replies == [Reply(200, {"y": model(x).tolist()}) for x in inputs]
    with pytest.raises(BadInput, match="--batches"):
        warmed(folder, batches=[1, 8])


def test_one_wrong_row_in_one_bucket_is_found(tmp_path):
    folder = expression_folder(tmp_path, "x * (torch.arange(len(x)) != 6)[:, None]")
    warmed(folder, batches=[1, 4])
    with pytest.raises(BadInput, match=r"size \[8\]: rows do not get the 'y'"):
        warmed(folder, batches=[1, 4, 8])


def test_a_fixed_batch_that_mixes_rows_takes_no_short_request(tmp_path):
    folder = expression_folder(tmp_path, "x.cumsum(0)", low=4, high=4)
    short, whole = post(folder, {"x": [[1, 2]]}, {"x": [[1, 2]] * 4})
    assert short.status == 422
    assert whole.body["y"][-1] == [4, 8]


def test_a_model_that_padding_changes_is_never_padded(tmp_path):
    folder = text_folder(tmp_path, "model = lambda ids, mask: ids.roll(-1, 1) * 1.0", ["next"])
    enough, short = post(folder, {"text": "one two two two two"}, {"text": "one two"})
    assert enough.body == {"next": [[2, 2, 2, 2, 1]]}
    assert short.status == 422
    with pytest.raises(BadInput, match=r"--lengths is unsafe.*'next'"):
        warmed(folder, lengths=[8])


def test_junk_under_a_made_up_mask_does_not_refuse_a_flag(tmp_path):
    code = "model = lambda ids, mask: torch.where(mask > 0, ids, ids.numel()) * 1.0"
    folder = text_folder(tmp_path, code, ["y"])
    (reply,) = post(folder, {"text": "two"}, batches=[1, 4], lengths=[8])
    assert reply.body == {"y": [[2]]}


def test_an_answer_that_json_cannot_carry_stops_the_start(tmp_path):
    with pytest.raises(BadInput, match="'y' holds NaN or infinity"):
        warmed(expression_folder(tmp_path, "x - torch.tensor([0, torch.inf])"))


@pytest.mark.parametrize("name", ["tokenizer.json", "example.pt", "saved.json"])
def test_a_damaged_file_is_named(tmp_path, name):
    folder = text_folder(tmp_path)
    (folder / name).write_bytes(b"{damaged")
    with pytest.raises(BadInput, match=f"^{name} cannot be read"):
        make_app(folder)


@pytest.mark.parametrize("name", ["saved", "saved_with_ranges"])
def test_a_folder_that_fails_its_own_check_is_not_served(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    example = torch.load(folder / "example.pt")
    example["outputs"][0] = -example["outputs"][0]
    torch.save(example, folder / "example.pt")
    with pytest.raises(BadInput, match="has changed"):
        make_app(folder)
