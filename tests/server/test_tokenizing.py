"""POST /predict with text, on a folder that has a tokenizer but no task."""

import numpy as np
import pytest
from server_support import Reply, post, text_folder
from tokenizers import Tokenizer

EMBEDDER = """
def model(ids, mask):
    states = ids[..., None] * torch.arange(1.0, 17.0)
    return [states, (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)]
"""
# As a decoder's classifier does, it reads the last token that is not the pad id, whatever the mask.
LAST_TOKEN = """
def model(ids, mask):
    last = ((ids != 9) * torch.arange(ids.shape[1])).argmax(1, keepdim=True)
    return ids.gather(1, last).float()
"""
WITH_TYPES = ("input_ids", "attention_mask", "token_type_ids")


def test_text_is_tokenized_whole(tmp_path):
    (reply,) = post(text_folder(tmp_path), {"text": "one two two one two"})
    assert reply == Reply(200, {"total": [[8]], "tokens": [[10, 20, 20, 10, 20]]})


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"text": "one " * 17}, 413),
        ({"text": "a" * 30_000}, 413),
        ({"text": "\ud83d"}, 422),
        ({"text": 7}, 422),
        ({"text": []}, 422),
        ({"text": ["one"] * 65}, 422),
        ({"text": ["one", 7]}, 422),
        ({"text": [["one"]]}, 422),
        ({"text": {"a": 1}}, 422),
        ({"text": ["one", "two"], "text_pair": "one"}, 422),
        ({"text": "one", "truncated": True}, 422),
        ({"input_ids": [[1.5]], "attention_mask": [[1]]}, 422),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, 422),
    ],
)
def test_a_bad_text_is_refused(tmp_path, body, status):
    (reply,) = post(text_folder(tmp_path), body)
    assert reply.status == status


@pytest.mark.parametrize("flags", [{}, {"batches": [1, 4], "lengths": [8]}])
def test_each_text_of_a_list_gets_its_own_tokens_and_its_whole_embedding(tmp_path, flags):
    folder = text_folder(tmp_path, EMBEDDER, ["states", "embedding"])
    texts = ["two", "one " * 16, "one two", "two " * 5, "one"]  # more than one batch
    (reply,) = post(folder, {"text": texts}, **flags)
    assert [np.shape(x) for x in reply.body["states"]] == [(n, 16) for n in (1, 16, 2, 5, 1)]
    assert reply.body["embedding"] == np.outer([2, 1, 1.5, 2, 1], range(1, 17)).tolist()


def test_a_folder_of_one_length_pads_a_short_text_and_cuts_no_output(tmp_path):
    folder = text_folder(tmp_path, EMBEDDER, ["states", "embedding"], low=16)
    (reply,) = post(folder, {"text": "two two"})
    assert reply.body["embedding"] == [list(range(2, 33, 2))]
    assert np.shape(reply.body["states"]) == (1, 16, 16)


@pytest.mark.parametrize("cut_from", ["right", "left"])
def test_pairs_and_long_texts_are_cut_as_the_tokenizer_cuts_them(tmp_path, cut_from):
    code = "model = lambda ids, mask, types: [ids, types]"
    options = {"high": 16, "names": WITH_TYPES, "marks_pairs": True, "cut_from": cut_from}
    folder = text_folder(tmp_path, code, ["ids", "types"], **options)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(16, direction=cut_from)
    long = "one two ? " * 9
    texts = ["one", "two", long, long, "two " + long, long]
    seconds = ["two two", long, "one one", "two " + long, long, long]
    document = "two two " + long * 1000 + "one one"

    cut, uncut, single = post(
        folder,
        {"text": texts, "text_pair": seconds, "truncate": True},
        {"text": texts, "text_pair": seconds},
        {"text": document, "truncate": True},
    )
    expected = tokenizer.encode_batch(list(zip(texts, seconds, strict=True)))
    assert cut.body["ids"] == [encoding.ids for encoding in expected]
    assert cut.body["types"] == [encoding.type_ids for encoding in expected]
    assert uncut.status == 413
    assert single.body["ids"] == [tokenizer.encode(document).ids]


def test_a_folder_without_token_types_refuses_a_pair(tmp_path):
    (reply,) = post(text_folder(tmp_path, marks_pairs=True), {"text": "one", "text_pair": "two"})
    assert reply.status == 422
    assert "token_type_ids" in reply.body["error"]


def test_padding_has_the_tokenizers_own_id(tmp_path):
    folder = text_folder(tmp_path, LAST_TOKEN, ["last"], padding={})
    (reply,) = post(folder, {"text": ["one two", "two two one"]}, batches=[1, 4], lengths=[8])
    assert reply.body == {"last": [[2], [1]]}


def test_padding_is_on_the_tokenizers_own_side(tmp_path):
    code = "model = lambda ids, mask: [ids[:, -1:] * 1.0, ids * 1.0]"
    folder = text_folder(tmp_path, code, ["last", "ids"], padding={"direction": "left"})
    (reply,) = post(folder, {"text": ["one two", "two two one"]}, batches=[1, 4], lengths=[8])
    assert reply.body["last"] == [[2], [1]]
    assert reply.body["ids"] == [[1, 2], [2, 2, 1]]


def test_a_pad_id_that_matters_is_not_guessed_in_a_folder_of_one_length(tmp_path):
    folder = text_folder(tmp_path, LAST_TOKEN, ["last"], low=8, high=8)
    short, whole = post(folder, {"text": "one two"}, {"text": "two " * 8})
    assert short.status == 422
    assert whole.body == {"last": [[2]]}


def test_a_model_with_no_mask_gets_the_tokenizers_fixed_length(tmp_path):
    code = "model = lambda ids: ids * 1.0"
    options = {"low": 4, "high": 4, "names": ["input_ids"], "padding": {"length": 4}}
    (reply,) = post(text_folder(tmp_path, code, ["ids"], **options), {"text": ["one two", "two"]})
    assert reply.body == {"ids": [[1, 2, 9, 9], [2, 9, 9, 9]]}


def test_a_model_with_a_mask_and_a_range_ignores_a_leftover_fixed_length(tmp_path):
    (reply,) = post(text_folder(tmp_path, padding={"length": 5}), {"text": ["two", "one " * 6]})
    assert reply.body["tokens"] == [[20], [10] * 6]
