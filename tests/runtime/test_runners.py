"""What ONNX Runtime's and TensorRT's runners have in common, then what each has alone."""

import ctypes
from functools import partial

import numpy as np
import onnx
import psutil
import pytest
import torch

from nbhelpers import NbhelpersError, OrtRunner, TrtRunner, build_engine, compare, export_onnx
from trtkit.export.fp16 import onnx_to_fp16
from trtkit.export.onnx_int8 import quantize_int8
from trtkit.measure.memory import gpu_memory_mb, release_unused
from trtkit.runtime.cuda_graph import MAX_GRAPHS
from trtkit.runtime.layers import describe_layer, layer_table
from trtkit.runtime.ort_runner import PROVIDERS, has_provider

SHAPES = {"x": ((1, 16), (4, 16), (8, 16))}
ON_GPU = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("ort cuda", "trt", "trt graph")]


def open_in_tensorrt(path, shapes=None, *, cuda_graph):
    return TrtRunner(build_engine(path, shapes), cuda_graph=cuda_graph)


@pytest.fixture(params=["ort cpu", *ON_GPU])
def open_runner(request):
    library, _, option = request.param.partition(" ")
    if library == "trt":
        return partial(open_in_tensorrt, cuda_graph=option == "graph")
    if not has_provider(option):
        pytest.skip("this ONNX Runtime is the CPU build")
    return lambda path, shapes=None: OrtRunner(path, option)


def test_each_batch_is_right_and_stays_right(open_runner, dense_onnx):
    path, weight = dense_onnx()
    runner = open_runner(path, SHAPES)
    inputs = [torch.randn(batch, 16) for batch in (3, 8, 1, 3)]
    outputs = [runner(x) for x in inputs]
    assert compare(outputs, [x @ weight for x in inputs])


@pytest.mark.parametrize("threads", [1, 3])
def test_onnx_runtime_gets_as_many_threads_as_pytorch(threads, dense_onnx, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    session = OrtRunner(dense_onnx()[0]).session
    assert session.get_session_options().intra_op_num_threads == threads


def test_layout_type_and_place_never_change_the_answer(open_runner, dense_onnx):
    path, weight = dense_onnx()
    runner = open_runner(path, SHAPES)
    x = torch.randn(4, 16, device=runner.device)
    forms = [
        x.T.contiguous().T,
        torch.stack([x, -x], -1)[..., 0],
        torch.cat([x[0, :1], x.flatten()])[1:].view(4, 16),  # contiguous, but not aligned
        x.double(),
        x.cpu(),
        x.clone().requires_grad_(),
        x.cpu().numpy().astype(">f8"),
        x.flip(0).cpu().numpy()[::-1],
    ]
    assert compare([runner(form) for form in forms], [x.cpu() @ weight] * len(forms))


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ([torch.zeros(0, 16)], r"'x' has shape \(0, 16\), but must be \((1 or more|1 to 8), 16\)"),
        ([torch.zeros(16)], r"'x' has shape \(16,\)"),
        ([torch.zeros(2, 16, dtype=torch.uint8)], "'x' is torch.uint8, but must be torch.float32"),
        ([[1.0] * 16], "not list"),
        ([], r"takes the inputs \['x'\]"),
    ],
)
def test_bad_inputs_are_named(open_runner, dense_onnx, args, said):
    with pytest.raises(NbhelpersError, match=said):
        open_runner(dense_onnx()[0], SHAPES)(*args)


def test_several_inputs_and_outputs(open_runner, scorer, tmp_path):
    model, inputs, shapes = scorer
    runner = open_runner(export_onnx(model, inputs(1, 5), tmp_path / "m.onnx", shapes), shapes)
    for batch, length in [(1, 2), (4, 12), (3, 7)]:
        given = inputs(batch, length)
        outputs = runner(weights=given["weights"], tokens=given["tokens"].int())
        assert compare(outputs, model(**given))


def test_a_boolean_output_is_boolean(open_runner, tmp_path):
    text = '<ir_version:9,opset_import:["":18]> g (float[4] x,float[4] y)=>(bool[4] z){z=Less(x,y)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    less = open_runner(tmp_path / "m.onnx")(torch.arange(4.0), torch.full((4,), 1.5))
    assert (~less).tolist() == [False, False, True, True]


def test_operators_that_lack_fp16_stay_in_fp32_when_a_file_is_converted(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version:9,opset_import:["":18]> g (float[1,2,4] b,float[1,1,2] s)=>(int64[n,3] kept)'
        "<int64[1] most={2}>{[abs] a=Abs(b) [nms] kept=NonMaxSuppression(a,s,most)}"
    )
    onnx.save(model, tmp_path / "m.onnx")
    runner = OrtRunner(onnx_to_fp16(tmp_path / "m.onnx", tmp_path / "half.onnx"))
    boxes = torch.tensor([[[0.0, 0, 1, 1], [2, 2, 3, 3]]])
    assert runner(boxes, torch.tensor([[[0.2, 0.9]]]))[:, 2].tolist() == [1, 0]


def test_int8_matmuls_do_not_saturate(dense_onnx, tmp_path):
    path, weight = dense_onnx()
    x = torch.randn(64, 16)
    runner = OrtRunner(quantize_int8(path, [x], tmp_path / "int8.onnx"))
    assert compare(runner(x), x @ weight, tolerance=0.05)


