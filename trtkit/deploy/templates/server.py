"""Serve this folder over HTTP: `python server.py --help`. It needs aiohttp."""

import runpy
from pathlib import Path

HERE = Path(__file__).resolve().parent
import_copy = runpy.run_path(str(HERE / "_trtkit" / "__init__.py"))["import_copy"]

if __name__ == "__main__":
    import_copy("deploy.server.main").main(default_folder=HERE)
