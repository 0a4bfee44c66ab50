"""Answers that readers might give: right ones unlike the solution, and wrong ones.

Each is the body of the exercise's function, with the verdict or the words that it must get.
A body that is one expression is returned.
"""

RIGHT = "right, on every case"
WRONG = "not yet"
UNKNOWN = "cannot judge"
NO_EXPORT = "The values are right, but it does not export"

LAYERS = """
def relu(network, x, kind="RELU", **settings):
    return out(network.add_activation(x, getattr(trt.ActivationType, kind)), **settings)

def pool(network, x, kind="AVERAGE", **settings):
    layer = network.add_pooling_nd(x, getattr(trt.PoolingType, kind), (2, 2))
    return out(layer, **{"stride_nd": (2, 2)} | settings)

def conv(network, x, weight, bias=None, **settings):
    layer = network.add_convolution_nd(x, len(weight), weight.shape[2:], weight, bias)
    return out(layer, num_groups=x.shape[1] // weight.shape[1], **settings)

def both(network, operation, a, b):
    return out(network.add_elementwise(a, b, getattr(trt.ElementWiseOperation, operation)))

def constant(network, value, like):
    return out(network.add_constant((1,) * len(like.shape), np.float32([value])))

def cast(network, x, dtype="float32"):
    return out(network.add_cast(x, getattr(trt, dtype)))

def negate(network, x):
    return out(network.add_unary(x, trt.UnaryOperation.NEG))

def top(network, x, k, kind="MAX", axes=2):
    layer = network.add_topk(x, getattr(trt.TopKOperation, kind), k, axes)
    return layer.get_output(0), layer.get_output(1)

def sample(network, x, name="grid", **settings):
    grid = network.add_input(name, x.dtype, (1, 4, 4, 2))
    return out(network.add_grid_sample(x, grid), **settings)

def profile(builder, *shapes, name="x"):
    made = builder.create_optimization_profile()
    made.set_shape(name, *shapes)
    return made

def config(builder, size, verbosity="DETAILED"):
    made = builder.create_builder_config()
    made.profiling_verbosity = getattr(trt.ProfilingVerbosity, verbosity)
    made.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, size)
    return made

def out(layer, **settings):
    for name, value in settings.items():
        setattr(layer, name, value)
    return layer.get_output(0)
"""

TIMED = "t = gpu.clock(); gpu.launch(); gpu.synchronize(); return gpu.clock() - t"
BY_GROUP = """
n, c, h, w = x.shape
size, parts = weight.shape[1], []
for group, rows in enumerate(np.split(weight, c // size)):
    part = out(network.add_slice(x, (0, group * size, 0, 0), (n, size, h, w), (1, 1, 1, 1)))
    parts.append(conv(network, part, rows, padding_nd=(1, 1)))
return out(network.add_concatenation(parts))
"""
FIT = """
def fit(length, widths):
    return next(width for width in widths if width >= length)
"""
BEST = "logits.argmax(1)"
FINISHED = "(recent[:, 2] == end)"
REPEATS = f"(recent.T == {BEST})"
ALIKE = "(recent.amin(1) == recent.amax(1))"

