"""Exercises that call TensorRT's builder. A network is built, and judged by what it computes."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nbhelpers.exercises.bank import RIGHT, Answer, Answers, NotYet, exercise, random_tensor
from nbhelpers.exercises.evaluator import TYPES, TrtObject, evaluate
from trtkit.runtime import libraries
from trtkit.runtime.builder import new_network

GRID = random_tensor(1, 4, 4, 2).tanh()


def add_layers(answer: Answer, *case: object, grid: Tensor | None = None) -> object:
    """Give an answer a network, with an input for each tensor of the case; return what it computes.

    `grid` is the value of an input of that name, which the answer itself must add.
    """
    trt = libraries.import_tensorrt()
    builder, network = new_network()
    types = {getattr(torch, name): getattr(trt, name) for name in TYPES}
    arguments = list(case)
    values = {}
    for place, value in enumerate(case):
        if isinstance(value, Tensor):
            arguments[place] = network.add_input(f"x{place}", types[value.dtype], [*value.shape])
            values[arguments[place]] = value
    made: TrtObject = answer(network, *arguments)
    outputs = list(made) if isinstance(made, list | tuple) else [made]
    for output in outputs:
        _require(output, "ITensor", "a tensor, such as layer.get_output(0)")
        if not output.is_network_output:
            network.mark_output(output)

    added = [network.get_input(i) for i in range(len(values), network.num_inputs)]
    if grid is not None:
        wanted = ("grid", tuple(grid.shape), types[grid.dtype])
        if [(x.name, tuple(x.shape), x.dtype) for x in added] != [wanted]:
            raise NotYet(f"Add one input, named grid, of x's type and of shape {wanted[1]}.")
        values[added[0]] = grid
    elif added:
        raise NotYet("Add no input: use the tensors that you are given.")

    if not libraries.build_serialized(builder, network, builder.create_builder_config()):
        raise NotYet(f"TensorRT could not build it: {libraries.last_errors()}")
    results = evaluate(network, outputs, values)
    return results[0] if len(results) == 1 else results


def _read_profiles(answer: Answer, *case: object) -> object:
    made = answer(new_network()[0], *case)
    return list(map(_shapes, made)) if isinstance(made, list | tuple) else _shapes(made)


def _shapes(profile: TrtObject) -> dict[str, tuple[int, ...]]:
    _require(profile, "IOptimizationProfile", "a profile")
    shapes = profile.get_shape("x")
    if not shapes:
        raise NotYet("Your profile has no shapes for an input named x.")
    return dict(zip(("min", "opt", "max"), map(tuple, shapes), strict=True))


def _read_config(answer: Answer, megabytes: int) -> object:
    config: TrtObject = answer(new_network()[0], megabytes)
    _require(config, "IBuilderConfig", "the config")
    limit = config.get_memory_pool_limit(libraries.import_tensorrt().MemoryPoolType.WORKSPACE)
    return {"verbosity": config.profiling_verbosity.name, "workspace": limit}


def _read_marks(answer: Answer, layers: int) -> object:
    """Give an answer a chain of activations, the first of them marked, and name the outputs.

    Nothing reads step 1, so that marking each layer's input differs from stopping one layer short.
    """
    trt = libraries.import_tensorrt()
    _, network = new_network()
    x = network.add_input("x", trt.float32, (2, 8))
    for number in range(layers):
        output = network.add_activation(x, trt.ActivationType.TANH).get_output(0)
        output.name = f"step {number}"
        if number != 1:
            x = output
    network.mark_output(network[0].get_output(0))
    made: TrtObject = answer(network)
    _require(made, "INetworkDefinition", "the network")
    return {"the outputs": sorted(made.get_output(i).name for i in range(made.num_outputs))}


def _add_sampler(answer: Answer, x: Tensor) -> object:
    return add_layers(answer, x, grid=GRID.to(x.dtype))


def _require(value: object, kind: str, in_words: str) -> None:
    if value is None:
        why = "A call that only changes something, such as `set_shape`, gives None."
        raise NotYet(f"It gave None. End with `return` and {in_words}. {why}")
    if not isinstance(value, getattr(libraries.import_tensorrt(), kind)):
        raise NotYet(f"That is of type {type(value).__name__}, where there should be {in_words}.")


@exercise((random_tensor(1, 4, 8, 8),), (10 * random_tensor(2, 3, 7, 10),), run=add_layers)
def add_relu_pool(x: Tensor) -> Answers:
    yield RIGHT, F.avg_pool2d(x.relu(), 2)
    yield "TensorRT's pools have a stride of 1 until you set one.", F.avg_pool2d(x.relu(), 2, 1)
    yield "That takes the maximum, and not the mean.", F.max_pool2d(x.relu(), 2)
    yield "The ReLU comes before the pool.", F.avg_pool2d(x, 2).relu()
    yield "The pool must read the ReLU's output.", F.avg_pool2d(x, 2)


@exercise((8, 64, 256), (32, 16, 128), run=_read_profiles)
def text_profile(batch: int, usual: int, most: int) -> Answers:
    shapes = {"min": (1, 1), "opt": (batch, usual), "max": (batch, most)}
    yield RIGHT, shapes
    yield "One short text must fit: min is (1, 1).", shapes | {"min": (batch, 1)}


@exercise(
    (random_tensor(1, 16, 8, 8), random_tensor(32, 4, 3, 3).numpy()),
    (random_tensor(2, 8, 5, 7), random_tensor(6, 4, 3, 3).numpy()),
    run=add_layers,
)
def add_grouped(x: Tensor, weight: np.ndarray) -> Answers:
    kernel = torch.tensor(weight)
    groups = x.shape[1] // weight.shape[1]
    yield RIGHT, F.conv2d(x, kernel, padding=1, groups=groups)
    yield "Without padding, the image shrinks.", F.conv2d(x, kernel, groups=groups)


@exercise((300 * random_tensor(2, 8).half(),), (random_tensor(3, 4, 5).half(),), run=add_layers)
def add_safe_square(x: Tensor) -> Answers:
    hint = "Cast up before you multiply, and do not cast down again."
    yield RIGHT, x.float().square()
    yield f"Your result is in FP16, which cannot hold these squares. {hint}", x.square()
    yield f"The squares overflowed in FP16, before your last cast. {hint}", x.square().float()


@exercise((64,), (512,), run=_read_config)
def profiling_config(megabytes: int) -> Answers:
    yield RIGHT, {"verbosity": "DETAILED", "workspace": megabytes * 2**20}
    yield "The limit is in bytes.", {"verbosity": "DETAILED", "workspace": megabytes}


@exercise((random_tensor(1, 3, 8, 8),), (random_tensor(1, 2, 5, 6).half(),), run=_add_sampler)
def add_linear_sampler(x: Tensor) -> Answers:
    def sample(mode: str = "bilinear", align_corners: bool = False) -> Tensor:
        grid = GRID.to(x.dtype).float()
        return F.grid_sample(x.float(), grid, mode, "zeros", align_corners).to(x.dtype)

    yield RIGHT, sample()
    yield "That layer takes the nearest pixel.", sample("nearest")
    yield "The model has align_corners=False.", sample(align_corners=True)


@exercise((4,), (6,), run=_read_marks)
def mark_everything(layers: int) -> Answers:
    names = [f"step {number}" for number in range(layers)]
    yield RIGHT, {"the outputs": names}
    yield "Nothing new is marked.", {"the outputs": names[:1]}
    yield "Your loop stops one short: the last layer is left out.", {"the outputs": names[:-1]}
    read = [names[0], *names[2:-1]]
    yield "Only what a layer reads is marked: mark outputs, not inputs.", {"the outputs": read}


@exercise((random_tensor(8, 100), 5), (random_tensor(4, 30), 3), run=add_layers)
def add_best(scores: Tensor, k: int) -> Answers:
    yield RIGHT, scores.topk(k)
    yield "The axes are a mask of bits: axis 1 is 1 << 1.", scores.topk(k, dim=0)
    yield "Those are the lowest scores.", scores.topk(k, largest=False)
    yield "Return the places too, which are the layer's second output.", scores.topk(k).values


@exercise(([(600, 800), (800, 600)],), ([(64, 64), (32, 96), (48, 32)],), run=_read_profiles)
def profile_for_each(sizes: list[tuple[int, int]]) -> Answers:
    def fixed(*shape: int) -> dict[str, tuple[int, ...]]:
        return {"min": shape, "opt": shape, "max": shape}

    yield RIGHT, [fixed(1, *size, 3) for size in sizes]
    yield "The colours come last in a decoder's bytes.", [fixed(1, 3, *size) for size in sizes]
    yield "Return a list of profiles, one for each size.", fixed(1, *sizes[0], 3)


def _cache_case(size: int, position: int) -> tuple[Tensor, ...]:
    slots = torch.arange(size, dtype=torch.int32)[:, None]
    return random_tensor(size, 4), random_tensor(1, 4), slots, slots[position, None]


@exercise(_cache_case(6, 2), _cache_case(5, 0), _cache_case(8, 7), run=add_layers)
def add_cache_write(cache: Tensor, entry: Tensor, slots: Tensor, position: Tensor) -> Answers:
    here = slots == position
    yield RIGHT, torch.where(here, entry, cache)
    yield "The two choices are swapped.", torch.where(here, cache, entry)
    yield "The slot may hold an old entry: replace it, do not add to it.", cache + here * entry
