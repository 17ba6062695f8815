"""Runs the ResNet program, named by the first argument, on a small data set made here."""

import random
import re
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROGRAM = sys.argv.pop(1)


def image(label: int, noise: random.Random) -> bytes:
    """Noise with stripes, whose direction and spacing tell the class wherever the image is moved."""
    period = 2 + label // 2 * 4
    lines = (pixel // 28 if label % 2 else pixel % 28 for pixel in range(784))
    return bytes(noise.randrange(64) + (190 if line % period < period // 2 else 0) for line in lines)


def run(*arguments: str) -> subprocess.CompletedProcess[str]:
    noise = random.Random(1)
    with tempfile.TemporaryDirectory() as folder:
        for part, count in [("train", 230), ("t10k", 70)]:  # neither is a whole number of batches
            labels = bytes(index % 4 for index in range(count))
            pixels = b"".join(image(label, noise) for label in labels)
            Path(folder, f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, count, 28, 28) + pixels)
            Path(folder, f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels)
        return subprocess.run([PROGRAM, "--data", folder, *arguments], capture_output=True, text=True, check=False)


class ResNet(unittest.TestCase):
    def test_it_learns(self) -> None:
        result = run("--epochs", "6")
        self.assertEqual(result.returncode, 0, result.stderr)
        losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", result.stdout)]
        self.assertEqual(len(losses), 6)
        self.assertLess(losses[-1], losses[0] / 10)
        self.assertGreater(float(re.findall(r"\ntest accuracy (\d+\.\d)%\n$", result.stdout)[0]), 90)

    def test_too_few_images_are_refused(self) -> None:
        result = run("--images", "99")
        self.assertEqual(result.returncode, 1)
        self.assertIn("fewer images than a batch of 100", result.stderr)


if __name__ == "__main__":
    unittest.main()
