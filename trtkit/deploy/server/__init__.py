"""An HTTP server for a saved folder."""
