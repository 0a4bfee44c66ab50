"""Load the saved model and check it on the saved example: python run.py"""

from pathlib import Path

import torch

HERE = Path(__file__).parent
import onnxruntime

session = onnxruntime.InferenceSession(HERE / "model.onnx", providers=["CPUExecutionProvider"])
assert session.get_providers()[0] == "CPUExecutionProvider", "The provider did not load."


def model(*inputs):
    feed = {spec.name: x.cpu().numpy() for spec, x in zip(session.get_inputs(), inputs)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


if __name__ == "__main__":
    example = torch.load(HERE / "example.pt")
    with torch.no_grad():
        outputs = model(*example["inputs"])
    outputs = outputs if isinstance(outputs, (tuple, list)) else [outputs]
    for output, expected in zip(outputs, example["outputs"], strict=True):
        output, expected = (t.cpu().double().nan_to_num(1e9, 1e9, -1e9) for t in (output, expected))
        assert (output - expected).norm() <= 0.01 * expected.norm(), "The output has changed."
    print("The saved model gives the expected output:", [tuple(o.shape) for o in outputs])
