"""Random graphs made of every operator that the fold knows, and of traps for it.

Sizes come from a small set, so that a mixed-up axis often still fits.
"""

import itertools
import math
from collections import namedtuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from renorm_onnx.op.function import attach_functions

Tensor = namedtuple("Tensor", "name shape")
MOVES = []


def move(weight=1, ranks=range(1, 6), opset=0):
    def register(function):
        MOVES.extend([(function, ranks, opset)] * weight)
        return function

    return register


class Builder:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick([np.float32] * 8 + [np.float64, np.float16])
        self.element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        self.opset = self.pick([9, 11, 13, 15, 17, 18, 19, 21])
        self.nodes, self.inputs, self.initializers, self.functions = [], [], [], []
        self.pool, self.weights, self.feed = [], {}, {}
        self.ids, self.depth, self.in_function = itertools.count(), 0, False

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self):
        return self.pick([1, 2, 2, 3, 4, 4])

    def axis(self, x):
        return int(self.rng.integers(len(x.shape)))

    def spell(self, axis, x):
        return axis - len(x.shape) if self.opset >= 11 and self.chance(0.5) else axis

    def signed(self, *shape, positive=False):
        signs = 1 if positive else self.rng.choice([-1, 1], shape)
        return np.asarray(signs * self.rng.uniform(0.5, 1.5, shape))

    def info(self, name, shape=None, element=None):
        return helper.make_tensor_value_info(name, element or self.element, shape)

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"t{next(self.ids)}" for _ in range(outputs)]
        inputs = [getattr(value, "name", value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, names, f"n{names[0]}", **attributes))
        return names[0] if outputs == 1 else names

    def const(self, values, dtype=None):
        array = np.asarray(values, dtype or self.dtype)
        if self.in_function or self.chance(0.1):
            return self.op("Constant", value=numpy_helper.from_array(array))
        name = f"c{next(self.ids)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        if dtype is None and self.chance(0.01):  # A caller overrides it.
            self.inputs.append(self.info(name, array.shape))
            self.feed[name] = np.asarray(array * 1.25, array.dtype)
        return self.op("Identity", name) if self.chance(0.05) else name

    def ints(self, values):
        return self.const(values, np.int64)

    def with_list(self, op_type, x, name, values, since, **attributes):
        if self.opset >= since:
            return self.op(op_type, x, self.ints(values), **attributes)
        return self.op(op_type, x, **{name: values}, **attributes)

    def weight(self, *shape):
        if self.depth == 0 and shape in self.weights and self.chance(0.5):
            return self.weights[shape]
        if self.opset >= 13 and self.dtype == np.float32 and self.chance(0.15):
            name = self.quantized(shape)
        elif len(shape) == 2 and self.chance(0.1):
            name = self.op("Transpose", self.weight(*shape[::-1]), perm=[1, 0])
        else:
            name = self.const(self.signed(*shape) / math.sqrt(math.prod(shape) / min(shape[:2])))
        if self.depth == 0:
            self.weights[shape] = name
        return name

    def quantized(self, shape):
        kind, axis = self.pick([np.int8, np.uint8]), self.pick([0, 1, None])
        low, high = np.iinfo(kind).min, np.iinfo(kind).max
        count = () if axis is None else (shape[axis],)
        zero = (low + high + 1) // 2 + self.rng.integers(-3, 4, count) * self.chance(0.5)
        return self.op(
            "DequantizeLinear",
            self.const(self.rng.integers(low, high + 1, shape), kind),
            self.const(self.rng.uniform(0.002, 0.006, count), np.float32),
            self.const(zero, kind),
            axis=axis or 0,
        )

    def input(self, shape):
        name = f"x{next(self.ids)}"
        declared = [
            f"d{size}" if self.chance(0.3 / (1 + 3 * i)) else size for i, size in enumerate(shape)
        ]
        self.inputs.append(self.info(name, declared))
        self.feed[name] = self.rng.normal(size=shape).astype(self.dtype)
        return Tensor(name, tuple(shape))

    def grow(self, x, steps):
        for _ in range(steps):
            function, ranks, opset = self.pick(MOVES)
            if len(x.shape) in ranks and self.opset >= opset:
                y = function(self, x)
                if y is not None and math.prod(y.shape) <= 4096:
                    self.pool.append(x := Tensor(y.name, tuple(map(int, y.shape))))
        return x

    def alike(self, x):
        """Another tensor of the same shape: an earlier one, or a new branch off `x`."""
        earlier = [other for other in self.pool if other.shape == x.shape]
        if earlier and self.chance(0.4):
            return self.pick(earlier)
        y = self.pick([x, *earlier])
        for function in self.pick([[same_layer], [same_layer, norm], [activation], [norm], []]):
            y = function(self, y) or y
        return y

    def nested(self, x):
        """The nodes and the result of a few shape-keeping steps in a scope of their own."""
        outer, self.nodes, pool = self.nodes, [], list(self.pool)
        self.depth += 1
        for _ in range(self.rng.integers(1, 4)):
            x = self.pick([same_layer, norm, norm, chain, activation])(self, x) or x
        y = self.op("Identity", x) if not self.nodes or self.chance(0.2) else x.name
        nodes, self.nodes, self.pool = self.nodes, outer, pool
        self.depth -= 1
        return nodes, y


