"""Loading models, their checkpoints and their inputs."""
