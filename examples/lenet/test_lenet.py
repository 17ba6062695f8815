"""Runs the LeNet program, named by the first argument, on small data sets made here."""

import gzip
import random
import re
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROGRAM = sys.argv.pop(1)
IMAGES, LABELS = "train-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def image(label: int, noise: random.Random) -> bytes:
    """Dim noise, with a bright band whose height tells the class."""
    return bytes(noise.randrange(64) + (190 if (pixel // 28 - 4) // 2 == label else 0) for pixel in range(784))


def data_files() -> dict[str, bytes]:
    noise = random.Random(1)
    files = {}
    for part, count in [("train", 420), ("t10k", 70)]:  # neither is a whole number of batches
        labels = bytes(index % 10 for index in range(count))
        pixels = b"".join(image(label, noise) for label in labels)
        files[f"{part}-images-idx3-ubyte"] = struct.pack(">4I", 0x803, count, 28, 28) + pixels
        files[f"{part}-labels-idx1-ubyte"] = struct.pack(">2I", 0x801, count) + labels
    return files


FILES = data_files()


def run(files: dict[str, bytes], *arguments: str) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return subprocess.run([PROGRAM, "--data", folder, *arguments], capture_output=True, text=True, check=False)


class LeNet(unittest.TestCase):
    def test_every_backend_learns(self) -> None:
        packed = {f"{name}.gz": gzip.compress(content, 1) for name, content in FILES.items()}
        for backend in ["auto", "direct", "im2col", "implicit_gemm", "fft"]:
            with self.subTest(backend):
                result = run(packed if backend == "auto" else FILES, "--backend", backend, "--epochs", "3")
                self.assertEqual(result.returncode, 0, result.stderr)
                self.assertIn("epoch 3 of 3", result.stdout)
                self.assertGreater(float(re.findall(r"\ntest accuracy (\d+\.\d)%\n$", result.stdout)[0]), 90)

    def test_a_bad_file_is_named(self) -> None:
        images, labels = FILES[IMAGES], FILES[LABELS]
        packed = gzip.compress(images, 1)
        faults = [
            (IMAGES + ".gz", None, "is missing"),
            (LABELS + ".gz", None, "is missing"),
            (IMAGES, b"", "is truncated"),
            (IMAGES, images[:-1], "is truncated"),
            (IMAGES, images[:4] + b"\xff" * 4 + images[8:], "is truncated"),
            (IMAGES + ".gz", packed[:5000], "is truncated"),
            (IMAGES + ".gz", packed[:-3], "is truncated"),
            (IMAGES + ".gz", packed[:-8] + bytes(4) + packed[-4:], "is damaged"),
            (IMAGES, images + b"0", "is longer"),
            (IMAGES, labels, "is not an IDX file of images"),
            (LABELS, labels[:-1], "is truncated"),
            (LABELS, labels[:-1] + b"\x0a", "has a label above 9"),
            (LABELS, FILES["train-labels-idx1-ubyte"], "does not have a label for each of 70"),
        ]
        for name, content, message in faults:
            with self.subTest(f"{name} {message}"):
                files = {other: FILES[other] for other in FILES if not name.startswith(other)}
                result = run(files if content is None else {**files, name: content})
                self.assertEqual(result.returncode, 1)
                self.assertIn(f"{name} {message}", result.stderr)

    def test_a_bad_option_is_named(self) -> None:
        for arguments in [("--backend", "winograd"), ("--epochs", "0"), ("--epochs", "2x"), ("--device",), ("--fast",)]:
            with self.subTest(arguments):
                result = run({}, *arguments)
                self.assertEqual(result.returncode, 2)
                self.assertIn(" ".join(arguments), result.stderr)


if __name__ == "__main__":
    unittest.main()