def resized(shape, axis, size):
    return tuple(size if index == axis % len(shape) else old for index, old in enumerate(shape))


def gammas(b, *shape):
    values = b.signed(*shape, positive=b.chance(0.5))
    if b.chance(0.15):
        values.reshape(-1)[0] = b.pick([0, 1e-7, 1e-5, 1e-3, 2e-2])
    return values


@move(10, range(2, 6))
def norm(b, x):
    if len(x.shape) < 2:
        return None
    c = x.shape[1]
    parameters = [gammas(b, c), b.signed(c), b.signed(c), b.signed(c, positive=True)]
    if b.chance(0.1):
        parameters[1] = parameters[2] = np.zeros(c)
    inputs = [x, *map(b.const, parameters)]
    if b.chance(0.3) and not b.in_function:
        return Tensor(b.op("BatchRenorm", *inputs, domain="ai.renorm"), x.shape)
    if b.opset >= 15 and b.chance(0.03):
        # A large epsilon, or a nearly constant channel would magnify any rounding before it.
        names = b.op("BatchNormalization", *inputs, outputs=3, training_mode=1, epsilon=0.1)
        return Tensor(names[0], x.shape)
    return Tensor(b.op("BatchNormalization", *inputs, epsilon=0.01), x.shape)


@move(8)
def chain(b, x):
    axis, name = b.pick([1 % len(x.shape), len(x.shape) - 1, b.axis(x)]), x.name
    ops = [b.pick(["Add", "Sub", "Mul", "Div"]) for _ in range(b.rng.integers(1, 6))]
    for op in ["Sub", "Div", "Mul", "Add"] if b.chance(0.5) else ops:
        axis = b.axis(x) if b.chance(0.05) else axis
        shape = (1,) * b.pick([0, axis]) + (x.shape[axis],) + (1,) * (len(x.shape) - axis - 1)
        shape = b.pick([(), (1,), x.shape]) if b.chance(0.2) else shape
        values = gammas(b, *shape) if op == "Mul" else b.signed(*shape)
        if shape and b.chance(0.15):
            constant = b.op("Reshape", b.const(values.reshape(-1)), b.ints(shape))
        elif b.chance(0.05):
            constant = b.op("Expand", b.const(values), b.op("Shape", name))
        else:
            constant = b.op("Sqrt", b.const(values**2)) if b.chance(0.1) else b.const(values)
        name = b.op(op, *([constant, name] if op != "Div" and b.chance(0.3) else [name, constant]))
        if b.chance(0.05):
            name = b.op("Cast", name, to=b.element)
        if b.chance(0.03):
            b.pool.append(Tensor(name, x.shape))
    return Tensor(name, x.shape)


