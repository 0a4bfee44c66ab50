"""Each backend of a saved folder, loaded from its files and its "run" settings."""

import pytest
import torch

from nbhelpers import build_engine, compare, import_tensorrt
from trtkit.deploy.loaders import load_backend
from trtkit.measure.tensors import tensors_in

SHAPES = {"x": ((1, 16), (4, 16), (8, 16))}


def assert_right_at_any_shape(backend, weight, device):
    example = torch.randn(4, 16, device=device)
    specialized = backend.specialize(example)
    for run, batch in [(specialized, 4), (backend.run, 6), (specialized, 4)]:
        x = torch.randn(batch, 16)
        (output,) = tensors_in(run(x.to(device)))
        assert compare(output, x @ weight)


def test_eager(tmp_path):
    model = torch.nn.Linear(16, 16, bias=False).requires_grad_(False)
    any_batch = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (torch.randn(4, 16),), dynamic_shapes=any_batch)
    torch.export.save(program, tmp_path / "model.pt2")
    how = {"kind": "eager", "cudnn_benchmark": torch.backends.cudnn.benchmark}
    assert_right_at_any_shape(load_backend(tmp_path, how), model.weight.T, "cpu")


def test_onnx_runtime(dense_onnx, tmp_path):
    path, weight = dense_onnx()
    path.rename(tmp_path / "model.onnx")
    how = {
        "kind": "onnxruntime",
        "providers": {"CPUExecutionProvider": {}},
        "level": "ORT_ENABLE_ALL",
        "cuda_graph": False,
    }
    assert_right_at_any_shape(load_backend(tmp_path, how), weight, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("num_streams", [1, 2])
def test_tensorrt(dense_onnx, tmp_path, num_streams):
    path, weight = dense_onnx()
    build_engine(path, SHAPES).save(tmp_path / "model.plan")
    how = {
        "kind": "tensorrt",
        "library": import_tensorrt().__name__,
        "precision": "fp32",
        "rebuild": "",
        "cuda_graph": True,
        "lanes": num_streams,
    }
    backend = load_backend(tmp_path, how)
    if num_streams == 1:
        assert_right_at_any_shape(backend, weight, "cuda")
        return
    graph = backend.specialize(torch.randn(4, 16, device="cuda"))  # it is saved for one shape only
    x = torch.randn(4, 16)
    assert compare(graph(x.cuda()), x @ weight)
