"""What a running notebook rests on: `setup`, skipped cells, and recorded rows."""