@move(10, range(3, 6))
def conv(b, x, keep_shape=False):
    if b.dtype == np.float64:
        return None
    c, spatial = x.shape[1], x.shape[2:]
    groups = b.pick([g for g in (1, 1, 2, c) if c % g == 0])
    m = c if keep_shape else groups * b.size()
    taps = [b.pick([1, min(size, 2), min(size, 3)]) for size in spatial]
    bias = [b.const(b.signed(m))] if b.chance(0.5) else []
    if not keep_shape and b.chance(0.2):
        y = b.op("ConvTranspose", x, b.weight(c, m // groups, *taps), *bias, group=groups)
        return Tensor(y, (x.shape[0], m, *(s + k - 1 for s, k in zip(spatial, taps, strict=True))))
    padding = {}
    if keep_shape or b.chance(0.3):
        pads = [0] * len(taps) + [k - 1 for k in taps]
        padding = b.pick([{"pads": pads}, {"auto_pad": "SAME_UPPER"}])
    else:
        spatial = [s - k + 1 for s, k in zip(spatial, taps, strict=True)]
    y = b.op("Conv", x, b.weight(m, c // groups, *taps), *bias, group=groups, **padding)
    return Tensor(y, (x.shape[0], m, *spatial))


@move(10, [2])
def gemm(b, x):
    flip_x, flip_weight, m = b.chance(0.2), b.chance(0.5), b.size()
    n, c = x.shape[::-1] if flip_x else x.shape
    options = {"alpha": 0.7, "beta": b.pick([-1.5, 0.0])} if b.chance(0.3) else {}
    if b.chance(0.15):
        weight = b.weight(*((c, m) if flip_weight else (m, c)))
        inputs, flips, shape = [weight, x], (flip_weight, not flip_x), (m, n)
    else:
        weight = b.weight(*((m, c) if flip_weight else (c, m)))
        inputs, flips, shape = [x, weight], (flip_x, flip_weight), (n, m)
    if b.opset < 11 or b.chance(0.7):
        inputs.append(b.const(b.signed(*b.pick([(), shape[1:], shape[1:], shape, (shape[0], 1)]))))
    return Tensor(
        b.op("Gemm", *inputs, transA=int(flips[0]), transB=int(flips[1]), **options), shape
    )


@move(6)
def matmul(b, x, keep_shape=False):
    axis = -2 if len(x.shape) > 1 and b.chance(0.15) else -1
    c = x.shape[axis]
    m = c if keep_shape else b.size()
    y = b.op("MatMul", *([x, b.weight(c, m)] if axis == -1 else [b.weight(m, c), x]))
    shape = resized(x.shape, axis, m)
    return Tensor(b.op("Add", y, b.const(b.signed(shape[-1]))) if b.chance(0.5) else y, shape)


def same_layer(b, x):
    use_conv = len(x.shape) > 2 and b.chance(0.8)
    return (use_conv and conv(b, x, keep_shape=True)) or matmul(b, x, keep_shape=True)


@move(5)
def activation(b, x):
    op = b.pick(["Relu", "Relu", "LeakyRelu", "Tanh", "Neg", "Identity", "Dropout", "Abs"])
    return Tensor(b.op(op if b.dtype != np.float64 else b.pick(["Neg", "Abs"]), x), x.shape)


@move()
def round_trip(b, x):
    if b.dtype != np.float32:
        return None
    wide = b.op("Cast", x, to=TensorProto.DOUBLE)
    for op in ("Sub", "Mul"):
        wide = b.op(op, wide, b.const(b.signed(x.shape[-1]), np.float64))
    return Tensor(b.op("Cast", wide, to=b.element), x.shape)


@move(3)
def transpose(b, x):
    if b.chance(0.2):
        return Tensor(b.op("Transpose", x), x.shape[::-1])
    order = b.rng.permutation(len(x.shape)).tolist()
    return Tensor(b.op("Transpose", x, perm=order), [x.shape[axis] for axis in order])


@move(3)
def reshape(b, x):
    kept = b.axis(x)
    rest, sizes = math.prod(x.shape[kept:]), []
    while len(sizes) + kept < 4 and b.chance(0.6):
        sizes.append(b.pick([d for d in range(1, 9) if rest % d == 0]))
        rest //= sizes[-1]
    shape = [*x.shape[:kept], *sizes, rest]
    target = b.pick([shape, resized(shape, b.rng.integers(5), -1), [0] * kept + shape[kept:]])
    if kept and b.chance(0.3):
        batch = b.op("Gather", b.op("Shape", x), b.ints([0]))
        return Tensor(
            b.op("Reshape", x, b.op("Concat", batch, b.ints([*shape[1:-1], -1]), axis=0)), shape
        )
    return Tensor(b.op("Reshape", x, b.ints(target)), shape)


@move(2)
def flatten(b, x):
    axis = b.pick([1, b.axis(x)])
    return Tensor(
        b.op("Flatten", x, axis=axis), (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    )


@move(1, range(2, 5))
def squeeze(b, x):
    axis = b.axis(x)
    if x.shape[axis] == 1:
        return Tensor(b.with_list("Squeeze", x, "axes", [axis], 13), np.delete(x.shape, axis))
    return Tensor(b.with_list("Unsqueeze", x, "axes", [axis], 13), np.insert(x.shape, axis, 1))


@move(1, [4], 11)
def blocks(b, x):
    n, c, h, w = x.shape
    if c % 4 == 0:
        y = b.op("DepthToSpace", x, blocksize=2, mode=b.pick(["DCR", "CRD"]))
        return Tensor(y, (n, c // 4, h * 2, w * 2))
    if h % 2 == w % 2 == 0:
        return Tensor(b.op("SpaceToDepth", x, blocksize=2), (n, c * 4, h // 2, w // 2))
    return None


@move(4)
def concat(b, x):
    axis = b.pick([1 % len(x.shape), b.axis(x)])
    parts = [x, *(b.alike(x) for _ in range(b.rng.integers(1, 3)))]
    y = b.op("Concat", *parts[:: b.pick([1, -1])], axis=b.spell(axis, x))
    return Tensor(y, resized(x.shape, axis, len(parts) * x.shape[axis]))


@move()
def split(b, x):
    axis = b.axis(x)
    if x.shape[axis] < 2:
        return None
    sizes = [1, x.shape[axis] - 1]
    names = b.with_list("Split", x, "split", sizes, 13, outputs=2, axis=b.spell(axis, x))
    parts = [
        Tensor(name, resized(x.shape, axis, size)) for name, size in zip(names, sizes, strict=True)
    ]
    b.pool += parts
    return b.pick(parts)


@move(5)
def combine(b, x):
    op = b.pick(["Add", "Add", "Add", "Sub", "Sub", "Sum", "Mean", "Max", "Min", "Mul"])
    others = [b.alike(x) for _ in range(2 if op == "Sum" else 1)]
    if b.chance(0.15):
        others[0] = reduce(b, others[0], keep=True)
    if op == "Mean" and (b.dtype == np.float64 or others[0].shape != x.shape):
        op = "Add"
    return Tensor(b.op(op, *[x, *others][:: b.pick([1, -1])]), x.shape)


@move(4, range(3, 6))
def pool(b, x):
    op, count = b.pick(["MaxPool", "AveragePool"]), len(x.shape) - 2
    if b.dtype == np.float64:
        return None
    if b.chance(0.3):
        return Tensor(b.op(f"Global{op}", x), x.shape[:2] + (1,) * count)
    options = {"count_include_pad": int(b.chance(0.5))} if op == "AveragePool" else {}
    if b.chance(0.5):
        options |= b.pick([{"pads": [1] * 2 * count}, {"auto_pad": "SAME_LOWER"}])
        return Tensor(b.op(op, x, kernel_shape=[3] * count, **options), x.shape)
    taps = [min(size, 2) for size in x.shape[2:]]
    if b.opset >= 11 and b.chance(0.3):
        y = b.op(op, x, kernel_shape=taps, strides=taps, ceil_mode=1, **options)
        return Tensor(y, x.shape[:2] + tuple(-(-size // 2) for size in x.shape[2:]))
    y = b.op(op, x, kernel_shape=taps, **options)
    return Tensor(y, x.shape[:2] + tuple(max(size - 1, 1) for size in x.shape[2:]))


@move(2, range(2, 6))
def reduce(b, x, keep=False):
    op, keep = b.pick(["ReduceMean", "ReduceMean", "ReduceSum", "ReduceMax"]), keep or b.chance(0.5)
    axes = sorted({b.axis(x) for _ in range(1 + (len(x.shape) > 2))})
    spelled = [b.spell(axis, x) for axis in axes]
    y = b.with_list(op, x, "axes", spelled, 13 if op == "ReduceSum" else 18, keepdims=int(keep))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return Tensor(y, shape if keep else np.delete(shape, axes))


@move()
def pad(b, x):
    axis, mode = b.axis(x), b.pick(["constant", "edge"])
    pads = [int(index == axis) for index in range(len(x.shape))] * 2
    value = [b.const(0.5)] if b.opset >= 11 and b.chance(0.3) else []
    y = (
        b.op("Pad", x, b.ints(pads), *value)
        if value
        else b.with_list("Pad", x, "pads", pads, 11, mode=mode)
    )
    return Tensor(y, resized(x.shape, axis, x.shape[axis] + 2))


@move(1, [4], 13)
def resize(b, x):
    mode = b.pick(["nearest", "linear", "cubic"])
    axis = b.axis(x) if mode == "nearest" else b.pick([2, 3])
    shape = resized(x.shape, axis, 2 * x.shape[axis])
    factors = b.const(resized((1, 1, 1, 1), axis, 2), np.float32)
    target = [factors] if b.chance(0.5) else ["", b.ints(shape)]
    return (
        None if b.dtype == np.float64 else Tensor(b.op("Resize", x, "", *target, mode=mode), shape)
    )


@move(2, range(2, 6), 11)
def select(b, x):
    axis = b.axis(x)
    if b.chance(0.4):
        indices = b.rng.integers(x.shape[axis], size=b.pick([(), (2,), (2, 2)][: 7 - len(x.shape)]))
        y = b.op("Gather", x, b.ints(indices), axis=b.spell(axis, x))
        return Tensor(y, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    start, end, step = b.pick([(0, 2, 1), (-1, 9999, 1), (0, 9999, 2), (-1, -9999, -1)])
    y = b.op("Slice", x, *(b.ints([value]) for value in (start, end, b.spell(axis, x), step)))
    return Tensor(y, resized(x.shape, axis, len(range(x.shape[axis])[start:end:step])))


@move(3)
def jump_back(b, x):
    return b.pick(b.pool)


@move(1, opset=11)
def branch(b, x):
    bodies = {}
    for key in ("then_branch", "else_branch"):
        nodes, y = b.nested(x)
        bodies[key] = helper.make_graph(nodes, key, [], [b.info(y)])
    condition = f"x{next(b.ids)}"
    b.inputs.append(b.info(condition, [], TensorProto.BOOL))
    b.feed[condition] = np.array(b.chance(0.5))
    return Tensor(b.op("If", condition, **bodies), x.shape)


@move(1, opset=11)
def loop(b, x):
    step, going, state, more = (f"s{next(b.ids)}" for _ in range(4))
    nodes, y = b.nested(b.pick([Tensor(state, x.shape), x]))
    nodes.append(helper.make_node("Identity", [going], [more]))
    flags = [b.info(name, [], TensorProto.BOOL) for name in (going, more)]
    inputs = [b.info(step, [], TensorProto.INT64), flags[0], b.info(state, x.shape)]
    body = helper.make_graph(nodes, "body", inputs, [flags[1], b.info(y, x.shape)])
    return Tensor(b.op("Loop", b.ints(2), b.const(True, np.bool_), x, body=body), x.shape)


@move(1, range(2, 6), 11)
def scan(b, x):
    item = Tensor(f"s{next(b.ids)}", x.shape[1:])
    nodes, y = b.nested(item)
    body = helper.make_graph(nodes, "body", [b.info(*item)], [b.info(y, item.shape)])
    return Tensor(b.op("Scan", x, body=body, num_scan_inputs=1), x.shape)


@move(1, opset=13)
def call(b, x):
    b.in_function = True
    nodes, y = b.nested(Tensor("argument", x.shape))
    b.in_function = False
    name, opsets = f"F{next(b.ids)}", [helper.make_opsetid("", b.opset)]
    b.functions.append(helper.make_function("local", name, ["argument"], [y], nodes, opsets))
    for _ in range(b.rng.integers(1, 3)):
        x = Tensor(b.op(name, x, domain="local"), x.shape)
    return x


def random_model(seed):
    """A model, and inputs for it."""
    b = Builder(seed)
    b.pool.append(b.input([b.size() for _ in range(b.pick([2, 2, 3, 4, 4, 4, 5]))]))
    x = b.grow(b.pool[0], b.rng.integers(3, 9 if b.dtype == np.float16 else 20))
    x = same_layer(b, x) if b.chance(0.5) or x is b.pool[0] else x
    outputs = dict.fromkeys([x, *(t for t in b.pool[1:] if b.chance(0.04))])
    infos = [b.info(t.name, [None] * len(t.shape)) for t in outputs]
    graph = helper.make_graph(b.nodes, "random", b.inputs, infos, b.initializers)
    opsets = [
        helper.make_opsetid(*entry) for entry in [("", b.opset), ("local", 1), ("ai.renorm", 1)]
    ]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=b.functions)
    attach_functions(model)
    return (onnx.shape_inference.infer_shapes(model) if b.chance(0.5) else model), b.feed
