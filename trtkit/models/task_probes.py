"""Awkward raw inputs, on which a saved folder must answer as its model's library does."""

import io
from itertools import cycle, islice

from PIL import Image

from trtkit.deploy.tasks.pipeline import Item
from trtkit.models.images import photo_crops

QUERY = "How many people live in Berlin?"
PASSAGE = "Berlin has 3,520,031 registered inhabitants, in an area of 891.82 square kilometers."
TEXTS = {
    "one word": "engine",
    "a sentence": "the cat sleeps in the garden, and a dog runs on the roof.",
    "capitals": "The Cat Sleeps In The GARDEN",
    "accents": "Crème brûlée at the café in Zürich: naïve, 東京, 🙂",
    "spaces and line breaks": "  the engine  built,\tand every\nanswer was right \n",
    "a special token's name": "a dog [SEP] runs </s> in the garden",
    "a paragraph": f"{PASSAGE} It crashed twice, and then lost my weights. " * 3,
}
PAIRS = {
    "a pair": (QUERY, PASSAGE),
    "an unrelated pair": (QUERY, "the quick red bird sings on the roof"),
}


def text_probes(max_length: int, singles: bool, pairs: bool) -> dict[str, Item]:
    """Return texts by what is awkward about them.

    Args:
        max_length: The number of tokens at which texts are cut. Some probes are longer.
        singles: Whether the model takes single texts.
        pairs: Whether it takes pairs.
    """
    # The two ends differ, so cutting the wrong one changes the answer.
    start = _words(TEXTS["a sentence"], max_length // 2 + 3)
    end = _words(TEXTS["a paragraph"], max_length)
    texts = TEXTS | {"a text past the length limit": f"{start} {end}"}
    probes: dict[str, Item] = {}
    for name, text in texts.items():
        probes[name] = text if singles else ("the cat", text)
    if pairs:
        probes |= PAIRS
        probes["a pair past the length limit"] = (end, start)
    return probes


def image_probes() -> dict[str, Item]:
    """Return the content of some image files, by what is awkward about them."""
    astronaut, camera, cat, coffee = photo_crops(4)
    return {
        "a photograph": _encoded(cat, "JPEG"),
        "a gray image": _encoded(camera.convert("L"), "JPEG"),
        "a wide image": _encoded(coffee.resize((640, 200)), "JPEG"),
        "a tall image": _encoded(astronaut.resize((251, 413)), "JPEG"),
        "a small image": _encoded(coffee.resize((75, 50)), "PNG"),
    }


def open_probe(item: Item) -> Image.Image:
    """Open an image probe as a user of its library would, with none of this package's code."""
    assert isinstance(item, bytes)
    return Image.open(io.BytesIO(item))


def _words(text: str, count: int) -> str:
    return " ".join(islice(cycle(text.split()), count))


def _encoded(image: Image.Image, file_format: str) -> bytes:
    content = io.BytesIO()
    image.save(content, file_format)
    return content.getvalue()
