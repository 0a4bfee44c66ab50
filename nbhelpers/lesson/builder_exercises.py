"""Exercises that call TensorRT's builder. What an answer has made is read back, and built."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbhelpers.lesson.exercise_bank import Exercise
from nbhelpers.runtimes import libraries
from nbhelpers.runtimes.build import new_network

Answer = Callable[..., Any]
_trt = libraries.import_tensorrt
# The settings that a shape does not show, for each type of layer.
_SETTINGS = {
    "ACTIVATION": ("IActivationLayer", "type"),
    "POOLING": ("IPoolingLayer", "type"),
    "ELEMENTWISE": ("IElementWiseLayer", "op"),
    "TOPK": ("ITopKLayer", "op"),
    "GRID_SAMPLE": ("IGridSampleLayer", "interpolation_mode"),
}


def _adds_layers(kind: str = "float32") -> Answer:
    """Give an answer a network and an input of the case's shape, and describe what it adds."""

    def run(answer: Answer, shape: tuple[int, ...], *rest: Any) -> Any:
        builder, network = new_network()
        made = answer(network, network.add_input("x", getattr(_trt(), kind), shape), *rest)
        if made is None:
            return None
        outputs = made if isinstance(made, tuple) else (made,)
        for output in outputs:
            if not isinstance(output, _trt().ITensor):
                raise TypeError("return a tensor, such as layer.get_output(0)")
            network.mark_output(output)
        if not libraries.build_serialized(builder, network, builder.create_builder_config()):
            raise ValueError(libraries.last_errors())
        return {
            "the shapes": [tuple(output.shape) for output in outputs],
            "the types": [output.dtype.name for output in outputs],
            "the layers": sorted(_describe(layer) for layer in network),
        }

    return run


def _describe(layer: Any) -> str:
    if (name := layer.type.name) not in _SETTINGS:
        return str(name)
    layer.__class__ = getattr(_trt(), _SETTINGS[name][0])
    return f"{name} {getattr(layer, _SETTINGS[name][1]).name}"


def _profiles(answer: Answer, *case: Any) -> Any:
    builder, _ = new_network()
    made = answer(builder, *case)
    profiles = made if isinstance(made, list) else [made]
    return made and [[tuple(shape) for shape in each.get_shape("x")] for each in profiles]


def _config(answer: Answer, megabytes: int) -> Any:
    builder, _ = new_network()
    return (config := answer(builder, megabytes)) and {
        "the verbosity": config.profiling_verbosity.name,
        "the workspace's bytes": config.get_memory_pool_limit(_trt().MemoryPoolType.WORKSPACE),
    }


def _chain(answer: Answer, length: int) -> Any:
    """Give an answer a chain of activations, and name the tensors that end up as outputs."""
    _, network = new_network()
    x = network.add_input("x", _trt().float32, (2, 8))
    for number in range(length):
        x = network.add_activation(x, _trt().ActivationType.TANH).get_output(0)
        x.name = f"step {number}"
    network.mark_output(x)
    marked = answer(network) and range(network.num_outputs)
    return marked and sorted(network.get_output(index).name for index in marked)


def _pool(kind: str, stride: int) -> Answer:
    def add(network: Any, x: Any) -> Any:
        x = network.add_activation(x, _trt().ActivationType.RELU).get_output(0)
        pool = network.add_pooling_nd(x, getattr(_trt().PoolingType, kind), (2, 2))
        pool.stride_nd = (stride, stride)
        return pool.get_output(0)

    return add


def _grouped(padding: int) -> Answer:
    def add(network: Any, x: Any, weight: np.ndarray) -> Any:
        conv = network.add_convolution_nd(x, len(weight), (3, 3), weight)
        conv.num_groups, conv.padding_nd = x.shape[1] // weight.shape[1], (padding, padding)
        return conv.get_output(0)

    return add


def _square(widen: bool) -> Answer:
    def add(network: Any, x: Any) -> Any:
        x = network.add_cast(x, _trt().float32).get_output(0) if widen else x
        return network.add_elementwise(x, x, _trt().ElementWiseOperation.PROD).get_output(0)

    return add


