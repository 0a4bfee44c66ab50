"""Saving the winning variant with a script that runs it without this package."""

import json
import shutil
import tempfile
from pathlib import Path
from string import Template

import torch

from nbhelpers.benchmarking.backends import Built
from nbhelpers.errors import BadInput
from nbhelpers.measuring.results import Row
from nbhelpers.measuring.tensors import tensors_in

MANIFEST = "saved.json"

SCRIPT = Template('''\
"""Load the saved model and check it on the saved example: python run.py"""

from pathlib import Path

import torch

HERE = Path(__file__).parent
$loader

if __name__ == "__main__":
    example = torch.load(HERE / "example.pt")
    with torch.no_grad():
        outputs = model(*example["inputs"])
    outputs = outputs if isinstance(outputs, (tuple, list)) else [outputs]
    for output, expected in zip(outputs, example["outputs"], strict=True):
        output, expected = (t.cpu().double().nan_to_num(1e9, 1e9, -1e9) for t in (output, expected))
        assert (output - expected).norm() <= $tolerance * expected.norm(), "The output has changed."
    print("The saved model gives the expected output:", [tuple(o.shape) for o in outputs])
''')

LOADERS = {
    "eager": 'model = torch.export.load(HERE / "model.pt2").module()\n',
    "torch_compile": """\
import torch._inductor.config

torch._inductor.config.freezing = True
# "reduce-overhead" replays a CUDA graph, and reuses its output: clone what you keep.
model = torch.compile(torch.export.load(HERE / "model.pt2").module(), mode="reduce-overhead")
""",
    "torch_tensorrt": """\
import importlib.util
import sys

if importlib.util.find_spec("tensorrt_rtx"):
    sys.modules["tensorrt.plugin"] = None  # TensorRT-RTX ships it empty, which trips the next line
import torch_tensorrt

model = torch_tensorrt.load(str(HERE / "model.pt2")).module()
""",
    "onnxruntime": """\
import onnxruntime

session = onnxruntime.InferenceSession(HERE / "model.onnx", providers=["$provider"])
assert session.get_providers()[0] == "$provider", "The provider did not load."


def model(*inputs):
    feed = {spec.name: x.cpu().numpy() for spec, x in zip(session.get_inputs(), inputs)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]
""",
    "tensorrt": """\
import $library as trt

runtime = trt.Runtime(trt.Logger())
engine = runtime.deserialize_cuda_engine((HERE / "model.plan").read_bytes())
assert engine, "A plan runs only with the TensorRT version and the kind of GPU that built it."
context, stream = engine.create_execution_context(), torch.cuda.Stream()
INPUTS = $inputs
OUTPUTS = $outputs


def model(*inputs):
    tensors = {n: x.to("cuda", t).contiguous() for (n, t), x in zip(INPUTS.items(), inputs)}
    for name, tensor in tensors.items():
        assert context.set_input_shape(name, tuple(tensor.shape)), f"{name} is out of range."
    for name, dtype in OUTPUTS.items():
        shape = tuple(context.get_tensor_shape(name))
        tensors[name] = torch.empty(shape, dtype=dtype, device="cuda")
    for name, tensor in tensors.items():
        context.set_tensor_address(name, tensor.data_ptr())
    stream.wait_stream(torch.cuda.current_stream())
    assert context.execute_async_v3(stream.cuda_stream)
    torch.cuda.current_stream().wait_stream(stream)
    return [tensors[name] for name in OUTPUTS]
""",
}


def earlier_files(folder: Path) -> list[Path]:
    """Return what an earlier save put in `folder`. Refuse a folder that holds anything else."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file. Give a new or empty folder to save to.")
    present = [path for path in folder.glob("*") if path.name != "__pycache__"]
    try:
        ours = {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if strangers := sorted(path.name for path in present if path.name not in ours):
        raise BadInput(f"{folder} already holds {strangers[0]}. Give a new or empty folder.")
    return present


def keep(
    built: Built, row: Row, inputs: list[torch.Tensor], expected: object, folder: Path
) -> None:
    """Write the variant, an example and run.py. An earlier save goes only once all is written."""
    folder.mkdir(parents=True, exist_ok=True)
    old = earlier_files(folder)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        staging = Path(name)
        kind = built.write(staging)
        loader = Template(LOADERS[kind]).substitute(built.script_values)
        script = SCRIPT.substitute(loader=loader, tolerance=row["tolerance"])
        (staging / "run.py").write_text(script, encoding="utf-8")
        outputs = [tensor.cpu() for tensor in tensors_in(expected)]
        torch.save(
            {"inputs": [t.clone() for t in inputs], "outputs": outputs}, staging / "example.pt"
        )
        files = sorted(path.name for path in staging.iterdir())
        manifest = json.dumps({"schema": 1, "files": files, "row": row}, indent=1)
        (staging / MANIFEST).write_text(manifest, encoding="utf-8")
        for path in old:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in staging.iterdir():
            shutil.move(path, folder / path.name)
