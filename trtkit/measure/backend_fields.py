"""The fields of a row that say which backend ran."""

from collections.abc import Callable, Mapping
from typing import cast

from trtkit.measure.introspect import BackendInfo, is_called_by, what_ran
from trtkit.measure.rows import Row
from trtkit.measure.tensors import main_precision, tensors_in
from trtkit.measure.test_inputs import Call

EVIDENCE = ("backend", "precision", "ran", "engines", "cuda_graph")  # marked, if only supplied


def backend_fields(
    fn: Callable[..., object],
    inputs: Call,
    output: object,
    via: Call | None,
    supplied: Mapping[str, object],
) -> Row:
    """Make a row's account of what ran. Whatever was supplied and not seen is marked so.

    Args:
        fn: The variant.
        inputs: Its call.
        output: What it returned.
        via: `(model, *its_inputs)`, where `fn` is a pipeline around that model.
        supplied: The caller's fields for the row, which replace those that were seen.

    Returns:
        Part of a row.
    """
    if via:
        model = cast(Callable[..., object], via[0])
        info = what_ran(model, *via[1:])
        via_is_unseen = not is_called_by(fn, inputs, model, info)
    else:
        info = what_ran(fn, *inputs)
        via_is_unseen = False

    fields = _seen_fields(info, inputs, output)
    claims = [key for key in EVIDENCE if key in supplied and supplied[key] != fields[key]]
    if fields["precision"] is None and "precision" in claims:  # nothing seen contradicts it
        claims.remove("precision")
    if via_is_unseen and not claims:
        claims = ["via"]

    fields |= {key: supplied[key] for key in fields if key in supplied}
    if claims:
        fields["ran"] = f"{fields['ran']} (SUPPLIED, not seen: {', '.join(claims)})"
    fields["proof"] = "supplied" if claims else "seen"
    return cast(Row, fields)


def _seen_fields(info: BackendInfo, inputs: Call, output: object) -> dict[str, object]:
    given = tensors_in(inputs)
    returned = tensors_in(output)
    device = info.device
    if not device:
        device = returned[0].device.type if returned else "cpu"
    has_copies = any(tensor.device.type != device for tensor in given + returned)
    return {
        "backend": info.backend,
        "precision": info.precision or main_precision(returned) or main_precision(given),
        "scope": "with host copies" if has_copies else "on device",
        "device": device,
        "ran": repr(info),
        "engines": info.engines,
        "cuda_graph": info.cuda_graph,
    }
