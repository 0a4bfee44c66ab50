"""Running the course: the commands doctor, fetch, init, record and stale."""
