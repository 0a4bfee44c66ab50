"""From raw input to an answer: texts and images in, vectors or labels out."""