def test_an_old_zoo_model_matches_its_reference_tensors(open_runner, eval_data):
    runner = open_runner(eval_data / "onnx/mnist-8/model.onnx")
    for number in range(3):
        folder = eval_data / f"onnx/mnist-8/test_data_set_{number}"
        x = onnx.numpy_helper.to_array(onnx.load_tensor(folder / "input_0.pb"))
        expected = onnx.numpy_helper.to_array(onnx.load_tensor(folder / "output_0.pb"))
        assert compare(runner(x), expected)


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_a_provider_runs_or_raises_but_never_falls_back(dense_onnx, provider):
    try:
        said = OrtRunner(dense_onnx()[0], provider).what_ran().detail
    except NbhelpersError as error:
        said = str(error)
    assert PROVIDERS[provider][0] in said


def test_inspector_json_is_read_in_both_forms():
    old = {"Name": "a", "Outputs": [{"Dimensions": [1, 8], "Format/Datatype": "Half"}]}
    new = {"Name": "a", "Outputs": [{"Dimensions": [1, 8], "Datatype": "Half", "Format": "HWC8"}]}
    assert describe_layer(old)["format"] == "Half"
    assert describe_layer(new)["format"] == "Half HWC8"
    assert describe_layer("a")["format"] == ""
    assert describe_layer(old)["output"] == "1x8"


@pytest.mark.gpu
class TestTensorRT:
    def test_a_batch_past_the_profile(self, dense_onnx):
        with pytest.raises(NbhelpersError, match=r"\(9, 16\), but must be \(1 to 8, 16\)"):
            TrtRunner(build_engine(dense_onnx()[0], SHAPES))(torch.zeros(9, 16))

    def test_inputs_that_disagree_with_each_other(self, scorer, tmp_path):
        model, inputs, shapes = scorer
        path = export_onnx(model, inputs(2, 5), tmp_path / "m.onnx", shapes)
        runner = TrtRunner(build_engine(path, shapes))
        given = inputs(2, 5)
        with pytest.raises(NbhelpersError, match="do not fit"):
            runner(given["tokens"], torch.rand(3, 7))
        assert compare(runner(**given), model(**given))

    @pytest.mark.parametrize("cuda_graph", [False, True])
    def test_it_keeps_order_with_the_callers_stream(self, dense_onnx, tmp_path, cuda_graph):
        path, weight = dense_onnx()
        runner = TrtRunner(build_engine(path, SHAPES).save(tmp_path / "p"), cuda_graph=cuda_graph)
        with torch.inference_mode():
            runner(torch.zeros(4, 16))
        for stream in (torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                x = torch.zeros(4, 16, device="cuda")
                torch.cuda._sleep(100_000_000)  # the input is ready only long after the call
                assert compare(runner(x.add_(1)) * 2, 2 * torch.ones(4, 16) @ weight)

    def test_more_shapes_than_graphs(self, dense_onnx):
        path, weight = dense_onnx()
        plan = build_engine(path, {"x": ((1, 16), (4, 16), (32, 16))})
        runner = TrtRunner(plan, cuda_graph=True, specialize=False)
        inputs = [torch.randn(batch, 16) for batch in range(1, MAX_GRAPHS + 3)] * 2
        assert compare([runner(x) for x in inputs], [x @ weight for x in inputs])
        assert runner.what_ran(inputs[0]).cuda_graph
        assert not runner.what_ran(inputs[-1]).cuda_graph

    def test_super_resolution_matches_onnx_runtime(self, eval_data):
        path = eval_data / "onnx/super-resolution/model.onnx"
        reference = OrtRunner(path)
        x = torch.rand(2, 1, 224, 224)
        shapes = {reference.inputs[0].name: [(n, 1, 224, 224) for n in (1, 2, 4)]}
        assert compare(TrtRunner(build_engine(path, shapes))(x), reference(x))

    def test_layer_table(self, dense_onnx):
        layers = layer_table(TrtRunner(build_engine(dense_onnx(batch=4)[0])), torch.ones(4, 16))
        assert layers["share"].sum() == pytest.approx(1)
        assert layers["type"].any()

    @pytest.mark.parametrize("cuda_graph", [False, True])
    def test_memory_stays_flat(self, dense_onnx, cuda_graph):
        plan = build_engine(dense_onnx(batch=256, width=2048)[0])  # 17 MB of weights, 2 MB a call
        x = torch.randn(256, 2048, device="cuda")

        def megabytes_after(runners, calls):
            for _ in range(runners):
                runner = TrtRunner(plan, cuda_graph=cuda_graph)
                for _ in range(calls):
                    runner(x)
            del runner
            release_unused()
            ctypes.CDLL(None).malloc_trim(0)  # glibc keeps what the kernel compiler has freed
            return np.array([gpu_memory_mb(), psutil.Process().memory_info().rss / 1e6])

        before = megabytes_after(runners=15, calls=100)
        calls = megabytes_after(runners=1, calls=10_000) - before
        runners = megabytes_after(runners=50, calls=1) - before
        print("MB of growth (GPU, host) after 10,000 calls and after 50 runners:", calls, runners)
        assert calls.max() < 50
        assert runners[0] < 50  # runners that were kept alive would cost over 800
        # TensorRT-RTX 1.4 keeps about 1 MB of host memory for each context that it has made.
        assert runners[1] < 50 * 2
