"""`nbhelpers find-fault`: the nodes of a model that TensorRT gets wrong."""

import argparse

from trtkit.bench import bisect
from trtkit.bench.conversion import Conversion
from trtkit.cli import model_flags
from trtkit.cli.converting import converted, require_free_outputs
from trtkit.errors import BadInput, NbhelpersError
from trtkit.measure.test_inputs import Call, like
from trtkit.rewrites.rules import RULES
from trtkit.runtime.builder import build_engine
from trtkit.runtime.capabilities import why_missing
from trtkit.runtime.trt_runner import TrtRunner

WRITTEN_BESIDE = (".inputs.npz", ".expected.npz", ".txt")


def find_fault(args: argparse.Namespace) -> int:
    """Run the command.

    Args:
        args: The parsed flags.

    Returns:
        0 once there is a verdict, whether or not it is a fault.
    """
    rules = args.rules or ()
    if rules and (model_flags.kind(args) == "onnx" or not set(rules) <= RULES.keys()):
        raise BadInput(f"--rules is for a PyTorch model, and takes any of {list(RULES)}.")
    require_free_outputs(args, suffixes=WRITTEN_BESIDE)
    workarounds = not args.no_workarounds
    with converted(args, rules=rules) as conversion:
        call = conversion.call if why_missing("gpu") else _failing_call(conversion, workarounds)
        print("Cutting the model down", flush=True)
        verdict = bisect.find_fault(
            conversion.path,
            call,
            out=args.out,
            tolerance=conversion.tolerance,
            mismatch=args.mismatch,
            workarounds=workarounds,
        )
    print(verdict)
    return 0


def _failing_call(conversion: Conversion, workarounds: bool) -> Call:
    """Build and check the engine as `bench` does, and return the call on which it does worst."""
    print("Building and checking the whole model", flush=True)
    try:
        shapes = conversion.model.inputs.shapes
        plan = build_engine(conversion.path, shapes, workarounds=workarounds)
        outcome = conversion.judge(TrtRunner(plan, cuda_graph=True))
    except NbhelpersError as error:  # cutting may still find the nodes
        print(f"The whole model fails: {error}")
        return conversion.call
    print(f"The whole model, across its ranges: {outcome['reason'] or 'it passes'}.")
    if not outcome["reason"]:
        return conversion.call
    cases = {case.name: case for case in conversion.trial.cases()}
    return like(cases[outcome["worst_call"]].inputs, conversion.call)
