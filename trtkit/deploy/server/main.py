"""Start and stop the server. Saved folders carry a copy."""

import argparse
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ...errors import BadInput, NbhelpersError, Unavailable
from .flags import add_server_flags, folder_path
from .limits import MAX_WAITING

HOST = "127.0.0.1"
SHUTDOWN_SECONDS = 3
SWITCH_SECONDS = 0.0005
DESCRIPTION = """Serve a saved folder over HTTP: POST /predict, and for a folder with such a task,
POST /v1/embeddings or POST /rerank. GET /health runs the model once, and GET /stats counts the work
done. There is no authentication and no TLS, so it listens on the loopback address only: put a proxy
in front of it."""


def main(argv: Sequence[str] | None = None, default_folder: Path | None = None) -> None:
    """Run the command line of a folder's `server.py`.

    Args:
        argv: The arguments. By default, those of the process.
        default_folder: The folder to serve if the arguments name none.

    Raises:
        SystemExit: With the reason, if the folder cannot be served.
    """
    parser = argparse.ArgumentParser(description=DESCRIPTION)
    parser.add_argument(
        "folder", type=folder_path, nargs="?", default=default_folder, help="default: this file's"
    )
    add_server_flags(parser)
    args = parser.parse_args(argv)
    if args.folder is None:
        parser.error("name the folder to serve")
    try:
        run_server(
            Path(args.folder),
            port=args.port,
            batches=args.batches,
            lengths=args.lengths,
            device=args.device,
            stop_with_parent=args.stop_with_parent,
        )
    except NbhelpersError as error:
        sys.exit(str(error))


def run_server(
    folder: Path,
    *,
    port: int,
    batches: Sequence[int],
    lengths: Sequence[int],
    device: str | None,
    stop_with_parent: bool,
) -> None:
    """Check a folder, print `Ready at` and the address, and serve until interrupted.

    Args:
        folder: A saved folder of any release.
        port: The loopback port, or 0 for any free one.
        batches: Batch sizes at which tensor requests may share a call.
        lengths: Lengths to which their tokens may be padded.
        device: "cpu" to run a TensorRT folder's ONNX file, or None for the saved device.
        stop_with_parent: Whether to stop when standard input is closed.

    Raises:
        Unavailable: If aiohttp is not installed.
        BadInput: If the port is taken, the folder fails its check, or a flag is unsafe for it.
    """
    if stop_with_parent:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    if find_spec("aiohttp") is None:
        raise Unavailable("The server needs aiohttp: pip install aiohttp")

    # Imported here so that --help does not wait for PyTorch.
    from aiohttp import web

    from .app import make_app

    try:
        listener = socket.create_server((HOST, port))
        app = make_app(folder, batches=batches, lengths=lengths, device=device)
    except (NbhelpersError, OSError, OverflowError, RuntimeError, ValueError) as error:
        raise BadInput(f"Cannot serve {folder}: {error}") from error

    gc.freeze()  # or each full collection would stop every client to walk PyTorch's objects
    # A request needs the GIL dozens of times. By default it waits 5 ms each time, if another
    # thread is encoding a large reply.
    sys.setswitchinterval(SWITCH_SECONDS)

    loop = None
    if find_spec("uvloop"):
        import uvloop

        loop = uvloop.new_event_loop()

    address = f"http://{HOST}:{listener.getsockname()[1]}"
    web.run_app(
        app,
        sock=listener,
        loop=loop,
        backlog=MAX_WAITING,
        access_log=None,
        handler_cancellation=True,  # drops the request of a client that has gone
        shutdown_timeout=SHUTDOWN_SECONDS,
        print=lambda _: print(f"Ready at {address}", flush=True),
    )


def _stop_when_stdin_closes() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