ANSWERS = {
    "time_one_call": {
        "gpu.launch(); gpu.synchronize(); t = gpu.clock(); [gpu.launch() for _ in range(100)]\n"
        "gpu.synchronize(); return (gpu.clock() - t) / 100": RIGHT,
        "t = gpu.clock(); gpu.launch(); return gpu.clock() - t": "You timed the launch",
        TIMED: "Warm up first",
        f"gpu.launch(); {TIMED}": "still running",
        "gpu.clock()": "Given gpu = a GPU that takes 5 ms a call: it gave 0, not 5.",
    },
    "images_per_second": {
        "batch / torch.tensor(samples_ms).median() * 1000": RIGHT,
        "1000 * batch / np.mean(sorted(samples_ms)[:-1])": RIGHT,
        "1000 * batch / np.mean(samples_ms)": "Use the median",
        "1000 * batch / min(samples_ms)": WRONG,
        "1000 * batch / samples_ms[0]": WRONG,
        "1000 * batch / samples_ms[len(samples_ms) // 2]": WRONG,
        "1000 * batch / statistics.mode(samples_ms)": WRONG,
    },
    "same_top1": {
        "(scores.argmax(-1) == reference.argmax(-1)).sum() / len(scores)": RIGHT,
        "np.mean(scores.numpy().argmax(1) == reference.numpy().argmax(1))": RIGHT,
        "100 * (scores.argmax(1) == reference.argmax(1)).float().mean()": "a percentage",
        "(scores.argmax(1) != reference.argmax(1)).float().mean()": "it gave 0.",
        "(scores.argmin(1) == reference.argmin(1)).float().mean()": WRONG,
        "(scores.argmax(0) == reference.argmax(0)).float().mean()": "axis 1",
        "scores.argmax(1) == reference.argmax(1)": "it gave bool values of shape (8,)",
    },
    "batch_range": {
        "np.array([np.min(seen), np.bincount(seen).argmax(), np.max(seen)])": RIGHT,
        "min(seen), np.median(seen), max(seen)": "The median",
        "min(seen), sorted(seen)[len(seen) // 2], max(seen)": "The median",
        "min(seen), sum(seen) // len(seen), max(seen)": "The mean",
        "1, statistics.mode(seen), max(seen)": "it gave (1, 2, 64), not (2, 2, 64)",
        "min(seen), seen[1], max(seen)": WRONG,
    },
    "dense_constants": {
        "np.ascontiguousarray(weight.numpy().T), bias.numpy().reshape(1, -1)": RIGHT,
        "weight.T, bias[None]": "contiguous",
        "weight.T.contiguous().double(), bias[None].double()": "it gave float64 values",
        "weight.T.contiguous(), bias.numpy()[None].astype(float)": "in item 1, it gave float64",
        "weight.numpy().T, bias.numpy()[None]": "contiguous",
        "weight.T.clone(), bias[None]": "contiguous",
        "weight.reshape(weight.shape[::-1]), bias[None]": "A reshape",
        "weight.T.contiguous(), bias": "needs an axis",
        "weight.T.contiguous(), bias[:, None]": "in item 1, it gave float32 values of shape (3, 1)",
    },
    "dense_inputs": {
        "50 * ((side - 12) // 4) ** 2": RIGHT,
        "800": "Given side = 32: it gave 800, not 1250.",
        "50 * (side / 4 - 3) ** 2": "Given side = 30",
        "50 * round(side / 4 - 3) ** 2": WRONG,
    },
    "image_shapes": {
        "dict(x=[[n, 3, s, s] for n, s in zip((1, batch, batch), (low, usual, high))])": RIGHT,
        "{'x': [(batch, 3, s, s) for s in (low, usual, high)]}": "fall to 1",
        "{'x': [(1, 3, low, low), (1, 3, usual, usual), (batch, 3, high, high)]}": "in item 1",
        "[(1, 3, low, low), (batch, 3, usual, usual), (batch, 3, high, high)]": "not {'x': ",
    },
    "flatten_any_batch": {
        "x.view(x.size(0), -1)": RIGHT,
        "x.reshape(-1, math.prod(x.shape[1:]))": RIGHT,
        "x.view(len(x), -1)": NO_EXPORT,
        "x.view(int(x.shape[0]), -1)": NO_EXPORT,
        "torch.stack([image.flatten() for image in x])": NO_EXPORT,
        "x.numpy().reshape(x.shape[0], -1)": NO_EXPORT,
        "x.view(1, -1)": "fixes the batch",
        "x.view(2, -1)": WRONG,
        "x.flatten(1).squeeze()": WRONG,
        "x.flatten(2)": "values of shape (2, 4, 9), not float32 values of shape (2, 36)",
        "x.permute(0, 2, 3, 1).flatten(1)": "at index [0, 1], it gave",
    },
    "ctc_collapse": {
        "t = torch.tensor(tokens).unique_consecutive(); return t[t != blank]": RIGHT,
        "[t for t in tokens if t != blank]": "Repeats",
        "[t for t, _ in groupby(t for t in tokens if t != blank)]": "Merge before",
        "[t for t, _ in groupby(tokens) if t]": WRONG,
        "[t for i, t in enumerate(tokens) if t not in (blank, tokens[i - 1])]": WRONG,
        "(t for t, _ in groupby(tokens) if t != blank)": "it gave a generator, not [1, 1, 2]",
    },
    "masked_mean": {
        "x.cumsum(-1)[torch.arange(x.shape[0]), :, lengths - 1] / lengths[:, None]": RIGHT,
        "torch.stack([clip[:, :n].mean(-1) for clip, n in zip(x, lengths)])": NO_EXPORT,
        "x.mean(-1)": "The padding is in",
        "x.sum(-1) / lengths[:, None]": "not zero",
        "mask = torch.arange(x.shape[-1]) <= lengths[:, None, None]\n"
        "return (x * mask).sum(-1) / lengths[:, None]": WRONG,
    },
    "conv_macs": {
        "before * after * (kernel * side) ** 2 / groups": RIGHT,
        "before * after * (kernel * side) ** 2": "own group",
        "before * after * 9 * side**2 // groups": WRONG,
        "before * after * (kernel * side) ** 2 // groups + after": WRONG,
    },
    "best_within": {
        "rows.sort(key=lambda r: -r['top1'])\n"
        "for r in rows:\n"
        "    if r['status'] == 'ok' and r['median_ms'] <= budget_ms: return r['label']": RIGHT,
        "next((r['label'] for r in rows if r['median_ms'] <= budget_ms), None)": WRONG,
        "ok = [r for r in rows if r['status'] == 'ok' and r['median_ms'] <= budget_ms]\n"
        "return max(ok, key=lambda r: r['median_ms'])['label'] if ok else None": "gave 'old'",
        "max((r['top1'], r['label']) for r in rows if r['median_ms'] < budget_ms)[1]": "ValueError",
    },
    "safe_rms": {
        "(x.double().norm(dim=-1) / x.shape[-1] ** 0.5).to(x.dtype)": RIGHT,
        "m = x.abs().amax(-1); return (x / m[..., None]).square().mean(-1).sqrt() * m": RIGHT,
        "x.square().float().mean(-1).sqrt().half()": "overflowed",
        "x.float().square().half().mean(-1).sqrt()": "cast back only after the root",
        "x.float().square().mean(-1).half().sqrt()": "cast back too early",
        "x.float().square().mean(-1).sqrt()": "cast back",
        "x.float().square().mean(-1).sqrt().bfloat16()": WRONG,
        "x.float().square().mean(1).sqrt().half()": WRONG,
        "x.abs().mean(-1)": WRONG,
    },
    "fake_quantize": {
        "scale, zero = weight.abs().amax(1) / 127, torch.zeros(len(weight)).int()\n"
        "return torch.fake_quantize_per_channel_affine(weight, scale, zero, 0, -128, 127)": RIGHT,
        "weight": WRONG,
        "s = weight.abs().max() / 127; return (weight / s).round() * s": "One scale",
        "s = weight.abs().amax(1, True) / 128; return (weight / s).round() * s": WRONG,
        "s = weight.abs().amax(1, True) / 127; return (weight / s).trunc() * s": WRONG,
        "s = weight.abs().amax(0, True) / 127; return (weight / s).round() * s": WRONG,
    },
    "floor_ms": {
        "np.maximum(flops / rate, size / bandwidth) * 1e3": RIGHT,
        "1000 * (flops / rate + size / bandwidth)": "overlap",
        "1000 * min(flops / rate, size / bandwidth)": WRONG,
        "1000 * size / bandwidth": WRONG,
    },
    "fold_batch_norm": {
        "torch.einsum('oihw,o->oihw', weight, gamma * (variance + 1e-5).rsqrt())": RIGHT,
        "weight * (gamma / variance.sqrt()).view(-1, 1, 1, 1)": "add 1e-5",
        "weight * (gamma / (variance.sqrt() + 1e-5)).view(-1, 1, 1, 1)": WRONG,
        "weight * (gamma / (variance + 1e-5).sqrt()).view(1, -1, 1, 1)": WRONG,
    },
    "pad_to_bucket": {
        "next((size for size in sorted(buckets) if size >= length), None)": RIGHT,
        "next((size for size in buckets if size >= length), None)": WRONG,
        "min((size for size in buckets if size > length), default=None)": WRONG,
        "min((size for size in buckets if size >= length), default=max(buckets))": "return None",
    },
    "calls_to_pay_back": {
        "math.ceil(build_s / ((before_ms - after_ms) / 1000))": RIGHT,
        "build_s / (before_ms - after_ms)": "in seconds",
        "1000 * build_s / after_ms": WRONG,
        "1000 * build_s / (after_ms - before_ms)": "it gave -7500, not 7500",
    },
    "in_flight": {
        "round(latency_ms / 1e3 * per_second)": RIGHT,
        "per_second * latency_ms": "in milliseconds",
        "per_second / latency_ms": WRONG,
        "str(per_second * latency_ms / 1000)": "it gave '16.0', not 16",
    },
    "padding_share": {
        "filled = torch.tensor(lengths + [0] * rows)[:rows, None]\n"
        "return (torch.arange(width) >= filled).float().mean()": RIGHT,
        "1 - np.mean(lengths) / width": "empty rows",
        "1 - sum(lengths) / (rows * max(lengths))": WRONG,
        "100 - 100 * sum(lengths) / (rows * width)": WRONG,
    },
    "files_per_second": {
        "1000 * min(threads / decode_ms, batch / engine_ms)": RIGHT,
        "1000 * max(threads / decode_ms, batch / engine_ms)": WRONG,
        "1000 * threads / decode_ms": WRONG,
        "1000 * min(threads / decode_ms, threads / engine_ms)": WRONG,
    },
    "not_exactly_once": {
        "np.array([file for file in files if Counter(scored)[file] != 1])": RIGHT,
        "[file for file in files if file not in scored]": "scored twice",
        "[file for file in files if scored.count(file) > 1]": WRONG,
        "sorted(file for file in files if scored.count(file) != 1)": WRONG,
    },
    "add_relu_pool": {
        "pool(network, both(network, 'MAX', x, constant(network, 0, x)))": RIGHT,
        "pool(network, x, 'MAX'); return pool(network, relu(network, x, 'CLIP', alpha=0))": RIGHT,
        "quarters = np.full((x.shape[1], 1, 2, 2), 0.25, 'f')\n"
        "return conv(network, relu(network, x), quarters, stride_nd=(2, 2))": RIGHT,
        "y = pool(network, relu(network, x)); network.mark_output(y); return (y,)": RIGHT,
        "relu(network, pool(network, x))": "comes before the pool",
        "relu(network, x); return pool(network, x)": "must read the ReLU",
        "pool(network, relu(network, x), 'MAX')": "the maximum",
        "pool(network, relu(network, x), stride_nd=(1, 1))": "a stride of 1",
        "pool(network, relu(network, x, 'CLIP', alpha=0, beta=6))": WRONG,
        "pool(network, relu(network, x), padding_mode=trt.PaddingMode.EXPLICIT_ROUND_UP)": WRONG,
        "network.add_activation(x, trt.ActivationType.RELU)": "such as layer.get_output(0)",
        "pool(network, network.add_activation(x, trt.ActivationType.RELU))": (
            "incompatible function arguments. If you have used a layer as a tensor"
        ),
        "network.add_activation(x, trt.ActivationType.RELU).shape": "use its `.get_output(0)`",
        "network.mark_output(pool(network, relu(network, x)))": "only changes something",
        "pool(network, relu(network, x))\npass": "`return`",
        "pool(network, relu(network, x, 'SOFTSIGN'))": UNKNOWN,
        "pool(network, out(network.add_softmax(x)))": UNKNOWN,
    },
    "add_grouped": {
        "conv(network, x, weight, padding_mode=trt.PaddingMode.SAME_LOWER)": RIGHT,
        "conv(network, out(network.add_padding_nd(x, (1, 1), (1, 1))), weight)": RIGHT,
        BY_GROUP: RIGHT,
        "layer = network.add_convolution_nd(x, len(weight), (3, 3), 0 * weight)\n"
        "layer.kernel, x.name = trt.Weights(weight), 'image'\n"
        "return out(layer, padding_nd=(1, 1), num_groups=x.shape[1] // weight.shape[1])": RIGHT,
        "conv(network, x, weight)": "Without padding",
        "conv(network, x, weight, pre_padding=(2, 2))": "at index",
        "conv(network, x, 0 * weight, padding_nd=(1, 1))": "it gave 0, not",
        "conv(network, x, weight, np.ones(len(weight), 'f'), padding_nd=(1, 1))": "at index",
        "conv(network, x, weight, padding_nd=(2, 2), dilation_nd=(2, 2))": "at index",
        "out(network.add_convolution_nd(x, len(weight), (3, 3), weight))": "could not build",
    },
    "add_safe_square": {
        "both(network, 'PROD', cast(network, x), cast(network, x))": RIGHT,
        "both(network, 'POW', cast(network, x), constant(network, 2, x))": RIGHT,
        "two = out(network.add_constant((1,) * len(x.shape), np.float16([2])))\n"
        "return both(network, 'POW', cast(network, x), cast(network, two))": RIGHT,
        "two = out(network.add_constant((1,) * len(x.shape), np.int64([2])))\n"
        "return both(network, 'POW', cast(network, x), cast(network, two))": RIGHT,
        "cast(network, both(network, 'PROD', x, x))": "overflowed",
        "both(network, 'PROD', x, x)": "Cast up before you multiply",
        "y = cast(network, x); return cast(network, both(network, 'PROD', y, y), 'float16')": (
            "Your result is in FP16"
        ),
        "y = cast(network, cast(network, x), 'float16'); return both(network, 'PROD', y, y)": (
            "do not cast down again"
        ),
        "y = cast(network, x); return both(network, 'SUM', y, y)": "at index",
        "y = cast(network, x, 'bfloat16')\n"
        "return cast(network, both(network, 'PROD', y, y))": WRONG,
        "both(network, 'PROD', cast(network, x), x)": "could not build",
    },
    "add_linear_sampler": {
        "out(network.add_identity(sample(network, x)))": RIGHT,
        "sample(network, x, interpolation_mode=trt.InterpolationMode.NEAREST)": "nearest pixel",
        "sample(network, x, align_corners=True)": "align_corners=False",
        "sample(network, x, sample_mode=trt.SampleMode.CLAMP)": "at index",
        "sample(network, x, 'flow')": "named grid",
    },
    "add_best": {
        "low, places = top(network, negate(network, scores), k, 'MIN')\n"
        "return [negate(network, low), cast(network, places, 'int64')]": RIGHT,
        "turned = out(network.add_shuffle(scores), first_transpose=(1, 0))\n"
        "found = top(network, turned, k, axes=1)\n"
        "return [out(network.add_shuffle(y), second_transpose=(1, 0)) for y in found]": RIGHT,
        "top(network, scores, k, axes=1)": "mask of bits",
        "top(network, scores, k, 'MIN')": "lowest",
        "top(network, scores, k)[0]": "places too",
        "top(network, scores, k)[::-1]": "in item 0",
        "top(network, scores, 5)": WRONG,
    },
    "text_profile": {
        "profile(builder, [1, 1], trt.Dims2(batch, usual), [batch, most])": RIGHT,
        "profile(builder, (batch, 1), (batch, usual), (batch, most))": "One short text",
        "profile(builder, (1, 1), (1, usual), (batch, most))": "for opt, it gave (1, 64), not",
        "profile(builder, (1, 1), (batch, usual), (batch, most), name='ids')": "named x",
        "builder.create_optimization_profile().set_shape('x', (1, 1), (2, 2), (3, 3))": (
            "`set_shape`, gives None"
        ),
        "(1, 1), (batch, usual), (batch, most)": "tuple, where there should be a profile",
    },
    "profile_for_each": {
        "tuple(profile(builder, *[(1, h, w, 3)] * 3) for h, w in sizes)": RIGHT,
        "[profile(builder, *[(1, 3, h, w)] * 3) for h, w in sizes]": "colours come last",
        "[profile(builder, *[(1, w, h, 3)] * 3) for h, w in sizes]": "in item 0, for min",
        "[profile(builder, *[(1, *sizes[0], 3)] * 3)] * len(sizes)": "in item 1",
        "profile(builder, *[(1, *sizes[0], 3)] * 3)": "a list of profiles",
    },
    "profiling_config": {
        "config(builder, megabytes * 1024**2)": RIGHT,
        "config(builder, megabytes)": "in bytes",
        "config(builder, megabytes * 10**6)": "it gave 64000000, not 67108864",
        "config(builder, megabytes << 20, 'NONE')": "it gave 'NONE', not 'DETAILED'",
        "builder": "where there should be the config",
    },
    "mark_everything": {
        "[network.mark_output(layer.get_output(0)) for layer in network]; return network": RIGHT,
        "network": "Nothing new",
        "[network.mark_output(layer.get_input(0)) for layer in network]; return network": (
            "mark outputs, not inputs"
        ),
        "for i in range(network.num_layers - 1): network.mark_output(network[i].get_output(0))\n"
        "return network": "stops one short",
        "network.mark_output(network[1].get_output(0)); return network": WRONG,
        "[network.mark_output(layer.get_output(0)) for layer in network]\npass": "`return`",
        "[layer.get_output(0) for layer in network]": "where there should be the network",
    },
    "cache_bytes": {
        "4 * blocks * heads / group * head_size * slots": RIGHT,
        "2 * blocks * heads // group * head_size * slots": "That is half",
        "4 * blocks * heads * head_size * slots": "only once",
        "4 * blocks * group * head_size * slots": WRONG,
        "4 * heads // group * head_size * slots": WRONG,
    },
    "visible_slots": {
        "torch.ones(slots, slots).tril().triu(1 - window).bool()[positions]": RIGHT,
        "torch.ones(slots, slots).tril().triu(1 - window)[positions]": "float32 values of shape",
        "torch.ones(slots, slots).tril().triu(1 - window).long()[positions]": "not bool values",
        "ages = [position.item() - torch.arange(slots) for position in positions]\n"
        "return torch.stack([(age >= 0) & (age < window) for age in ages])": NO_EXPORT,
        "torch.ones(slots, slots).tril().triu(-window).bool()[positions]": "includes the token",
        "torch.ones(slots, slots).tril(-1).triu(-window).bool()[positions]": "its own slot",
        "torch.arange(slots) > positions[:, None] - window": "slots after it",
        "torch.arange(slots) <= positions[:, None]": WRONG,
    },
    "add_cache_write": {
        "sides = [both(network, side, slots, position) for side in ('LESS', 'GREATER')]\n"
        "return out(network.add_select(both(network, 'OR', *sides), cache, entry))": RIGHT,
        "here = both(network, 'EQUAL', slots, position)\n"
        "return out(network.add_select(here, cache, entry))": "are swapped",
        "here = cast(network, both(network, 'EQUAL', slots, position))\n"
        "return both(network, 'SUM', cache, both(network, 'PROD', here, entry))": "replace it",
        "before = both(network, 'LESS', slots, position)\n"
        "return out(network.add_select(before, cache, entry))": WRONG,
        "here = both(network, 'EQUAL', slots, position)\n"
        "network.add_select(here, entry, cache)\n"
        "return out(network.add_identity(cache))": WRONG,
    },
    "computed_tokens": {
        "sum(rows * fit(b[-1], widths) for b in in_groups(sorted(lengths), rows))": RIGHT,
        "sum(rows * fit(max(b), widths) for b in in_groups(lengths, rows))": "Sort the lengths",
        "sum(rows * fit(n, widths) for n in sorted(lengths)[::-rows])": "shortest to longest",
        "sum(len(b) * fit(b[-1], widths) for b in in_groups(sorted(lengths), rows))": "filled up",
        "sum(rows * b[-1] for b in in_groups(sorted(lengths), rows))": "one of the widths",
        "sum(rows * fit(b[-1] + 1, widths) for b in in_groups(sorted(lengths), rows))": "exactly",
        "sum(fit(b[-1], widths) for b in in_groups(sorted(lengths), rows))": "multiply by",
        "sum(fit(n, widths) for n in lengths)": "share one width",
    },
    "positions_from_owners": {
        "torch.tensor([int(o and (owners[:n] == o).sum()) for n, o in enumerate(owners)])": RIGHT,
        "(owners[:, None] == owners).tril(-1).sum(1)": "padding position 0",
        "(owners[:, None] == owners).tril().sum(1) * (owners > 0)": "Count from 0",
        "torch.arange(len(owners)).where(owners > 0, 0)": "start again",
        "(owners[:, None] == owners).tril(-1).sum(0) * (owners > 0)": "later tokens",
    },
    "sorted_steps": {
        "sum(g.max() for g in torch.tensor(lengths).sort().values.split(batch))": RIGHT,
        "sum(map(max, in_groups(lengths, batch)))": "Sort it first",
        "sum(sorted(lengths)[::-batch])": "longest first",
        "sum(sorted(lengths)[batch - 1 :: batch])": "short last batch",
        "sum(lengths)": "every clip of its batch",
    },
    "next_tokens": {
        f"torch.where({FINISHED} | ({REPEATS}.sum(0) == 3), end, {BEST})": RIGHT,
        BEST: "best token alone",
        f"torch.where({REPEATS}.all(0), end, {BEST})": "stay finished",
        f"torch.where({FINISHED}, end, {BEST})": "fourth time",
        f"torch.where({FINISHED} | {REPEATS}.any(0), end, {BEST})": "all three",
        f"torch.where({FINISHED} | {ALIKE}, end, {BEST})": "may go on",
        f"torch.tensor([end if r[2] == end or r == [b] * 3 else b "
        f"for r, b in zip(recent.tolist(), {BEST}.tolist())])": "does not export",
    },
}
