"""Times everyday work on the host beside the library that people would otherwise use for it.

    python bench/host_work.py [--only WORD] [--rounds N]

Both sides run in float on one thread, and allocate their outputs. They take turns, and a figure is the median of the
thread's CPU time. The last row is by the clock instead, since it is about waiting for a core.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import convprim


class Row(NamedTuple):
    work: str
    peer: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    compares: bool = True  # whether both give the same values


def random(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def image_rows() -> Iterator[Row]:
    import cv2
    from scipy import ndimage, signal

    cv2.setNumThreads(1)
    image, sound = random(1024, 1024), random(1_000_000)
    x = image[None, None]
    for size in (31, 255):
        ours = partial(convprim.pool, x, size, stride=1, padding="same", mode="average_include_padding")
        theirs = partial(ndimage.uniform_filter, image, size, mode="constant")
        yield Row(f"average {size}x{size} of 1024x1024", "ndimage.uniform_filter", ours, theirs)
    for size in (15, 255):
        ours = partial(convprim.pool, x, size, stride=1, padding="same")
        theirs = partial(ndimage.maximum_filter, image, size)
        yield Row(f"maximum {size}x{size} of 1024x1024", "ndimage.maximum_filter", ours, theirs)
    for size in (3, 7):
        taps = random(size, size)
        ours = partial(convprim.convolution, x, taps[None, None], padding="same")
        work = f"filter {size}x{size} on 1024x1024"
        yield Row(work, "cv2.filter2D", ours, partial(cv2.filter2D, image, -1, taps, borderType=cv2.BORDER_CONSTANT))
        yield Row(work, "ndimage.correlate", ours, partial(ndimage.correlate, image, taps, mode="constant"))
    taps = random(63, 63)
    ours = partial(convprim.convolution, x, taps[None, None], padding="same")
    yield Row("filter 63x63 on 1024x1024", "signal.correlate", ours, partial(signal.correlate, image, taps, "same"))
    for size in (31, 2047):
        taps = random(size)
        ours = partial(convprim.convolution, sound[None, None], taps[None, None], padding="same")
        work = f"filter of {size} on a million samples"
        yield Row(work, "signal.correlate", ours, partial(signal.correlate, sound, taps, "same"))


def pooling_rows() -> Iterator[Row]:
    import torch

    from convprim.torch import functional

    torch.set_num_threads(1)

    def both(work: str, name: str, x: torch.Tensor, *window: int) -> Iterator[Row]:
        ours, stock = getattr(functional, name), getattr(torch.nn.functional, name)
        yield Row(work, "PyTorch", partial(ours, x, *window), partial(stock, x, *window))
        leaf = x.detach().requires_grad_()
        dy = torch.randn_like(stock(x, *window))

        def gradient(y: torch.Tensor) -> torch.Tensor:
            return torch.autograd.grad(y, leaf, dy, retain_graph=True)[0]

        gradients = [partial(gradient, function(leaf, *window)) for function in (ours, stock)]
        yield Row(f"{work}: gradient", "PyTorch", gradients[0], gradients[1])

    yield from both("maximum 13x13 at stride 1 of 1x256x40x40", "max_pool2d", torch.randn(1, 256, 40, 40), 13, 1, 6)
    for layout, order in (("last", torch.channels_last), ("first", torch.contiguous_format)):
        x = torch.randn(4, 128, 56, 56).contiguous(memory_format=order)
        yield from both(f"maximum 2x2 of 4x128x56x56, channels {layout}", "max_pool2d", x, 2)
        yield from both(f"average 2x2 of 4x128x56x56, channels {layout}", "avg_pool2d", x, 2)
        yield from both(f"maximum 3x3 at stride 2, channels {layout}", "max_pool2d", x, 3, 2, 1)


def patch_rows() -> Iterator[Row]:
    for size in (4, 16, 32, 64, 128):
        x, w, dy = random(1, 3, 14 * size, 14 * size), random(96, 3, size, size), random(1, 96, 14, 14)
        ours = partial(convprim.convolution_backward_data, dy, w, x.shape, stride=size)
        forward = partial(convprim.convolution, x, w, stride=size)
        yield Row(f"backward-data of 14x14 patches of {size}x{size}", "our forward", ours, forward, compares=False)


def milliseconds(call: Callable[[], Any]) -> float:
    start = time.thread_time()
    call()
    return 1e3 * (time.thread_time() - start)


def report(work: str, ours: float, peer: str, theirs: float) -> None:
    print(f"| {work} | {ours:.3g} | {peer} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)


def time_alone(only: str, rounds: int) -> None:
    for rows in (image_rows, pooling_rows, patch_rows):
        for row in rows():
            if only not in row.work:
                continue
            ours, theirs = np.squeeze(np.asarray(row.ours())), np.squeeze(np.asarray(row.theirs()))
            if row.compares:
                np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max(), err_msg=row.work)
            del ours, theirs
            turns = [(milliseconds(row.ours), milliseconds(row.theirs)) for _ in range(rounds)]
            our_time, their_time = map(statistics.median, zip(*turns, strict=True))
            report(row.work, our_time, row.peer, their_time)


def repeat_small_layer(start: float) -> float:
    """The milliseconds of one call, over the second that begins at `start`."""
    x, w, calls = random(2, 16, 28, 28), random(16, 16, 3, 3), 0
    time.sleep(max(start - time.monotonic(), 0))
    begin = time.monotonic()
    while time.monotonic() < begin + 1:
        convprim.convolution(x, w)
        calls += 1
    return 1e3 * (time.monotonic() - begin) / calls


def time_sharing() -> None:
    os.environ.pop("OMP_NUM_THREADS", None)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        alone, shared = (max(pool.map(repeat_small_layer, [time.monotonic() + 1] * count, 1)) for count in (1, 2))
    report("two processes on two cores, 3x3 on 2x16x28x28", shared, "one process", alone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print("| Work | convprim, ms | Beside | ms | Speed-up |\n| --- | --- | --- | --- | --- |", flush=True)
    # A new process reads these. The last two make malloc keep its pages, whose faults would cost more than most rows.
    os.environ.update(OMP_NUM_THREADS="1", MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(time_alone, (options.only, options.rounds))
    if options.only in "two processes":
        time_sharing()


if __name__ == "__main__":
    main()
