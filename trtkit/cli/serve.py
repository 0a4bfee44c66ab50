"""`nbhelpers serve`: a saved folder over HTTP."""

import argparse

from trtkit.deploy.server.flags import add_server_flags, folder_path
from trtkit.deploy.server.main import run_server


def add_flags(command: argparse.ArgumentParser) -> None:
    """Add the folder and the server's flags.

    Args:
        command: The subcommand's parser.
    """
    command.add_argument("folder", type=folder_path, metavar="DIR", help="a saved folder")
    add_server_flags(command)


def serve(args: argparse.Namespace) -> int:
    """Serve a folder until the process is interrupted.

    Args:
        args: The parsed flags.

    Returns:
        The exit status, 0.

    Raises:
        NbhelpersError: If the folder cannot be served.
    """
    run_server(
        args.folder,
        port=args.port,
        batches=args.batches,
        lengths=args.lengths,
        device=args.device,
        stop_with_parent=args.stop_with_parent,
    )
    return 0
