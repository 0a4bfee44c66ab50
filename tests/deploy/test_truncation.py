"""A text counts as truncated when it lost tokens, and not when it fits exactly."""

import json

import pytest
from task_models import MAX_LENGTH

from trtkit.deploy.manifest import read_manifest
from trtkit.deploy.tasks.text import TextPipeline


@pytest.mark.parametrize("special_tokens", [2, 0])
def test_only_a_text_past_the_limit_is_truncated(task_folder, special_tokens):
    folder = task_folder("embedder")[1]
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    if not special_tokens:
        tokenizer["post_processor"] = None
    pipeline = TextPipeline(None, read_manifest(folder), json.dumps(tokenizer))
    room = MAX_LENGTH - special_tokens
    samples = pipeline.preprocess(["cat " * words for words in (room - 1, room, room + 1, 500)])
    assert [sample.truncated for sample in samples] == [False, False, True, True]
    assert [sample.length for sample in samples] == [MAX_LENGTH - 1] + [MAX_LENGTH] * 3
