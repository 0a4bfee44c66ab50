from nbhelpers.course.cli import main
from trtkit.paths import atomic_write, cache_folder


def test_clearing_the_cache_forgets_the_searchs_decisions(capsys):
    decision = atomic_write(cache_folder("tuning", "one.json"), b"{}")
    assert main(["cache"]) == 0
    assert decision.exists()
    assert main(["cache", "--clear"]) == 0
    assert not decision.exists()
    assert "Deleted 0 plans and 1 search decisions" in capsys.readouterr().out
