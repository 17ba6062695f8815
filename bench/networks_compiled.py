"""Times whole networks on a GPU under torch.compile, with the convprim backend and with stock PyTorch at its best.

Each network, task and backend is compiled in a process of its own, side by side with the others, and then has the GPU
to itself. docs/benchmark.md has the method. It needs torchvision.
"""

import argparse
import contextlib
import csv
import fcntl
import itertools
import json
import multiprocessing.connection
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from more_networks import MORE_NETWORKS
from networks import NETWORKS
from torch import Tensor, nn
from torch._inductor.compile_fx import compile_fx

import convprim.torch.compile

TASKS = ["inference", "training", "batch1"]
BACKENDS: dict[str, Any] = {"convprim": convprim.torch.compile.backend, "stock": compile_fx}
COLUMNS = ["network", "task", "backend", "graph_ms", "eager_ms", "peak_mb", "compile_s", "error", "gradient_error"]
TIMED_STEPS = 7
MOST_PROCESSES = 18  # each holds a few GB of the GPU's memory
ALL_NETWORKS = NETWORKS | MORE_NETWORKS


class Job(NamedTuple):
    network: str
    task: str
    backend: str

    def file(self, folder: Path, suffix: str) -> Path:
        return folder / f"{'-'.join(self)}.{suffix}"


