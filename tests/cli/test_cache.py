"""`nbhelpers cache` lists and deletes its own files, and no others."""

import pytest

from nbhelpers import build_engine
from trtkit.paths import atomic_write, cache_folder


@pytest.mark.builder
def test_the_cache_is_listed_and_cleared(run, dense_onnx):
    path, _ = dense_onnx(batch=2)
    build_engine(path)
    for flags, said in [("", "dense.onnx: fp32"), ("--clear", "Deleted 1"), ("", "0 plans")]:
        status, text = run(f"cache {flags}")
        assert status == 0
        assert said in text


def test_clearing_forgets_the_searchs_decisions_and_keeps_the_users_files(run):
    decision = atomic_write(cache_folder("tuning", "0" * 32 + ".json"), b"{}")
    mine = atomic_write(cache_folder("engines", "production.plan"), b"mine")
    run("cache")
    assert decision.exists()
    _, text = run("cache --clear")
    assert "Deleted 0 plans and 1 search decisions" in text
    assert not decision.exists()
    assert mine.exists()
