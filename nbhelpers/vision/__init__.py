"""Images, ImageNet folders, MNIST and image models."""