def make_step(job: Job, options: argparse.Namespace, wrap: Callable[[nn.Module], Any]) -> Callable[[], list[Tensor]]:
    """A step gives the output, and in training the parameters' gradients. Every process draws the same numbers."""
    make, shape, batch = ALL_NETWORKS[job.network]
    is_training, is_reference = job.task == "training", job.backend == "float"
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, x = make().train(is_training), torch.randn(1 if job.task == "batch1" else batch, *shape)
    if x.dim() > 3 and not options.channels_first:
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        model, x = model.to(memory_format=layout), x.to(memory_format=layout)  # type: ignore[call-overload]
    if not is_training:
        model, x = model.bfloat16(), x.bfloat16()
    if is_reference:
        model, x = model.float(), x.float()
    run = wrap(model)
    output_gradient: list[Tensor] = []

    def step() -> list[Tensor]:
        if not is_training:
            with torch.no_grad():
                return [run(x)]
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=not is_reference, cache_enabled=False):
            y = run(x)
        if not output_gradient:
            numbers = torch.randn(y.shape, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
            output_gradient.append(torch.empty_like(y).copy_(numbers.bfloat16()))
        y.backward(output_gradient[0])
        return [y.detach(), *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]

    return step


@contextlib.contextmanager
def locked(path: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, kind)
        yield
        torch.cuda.synchronize()
        fcntl.flock(file, fcntl.LOCK_UN)


def milliseconds(step: Callable[[], Any]) -> float:
    """The median. Steps follow each other with no wait, so the host may run ahead of the GPU."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_STEPS + 1)]
    for event in events:
        step()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)))


def processor_seconds() -> float:
    """Of this process and the compilers that it has run. Unlike the clock, it leaves out waits for a free core."""
    return sum(os.times()[:4])


def describe(operator: dict[str, Any]) -> str:
    """An operator of the profiler's trace, with the arguments that it was given."""
    space, _, name = operator["name"].partition("::")
    if space != "convprim" or not name.startswith("fused"):
        return str(operator["name"][:60])
    schema = getattr(torch.ops.convprim, name).default._schema
    words = [name]
    given = zip(schema.arguments, operator["args"]["Input Dims"], operator["args"]["Concrete Inputs"], strict=False)
    for argument, shape, number in given:
        if shape:
            words.append(f"{argument.name}={'x'.join(map(str, shape))}" if len(words) < 3 else argument.name)
        elif number not in ("", "0", "0.", "-1", "False", "[]") and argument.name not in ("channels_last", "epsilon"):
            words.append(f"{argument.name}={number.replace(' ', '')}")
    return " ".join(words)


def write_profile(profile: torch.profiler.profile, path: Path) -> None:
    """The kernels by their total time, and then each launch in order, with the call that it belongs to.

    A kernel may start early and wait for the one before it, so its time counts from when that one ends.
    """
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    operators = {event["args"].get("External id"): event for event in events if event.get("cat") == "cpu_op"}
    launches = [event for event in events if event.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy")]
    totals: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    lines, end = [], 0.0
    for launch in sorted(launches, key=lambda launch: float(launch["ts"])):
        name = launch["name"].removeprefix("void ").replace("(anonymous namespace)::", "").replace("convprim::", "")
        operator = operators.get(launch["args"].get("External id"))
        begin, end = max(end, launch["ts"]), launch["ts"] + launch["dur"]
        totals[family := name.split("<")[0].split("(")[0][:80]] += end - begin
        counts[family] += 1
        lines.append(f"{end - begin:9.1f}  {name.split('(')[0][:90]:90}  {describe(operator) if operator else ''}")
    summary = [f"{total:9.1f}  {counts[family]:4} x {family}" for family, total in totals.most_common()]
    path.write_text("\n".join([f"{totals.total():9.1f}  us in {len(launches)} launches", *summary, "", *lines, ""]))


def measure(job: Job, options: argparse.Namespace, folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(job.file(folder, "cache"))
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.freezing = job.backend == "stock" and job.task != "training"
    torch._inductor.config.fallback_random = options.same_random
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch.backends.cudnn.benchmark = not options.no_search
    row: dict[str, Any] = job._asdict()

    with contextlib.ExitStack() as first_run, torch.cuda.stream(stream := torch.cuda.Stream()):

        def backend(module: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
            compiled = BACKENDS[job.backend](module, inputs)
            row["compile_s"] = round(processor_seconds() - begin, 1)
            first_run.enter_context(locked(options.lock))  # it times kernels, and chooses among them
            return compiled

        step = make_step(job, options, lambda model: torch.compile(model, backend=backend, fullgraph=True))
        begin = processor_seconds()
        results = [tensor.cpu() for tensor in step()]
        step()
        torch.cuda.reset_peak_memory_stats()
        step()
        row["peak_mb"] = round(torch.cuda.max_memory_allocated() / 2**20)
        torch.cuda.empty_cache()
    torch.save(results, job.file(folder, "pt"))

    with locked(options.lock), torch.cuda.stream(stream):
        row["eager_ms"] = round(milliseconds(step), 4)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        step()
        graph.capture_end()
        row["graph_ms"] = round(milliseconds(graph.replay), 4)
    job.file(folder, "json").write_text(json.dumps(row))

    if options.profiles:
        # The profiler takes seconds to start and to stop, which it does outside the lock.
        with torch.profiler.profile(record_shapes=True) as profile, locked(options.lock), torch.cuda.stream(stream):
            step()
        write_profile(profile, job.file(options.profiles, "txt"))


def compute_references(jobs: list[Job], options: argparse.Namespace, folder: Path) -> None:
    torch.backends.cudnn.allow_tf32 = False
    for job in jobs:
        step = make_step(job, options, lambda model: model)
        with locked(options.lock, fcntl.LOCK_SH):
            results = [tensor.cpu() for tensor in step()]
        torch.save(results, job.file(folder, "pt"))
        torch.cuda.empty_cache()


def errors(job: Job, folder: Path) -> dict[str, str]:
    """Of the output and of all gradients together: the norm of the difference from float's, over the norm of those."""
    ours, exact = (torch.load(which.file(folder, "pt"), mmap=True) for which in (job, job._replace(backend="float")))
    norms = torch.tensor([[(a - b).norm(), b.norm()] for a, b in zip(ours, exact, strict=True)], dtype=torch.float64)
    parts = {"error": norms[:1], "gradient_error": norms[1:]}
    return {name: f"{part[:, 0].norm() / part[:, 1].norm():.3g}" for name, part in parts.items() if len(part)}


def measure_and_wait(job: Job, options: argparse.Namespace, folder: Path, parent: Any) -> None:
    measure(job, options, folder)
    parent.send(None)
    parent.recv()


def run_side_by_side(context: Any, jobs: list[Job], options: argparse.Namespace, folder: Path) -> Iterator[Job]:
    """Gives the jobs of each round when all its processes have ended.

    A process that ends holds up the GPU, so none does until all have been timed.
    """
    for first in range(0, len(jobs), MOST_PROCESSES):
        running = {}
        for job in jobs[first : first + MOST_PROCESSES]:
            own_end, other_end = context.Pipe()
            process = context.Process(target=measure_and_wait, args=(job, options, folder, other_end))
            process.start()
            running[job] = process, own_end, other_end
        for process, own_end, _ in running.values():
            multiprocessing.connection.wait([own_end, process.sentinel])
        for _, own_end, _ in running.values():
            own_end.send(None)
        for process, _, _ in running.values():
            process.join()
        yield from running


def print_speedups(rows: list[dict[str, Any]]) -> None:
    times = {(row["network"], row["task"], row["backend"]): row["graph_ms"] for row in rows}
    for task in TASKS:
        pairs = {name: [times.get((name, task, backend)) for backend in ("stock", "convprim")] for name in ALL_NETWORKS}
        speedups = {name: stock / ours for name, (stock, ours) in pairs.items() if stock and ours}
        if speedups:
            each = ", ".join(f"{name} {speedup:.2f}" for name, speedup in speedups.items())
            print(f"{task}: {statistics.geometric_mean(speedups.values()):.2f} times as fast as stock ({each})")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", nargs="+", choices=list(ALL_NETWORKS), default=list(NETWORKS))
    for flag, choices in [("--task", TASKS), ("--backend", list(BACKENDS))]:
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    parser.add_argument("--channels-first", action="store_true", help="leave the models in PyTorch's default layout")
    parser.add_argument("--no-search", action="store_true", help="leave cudnn.benchmark off, for both backends")
    parser.add_argument("--same-random", action="store_true", help="draw dropout as eager does, to compare errors")
    parser.add_argument("--csv", type=Path, default=Path(os.devnull), help="also write the rows to this file")
    parser.add_argument("--profiles", type=Path, help="a folder for a list of each step's kernels")
    parser.add_argument("--lock", type=Path, help="a file that is locked while the GPU is timed")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.profiles:
        options.profiles.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    jobs = list(itertools.starmap(Job, itertools.product(options.network, options.task, options.backend)))
    references = list(dict.fromkeys(job._replace(backend="float") for job in jobs))
    context, rows = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as name, options.csv.open("w", newline="", buffering=1) as file:
        folder, writer = Path(name), csv.DictWriter(file, COLUMNS)
        options.lock = options.lock or folder / "lock"
        reference = context.Process(target=compute_references, args=(references, options, folder))
        reference.start()
        writer.writeheader()
        print(*(f"{column:>14}" for column in COLUMNS))
        for job in run_side_by_side(context, jobs, options, folder):
            reference.join()
            if job.file(folder, "json").exists():
                rows.append(json.loads(job.file(folder, "json").read_text()))
                rows[-1] |= errors(job, folder) if reference.exitcode == 0 else {}
                writer.writerow(rows[-1])
                print(*(f"{rows[-1].get(column, ''):>14}" for column in COLUMNS), flush=True)
    print_speedups(rows)
    if len(rows) < len(jobs) or reference.exitcode != 0:
        raise SystemExit("some measurements failed")


if __name__ == "__main__":
    main()
