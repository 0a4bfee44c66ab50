import pytest
import task_models

from nbhelpers.course.cli import main


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    """Return a tiny model's own folder and its saved one, making each kind only once."""
    made = {}

    def make(kind):
        if kind not in made:
            root = tmp_path_factory.mktemp(kind)
            model = getattr(task_models, f"tiny_{kind}")(root / "model")
            assert main(["export", "--model", str(model), "--save", str(root / "saved")]) == 0
            made[kind] = model, root / "saved"
        return made[kind]

    return make
