"""Saving a variant of a model in a folder that needs none of this package."""

import json
import runpy
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from trtkit.deploy import contents
from trtkit.deploy import folder as on_disk
from trtkit.deploy.contents import Facts
from trtkit.deploy.folder import TOKENIZER
from trtkit.error_hints import explain
from trtkit.errors import BadInput, WrongAnswer
from trtkit.export.inputs import ModelInputs
from trtkit.export.onnx_file import OnnxFile, input_spec
from trtkit.measure.memory import release_unused
from trtkit.measure.reports import report
from trtkit.measure.results import Results, Row, passed
from trtkit.measure.tensors import EIGHT_BITS, tensors_in
from trtkit.measure.test_inputs import copied, like
from trtkit.measure.trial import Trial
from trtkit.progress import quietly

SAMPLES_IN_A_LIMIT = 10  # changed answers go both ways, so a few say little


@dataclass
class Candidate:
    """A variant's row, its timed inputs with their ranges, and the error that it is allowed.

    `write(folder)` stores it and returns how run.py is to load it. A failed build has none.
    """

    row: Row
    write: Callable[[Path], Facts] | None
    inputs: ModelInputs
    tolerance: float | None


@dataclass
class Keeper:
    """Saves one of a model's variants in `folder`.

    `outputs` names what the model returns. `unchecked` says why its answers prove nothing, if they
    do not. That and the `caveats` are shown by whatever checks the folder.
    """

    trial: Trial
    outputs: list[str]
    folder: Path
    source: Facts
    unchecked: str
    caveats: list[str]
    calibrated_on: int  # samples
    task: Any = None

    def keep_fastest(self, tried: list[Candidate], shown: Results) -> None:
        """Time saved forms, the fastest row first, until no row left could beat the best."""
        rows = [candidate.row for candidate in tried]
        right = sorted((c for c in tried if passed(c.row)), key=lambda c: c.row["median_ms"])
        with tempfile.TemporaryDirectory() as scratch:
            best: tuple[Row, Path, Facts] | None = None
            for number, candidate in enumerate(right):
                row, staging = candidate.row, Path(scratch, str(number))
                if best and best[0]["saved_ms"] <= row["median_ms"]:
                    break
                try:
                    facts = self._stage(candidate, staging)
                    self._try_out(candidate, staging, facts)
                except Exception as error:  # it still has its row, and the next best is tried
                    row["save_error"] = explain(error)
                    continue
                if row["device"] == "cuda":
                    release_unused()
                if not best or row["saved_ms"] < best[0]["saved_ms"]:
                    best = row, staging, facts
            if best and (reason := self._reason_to_leave(best[0], rows)):
                best[0]["save_error"] = reason
            elif best:
                for row in rows:
                    row["saved"] = row is best[0]
                try:
                    self._finish(*best, shown)
                except Exception as error:  # a full disk, or a file put there in the meantime
                    best[0].update({"saved": False, "save_error": explain(error)})

    def keep_untimed(self, candidate: Candidate, answer: Any) -> None:
        """Save a variant that may be unable to run here. Its graph gave `answer`, if it ran."""
        with tempfile.TemporaryDirectory() as scratch:
            facts = self._stage(candidate, staging := Path(scratch, "staged"))
            excused = candidate.row.get("excused", [])
            self._write_examples(candidate, staging, facts, excused, answer)
            self._finish(candidate.row, staging, facts, Results([candidate.row]))

    def _reason_to_leave(self, winner: Row, rows: list[Row]) -> str | None:
        """Never trade an earlier save for a worse one, when what was wanted has just failed."""
        earlier = on_disk.read_manifest(self.folder).get("row", {}).get("label")
        broken = [row["label"] for row in rows if not passed(row) or "save_error" in row]
        only_the_reference_is_left = winner is rows[0] and len(broken) == len(rows) - 1
        if earlier and broken and (earlier in broken or only_the_reference_is_left):
            return f"{broken[0]} failed, so the earlier save in {self.folder} was left as it was."
        return None

    def _stage(self, candidate: Candidate, staging: Path) -> Facts:
        """Write the model, run.py, and as much of saved.json as run.py needs."""
        assert candidate.write
        staging.mkdir()
        how = candidate.write(staging)
        how |= {"device": candidate.row["device"], "cuda_graph": candidate.row["cuda_graph"]}
        how["compiles"] = how["kind"] == "torch_compile"
        how["inputs"], how["outputs"] = list(candidate.inputs.examples), list(self.outputs)
        expected = tensors_in(self.trial.cases()[0].expected)
        outputs = [_describe(name, x) for name, x in zip(self.outputs, expected, strict=True)]
        inputs: list[Facts] = [
            _describe(spec.name, x)
            | {"min": spec.low, "max": spec.high, "axes": [""] * x.ndim}
            | {"multiple_of": spec.multiple_of}
            for spec, x in zip(candidate.inputs.specs, candidate.inputs.call, strict=True)
        ]
        if (staging / "model.onnx").exists():
            file = OnnxFile(staging / "model.onnx")
            axes = {spec.name: spec.axes for spec in file.specs}
            for described in inputs:
                described["axes"] = axes.get(described["name"]) or described["axes"]
            for described, value in zip(outputs, file.model.graph.output, strict=True):
                with suppress(BadInput):  # a file need not state its outputs' types
                    described["dtype"] = str(input_spec(value).dtype).removeprefix("torch.")
        facts: Facts = {"schema": 1, "source": self.source, "inputs": inputs, "outputs": outputs}
        facts |= {"run": how, "expected_outputs": "the reference's"}
        contents.keep_the_way_of_calling(facts, on_disk.read_manifest(self.folder))
        contents.copy_code(how["kind"], staging)
        (staging / on_disk.MANIFEST).write_text(json.dumps(facts))
        return facts

    def _try_out(self, candidate: Candidate, staging: Path, facts: Facts) -> None:
        """Load a staged variant as a user would, check it, time it, and store its examples."""
        row, inputs = candidate.row, candidate.inputs.call
        with quietly():
            loaded = runpy.run_path(str(staging / "run.py"))["model"]
            inward, outward = _order(facts, "inputs"), _order(facts, "outputs")
            back = sorted(range(len(outward)), key=outward.__getitem__)

            def model(*given: torch.Tensor) -> Any:
                """Call the folder in the model's own order, and with its own form of result."""
                outputs = tensors_in(loaded(*[given[place] for place in inward]))
                return tuple(outputs[place] for place in back) if back[1:] else outputs[0]

            limit = candidate.tolerance
            saved = self.trial.row(row["label"], model, *inputs, seconds=0.3, tolerance=limit)
            if not passed(saved):
                raise WrongAnswer(f"Its saved form is wrong. {saved['reason']}")
            answer = tensors_in(model(*copied(inputs)))
        for described, place in zip(facts["outputs"], outward, strict=True):
            described |= _describe(described["name"], answer[place])
        self._write_examples(candidate, staging, facts, saved["excused"], answer)
        row["saved_ms"] = saved["median_ms"]

    def _write_examples(
        self, candidate: Candidate, staging: Path, facts: Facts, excused: list[str], answer: Any
    ) -> None:
        """Store each case with the reference's outputs, but for those that a check `excused`.

        They passed by a metric, or differ only where they are padded. Of them only the timed one
        is kept, with the variant's own `answer`.
        """
        (timed, *others), examples = self.trial.cases(), []
        if timed.name in excused:
            timed, facts["expected_outputs"] = replace(timed, expected=answer), "its own, as scored"
        for case in (timed, *(case for case in others if case.name not in excused)):
            given = like(case.inputs, candidate.inputs.call)
            inputs = [given[place] for place in _order(facts, "inputs")]
            outputs = [tensors_in(case.expected)[place].cpu() for place in _order(facts, "outputs")]
            examples.append({"name": case.name, "inputs": inputs, "outputs": outputs})
        content = {**examples[0], "others": examples[1:]}
        contents.write_archive(torch.save, content, staging / "example.pt")
        tolerance = candidate.tolerance and min(candidate.tolerance, 1e30)  # JSON has no infinity
        facts["limits"] = {"tolerance": tolerance, "mismatch": self.trial.mismatch}

    def _finish(self, row: Row, staging: Path, facts: Facts, shown: Results) -> None:
        earlier, how = on_disk.read_manifest(self.folder), facts["run"]
        users_own = (self.folder / TOKENIZER).exists() and TOKENIZER not in earlier.get("files", ())
        if self.source.get("tokenizer") and not users_own:
            shutil.copyfile(self.source["tokenizer"], staging / TOKENIZER)
        facts["versions"] = contents.write_requirements(how["kind"], staging, self.folder, earlier)
        unchecked = self.unchecked or (row["checked"] if row.get("unchecked") else "")
        steps = [
            f"Input {spec['name']!r} fails at any sizes but multiples of {spec['multiple_of']}."
            for spec in facts["inputs"]
            if max(spec["multiple_of"], default=1) > 1
        ]
        caveats = [*self.caveats, unchecked, *steps, *self._account_of_eight_bits(row)]
        facts["caveats"] = [text for text in caveats if text]
        facts["unchecked"] = bool(unchecked)
        notes = [f"Saved: {row['label']}. To check it on this machine: python run.py"]
        notes += [*facts["caveats"], contents.source_in_words(self.source)]
        if "rebuild" in how:
            if facts["limits"]["tolerance"] is not None:
                how["rebuild"] += f" --tolerance {facts['limits']['tolerance']}"
            notes += [f"For another GPU or TensorRT, run there, in this folder: {how['rebuild']}"]
        report(shown, staging / "report.md", notes, model=row["model"], batch=row["batch"])
        facts["files"] = sorted(on_disk.files_in(staging) - {on_disk.MANIFEST})
        facts |= {"gpu": shown.machine.get("gpu"), "row": row}
        editable = [name for name in facts["files"] if name in (*on_disk.EDITABLE, TOKENIZER)]
        facts["fingerprints"] = {name: on_disk.fingerprint(staging / name) for name in editable}
        fixed = set(facts["files"]) - {*editable, "requirements.txt"}
        fixed = {name for name in fixed if not on_disk.KERNELS.fullmatch(name)}
        facts["checksums"] = {name: on_disk.checksum(staging / name) for name in sorted(fixed)}
        (staging / on_disk.MANIFEST).write_text(json.dumps(facts, indent=1))
        hashed = {*on_disk.fingerprints_in(earlier), *earlier.get("checksums", ())}
        for name in {*on_disk.EDITABLE, "model.onnx", "model.pt2"} - hashed:
            if name in earlier.get("files", ()) and (self.folder / name).exists():
                shutil.copy2(self.folder / name, staging / f"{name}.old")  # it may have been edited
        on_disk.replace_with(self.folder, staging)

    def _account_of_eight_bits(self, row: Row) -> Iterator[str]:
        if row["precision"] not in EIGHT_BITS or not self.calibrated_on:
            return
        yield f"Calibrated to {row['precision']} on the peaks of {self.calibrated_on} samples."
        judge = row.get("gate", f"a stated tolerance of {self.trial.tolerance}")
        count = row.get("images", 0 if "gate" in row else row["batch"])
        yield f"It was judged by {judge}, on {count or 'an unstated number of'} samples."
        if "gate" in row and count and count * row["limit"] / 100 < SAMPLES_IN_A_LIMIT:
            yield f"WARNING: that limit is under {SAMPLES_IN_A_LIMIT} samples, so luck may decide."


def _order(facts: Facts, side: str) -> list[int]:
    """Return, for each of the folder's "inputs" or "outputs", its place among the model's own."""
    return [facts["run"][side].index(spec["name"]) for spec in facts[side]]


def _describe(name: str, x: torch.Tensor) -> Facts:
    return {"name": name, "dtype": str(x.dtype).removeprefix("torch."), "shape": list(x.shape)}
