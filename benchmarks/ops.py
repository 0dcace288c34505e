"""Single ops with their gradients: stock with oneDNN on and off, and `monitrain.Session`.

    python -m benchmarks.ops              # the shapes that research code uses
    python -m benchmarks.ops lrn text     # only those whose names hold one of these words
    python -m benchmarks.ops --random 40  # convolutions that no pass was tuned to

The figures are the quickest of several runs, in milliseconds.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import time

import monitrain as mt


def conv(strides=1, padding="SAME", **options):
    return lambda tf, x, w: tf.nn.conv2d(x, w, strides, padding, **options)


def transposed(tf, x, w):
    batch, height, width, _ = x.shape
    return tf.nn.conv2d_transpose(x, w, [batch, 2 * height, 2 * width, w.shape[2]], 2)


def depthwise(tf, x, w):
    return tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME")


def conv3d(tf, x, w):
    return tf.nn.conv3d(x, w, [1] * 5, "SAME")


def pooled(tf, x, bias):
    return tf.nn.max_pool2d(tf.nn.relu(tf.nn.bias_add(x, bias)), 2, 2, "VALID")


def histogram(tf, x):
    return tf.strings.length(tf.summary.histogram("x", x))


EXPLICIT = [(0, 0), (1, 1), (1, 1), (0, 0)]

CASES = {
    "text": (conv(1, "VALID"), (32, 56, 128, 1), (3, 128, 1, 128)),
    "tall 1-D": (conv(), (8, 512, 1, 32), (9, 1, 32, 32)),
    "wide 1-D": (conv(), (8, 1, 512, 32), (1, 15, 32, 32)),
    "strided audio": (conv([1, 4]), (8, 1, 4096, 16), (1, 25, 16, 32)),
    "raw audio": (conv([1, 4]), (8, 1, 16384, 1), (1, 25, 1, 64)),
    "spectrogram": (conv(2), (2, 60, 80, 1), (11, 41, 1, 32)),
    "dilated 1-D": (conv(dilations=[1, 64]), (4, 1, 1024, 32), (1, 3, 32, 64)),
    "dilated 2-D": (conv(dilations=4), (8, 32, 32, 32), (3, 3, 32, 32)),
    "channels first": (conv(data_format="NCHW"), (8, 32, 1, 512), (1, 15, 32, 32)),
    "explicit padding": (conv(1, EXPLICIT), (32, 32, 32, 16), (3, 3, 16, 16)),
    "3x3": (conv(), (64, 16, 16, 32), (3, 3, 32, 32)),
    "1x1": (conv(), (32, 16, 16, 64), (1, 1, 64, 128)),
    "one channel": (conv(2), (64, 28, 28, 1), (5, 5, 1, 64)),
    "transposed to RGB": (transposed, (16, 32, 32, 64), (5, 5, 3, 64)),
    "large filter": (conv(), (32, 2, 2, 512), (3, 3, 512, 512)),
    "tiny convolution": (conv(), (4, 8, 8, 4), (3, 3, 4, 8)),
    "3-D": (conv3d, (2, 8, 16, 16, 16), (3, 3, 3, 16, 32)),
    "depthwise 3x3": (depthwise, (16, 32, 32, 64), (3, 3, 64, 1)),
    "depthwise 5x5": (depthwise, (16, 16, 16, 96), (5, 5, 96, 1)),
    "depthwise 1x31": (depthwise, (8, 1, 256, 128), (1, 31, 128, 1)),
    "ReLU and max pool": (pooled, (64, 28, 28, 32), (32,)),
    "average pool": (lambda tf, x: tf.nn.avg_pool2d(x, 2, 2, "SAME"), (64, 28, 28, 32)),
    "LRN": (lambda tf, x: tf.nn.lrn(x, 4, 1, 1e-4, 0.75), (64, 12, 12, 64)),
    "bilinear": (lambda tf, x: tf.image.resize_bilinear(x, [32, 32]), (32, 16, 16, 64)),
    "bilinear RGB": (lambda tf, x: tf.image.resize_bilinear(x, [200, 200]), (4, 100, 100, 3)),
    "bicubic": (lambda tf, x: tf.image.resize_bicubic(x, [32, 32]), (8, 16, 16, 64)),
    "slice": (lambda tf, x: x[:, 2:4000], (8, 4096, 16)),
    "slice of channels": (lambda tf, x: x[..., 1:3], (64, 32, 32, 4)),
    "small products": (lambda tf, a, b: a @ b, (2048, 4, 4), (2048, 4, 4)),
    "small softmax": (lambda tf, x: tf.nn.softmax(x), (16384, 2)),
    "histogram": (histogram, (1000, 500)),
}


def random_cases(count, seed):
    """Convolutions of up to 300 million multiply-adds."""
    pick, cases = random.Random(seed).choice, {}
    while len(cases) < count:
        stride, channels = pick([1, 1, 2, 3, 4]), [1, 2, 3, 6, 12, 20, 40, 96, 200, 384]
        kernel = (pick([1, 1, 1, 3, 5, 7]), pick([1, 3, 5, 9, 17, 33]), pick(channels))
        width = pick([40, 300, 2000] if kernel[0] == 1 else [8, 20, 48]) + kernel[1] - 1
        image = (pick([2, 12, 48]), 1 if kernel[0] == 1 else pick([8, 20, 48]), width, kernel[2])
        kernel += (pick(channels[2:]),)
        strides, padding = [stride if kernel[0] > 1 else 1, stride], pick(["SAME", "VALID"])
        if math.prod(image[:3] + kernel) / math.prod(strides) < 3e8:
            cases[f"{image} {kernel} /{stride} {padding}"] = conv(strides, padding), image, kernel
    return cases


def measure(case, sessions):
    """For each kind of session, the time of one run, or None if there is no kernel."""
    import tensorflow.compat.v1 as tf

    function, *shapes = case
    with tf.Graph().as_default():
        inputs = [tf.Variable(tf.random.normal(shape)) for shape in shapes]
        results = [function(tf, *map(tf.identity, inputs))]
        if results[0].dtype.is_floating:
            weights = tf.Variable(tf.random.normal(results[0].shape))
            results += tf.gradients(results, inputs, weights)
        fetches = [tf.reshape(result, [-1])[0] for result in results]
        opened = [tf.Session(), mt.Session()][:sessions]
        best = [math.inf] * sessions
        for turn in range(6):
            for i, session in enumerate(opened):
                if turn == 0:
                    session.run(tf.global_variables_initializer())
                elif turn > 1 and best[i] > 0.1:
                    continue
                for _ in range(4 if best[i] < 0.005 else 1):
                    start = time.perf_counter()
                    try:
                        session.run(fetches)
                    except tf.errors.OpError:
                        return [None] * sessions
                    best[i] = min(best[i], time.perf_counter() - start)
    return [1000 * seconds for seconds in best]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--random", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sessions", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = random_cases(options.random, options.seed) or CASES
    words = [word.lower() for word in options.words] or [""]
    names = [name for name in cases if any(word in name.lower() for word in words)]
    if options.sessions:
        mt.use_fast_kernels()
        print(json.dumps([measure(cases[name], options.sessions) for name in names]))
        return

    def in_child(onednn, sessions):
        command = [sys.executable, "-m", "benchmarks.ops", *sys.argv[1:], f"--sessions={sessions}"]
        environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn}
        return json.loads(subprocess.check_output(command, env=environment))

    print("| Op | oneDNN on | off | monitrain | Gain on the faster |\n|---|---|---|---|---|")
    for name, (on, ours), (off,) in zip(names, in_child("1", 2), in_child("0", 1), strict=True):
        figures = " | ".join("fails" if ms is None else f"{ms:.2f}" for ms in (on, off, ours))
        print(f"| {name} | {figures} | {min(on, off or on) / ours:.2f}x |")


if __name__ == "__main__":
    main()