def _best(axes: int) -> Answer:
    def add(network: Any, scores: Any, k: int) -> Any:
        layer = network.add_topk(scores, _trt().TopKOperation.MAX, k, axes)
        return layer.get_output(0), layer.get_output(1)

    return add


def _sample(mode: str) -> Answer:
    def add(network: Any, x: Any) -> Any:
        layer = network.add_grid_sample(x, network.add_input("grid", x.dtype, (1, 4, 4, 2)))
        layer.interpolation_mode = getattr(_trt().InterpolationMode, mode)
        return layer.get_output(0)

    return add


def _profile(builder: Any, *shapes: tuple[int, ...]) -> Any:
    profile = builder.create_optimization_profile()
    profile.set_shape("x", *shapes)
    return profile


def _for_profiling(unit: int) -> Answer:
    def make(builder: Any, megabytes: int) -> Any:
        config = builder.create_builder_config()
        config.profiling_verbosity = _trt().ProfilingVerbosity.DETAILED
        config.set_memory_pool_limit(_trt().MemoryPoolType.WORKSPACE, megabytes * unit)
        return config

    return make


def _mark(network: Any, step: int = 1) -> Any:
    for layer in list(network)[:-1:step]:
        network.mark_output(layer.get_output(0))
    return network


WITH_BUILDER = {
    "add_relu_pool": Exercise(
        [((1, 4, 8, 8),), ((2, 3, 7, 10),)],
        _pool("AVERAGE", 2),
        {
            "TensorRT's pools have a stride of 1 until you set one.": _pool("AVERAGE", 1),
            "That takes the maximum, and not the mean.": _pool("MAX", 2),
        },
        _adds_layers(),
    ),
    "text_profile": Exercise(
        [(8, 64, 256), (32, 16, 128)],
        lambda builder, b, usual, most: _profile(builder, (1, 1), (b, usual), (b, most)),
        {
            "One short text must fit too: min is (1, 1).": lambda builder, b, usual, most: _profile(
                builder, (b, 1), (b, usual), (b, most)
            )
        },
        _profiles,
    ),
    "add_grouped": Exercise(
        [((1, 16, 8, 8), np.ones((32, 4, 3, 3), "f")), ((2, 8, 5, 5), np.ones((8, 4, 3, 3), "f"))],
        _grouped(1),
        {"Without padding, the image shrinks.": _grouped(0)},
        _adds_layers(),
    ),
    "add_safe_square": Exercise(
        [((2, 8),), ((3, 4, 5),)],
        _square(True),
        {"A layer computes in the type of its inputs: cast first.": _square(False)},
        _adds_layers("float16"),
    ),
    "profiling_config": Exercise(
        [(64,), (512,)],
        _for_profiling(1 << 20),
        {"The limit is in bytes.": _for_profiling(1)},
        _config,
    ),
    "add_linear_sampler": Exercise(
        [((1, 3, 8, 8),)],
        _sample("LINEAR"),
        {"That layer takes the nearest pixel.": _sample("NEAREST")},
        _adds_layers(),
    ),
    "mark_everything": Exercise(
        [(3,), (6,)],
        _mark,
        {"Some layers' outputs are not marked.": lambda network: _mark(network, 2)},
        _chain,
    ),
    "add_best": Exercise(
        [((8, 100), 5), ((4, 30), 3)],
        _best(1 << 1),
        {"The axes are a mask of bits: axis 1 is 1 << 1.": _best(1)},
        _adds_layers(),
    ),
    "profile_for_each": Exercise(
        [([(600, 800), (800, 600)],), ([(64, 64), (32, 96), (96, 32)],)],
        lambda builder, sizes: [_profile(builder, *[(1, *size, 3)] * 3) for size in sizes],
        {
            "The colours come last in a decoder's bytes.": lambda builder, sizes: [
                _profile(builder, *[(1, 3, *size)] * 3) for size in sizes
            ]
        },
        _profiles,
    ),
}
