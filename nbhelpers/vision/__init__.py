"""Images, ImageNet folders, MNIST and image models."""

from nbhelpers.lazy import offer

__all__, __getattr__ = offer(
    __name__,
    {
        "imagenet": "ImageNetFolder top_labels",
        "images": "PHOTOS photo_crops",
        "mnist": "load_mnist shipped_digits",
        "small": "TransformerBlock small_cnn",
        "zoo": "load_classifier model_names",
    },
)
