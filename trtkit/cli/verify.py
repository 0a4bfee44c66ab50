"""`nbhelpers verify`: does a saved folder still give its stored answers, on this machine?"""

import argparse

from trtkit.deploy.verify import verify_folder


def verify(args: argparse.Namespace) -> int:
    """Run the command.

    Args:
        args: The parsed flags.

    Returns:
        0 if the folder gives its answers, and otherwise 1.
    """
    return 0 if verify_folder(args.folder, device=args.device) else 1
