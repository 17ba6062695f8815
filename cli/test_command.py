"""Runs `convprim` and `convprim_bench` as a user does. CONVPRIM_BIN names their folder."""

import csv
import json
import os
import pty
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BIN = Path(os.environ["CONVPRIM_BIN"])
LAYER = "--input 32x192x40x40 --filter 192x192x3x3"
SMALL = "--input 2x4x9x9 --filter 6x2x3x3 --groups 2 --device host"
ALGORITHMS = {"direct", "im2col", "implicit_gemm", "fft"}
HEADER = "name,n,c,k,groups,input,filter,stride,pad,dilation\n"
CLEAN = HEADER + "stem,2,3,8,1,12x10,3x3,2x2,1x1,1x1\nline,1,4,4,4,30,5,1,2,1\n"


def run(line, program="convprim", **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([BIN / program, *shlex.split(line)], text=True, timeout=60, check=False, **streams)


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def file(self, text, encoding="utf-8"):
        path = self.folder / "layers.csv"
        path.write_bytes(text.encode(encoding))
        return path

    def answer(self, line, status=0):
        result = run(line + " --json")
        self.assertEqual(result.returncode, status, result.stderr)
        return json.loads(result.stdout)

    def rows(self, path):
        with path.open(newline="") as file:
            return list(csv.DictReader(file))

    def refused(self, line, *words, program="convprim"):
        with self.subTest(line):
            result = run(line, program)
            self.assertEqual((result.returncode, result.stdout, result.stderr.count("\n")), (2, "", 1), result.stderr)
            for word in words:
                self.assertIn(word, result.stderr)


class Query(Case):
    def test_ranks_the_four_algorithms(self):
        answer = self.answer(f"query {LAYER} --pad 1 --device host")
        self.assertEqual({result["algorithm"] for result in answer["algorithms"]}, ALGORITHMS)
        times = [result["estimate_us"] for result in answer["algorithms"]]
        self.assertEqual(times, sorted(times))
        self.assertEqual(answer["best"], answer["algorithms"][0]["algorithm"])
        self.assertEqual(answer["operations"], 2 * 32 * 192 * 40 * 40 * 192 * 9)
        self.assertIn(f"best: {answer['best']}\n", run(f"query {LAYER} --pad 1 --device host").stdout)

    def test_answers_for_a_card_that_is_absent(self):
        if self.answer("info")["cuda"] is None:
            self.skipTest("this build has no GPU kernels")
        dense = self.answer(f"query {LAYER} --type bf16 --layout nhwc --device H100")
        self.assertEqual((dense["best"], dense["bound"], dense["calibrated"]), ("implicit_gemm", "compute", True))
        depthwise = self.answer("query --input 128x32x112x112 --filter 32x1x3x3 --groups 32 --device 'RTX 4090'")
        self.assertEqual((depthwise["bound"], depthwise["calibrated"]), ("memory", False))

    def test_ranks_a_fused_call(self):
        line = "query --input 2x8x12x12 --filter 8x8x3x3 --pad 1 --device host"
        alone = self.answer(line)
        for words in [
            "input_norm",
            "upsample",
            "circular",
            "statistics",
            "scale,bias,residual,relu,preactivation,pool",
        ]:
            answer = self.answer(f"{line} --fuse {words}")
            self.assertEqual(answer["fused"], words.split(","))
            self.assertEqual(sorted(result["algorithm"] for result in answer["algorithms"]), sorted(ALGORITHMS))
            self.assertNotEqual(answer["algorithms"], alone["algorithms"], words)
        for words in ["gradient,gelu", "'Norm Gradient, ReLU6'"]:
            self.assertTrue(self.answer(f"{line} --pass dgrad --type f64 --fuse {words}")["best"])
        for words, cause in [("relu,gelu", "one activation"), ("gradient", "activation"), ("dropout", "dropout")]:
            self.refused(f"{line} --fuse {words}", "--fuse", cause)
        self.refused(f"{line} --json --pass wgrad --fuse bias", "--fuse", "backward-filter")
        self.refused("query --input 1x1x5 --filter 1x1x3 --json --device host --fuse upsample", "--fuse", "even")

    def test_names_the_kernel_that_takes_the_parts_on(self):
        if self.answer("info")["cuda"] is None:
            self.skipTest("this build has no GPU kernels")
        line = f"query {LAYER} --pad 1 --type bf16 --layout nhwc --device h100 --fuse"
        for words, variant in [("statistics", "fused_"), ("upsample", "phases_"), ("bias,relu,pool", "pool")]:
            self.assertIn(variant, self.answer(f"{line} {words}")["algorithms"][0]["kernel"])

    def test_gives_reasons_for_refusals(self):
        last = self.answer(f"query {LAYER} --math strict --device host")["algorithms"][-1]
        self.assertEqual((last["algorithm"], last["status"], last["estimate_us"]), ("fft", "not_supported", None))
        self.assertTrue(last["reason"])
        limited = self.answer(f"query {LAYER} --workspace 0 --algorithm im2col --device host", status=1)
        self.assertEqual((limited["best"], limited["algorithms"][0]["status"]), (None, "workspace_too_small"))

    def test_keeps_within_the_workspace_limit(self):
        for result in self.answer(f"query {LAYER} --workspace '1.5 MiB' --device host --kernels")["algorithms"]:
            if result["status"] == "ok":
                self.assertLessEqual(result["workspace_bytes"], 1.5 * 2**20)

    def test_takes_shapes_as_typed(self):
        spellings = ["32X3x224x224", "32,3,224,224", "'[32, 3, 224, 224]'", "[32, 3, 224, 224]", "'32  3 224 224'"]
        spellings += ["'torch.Size([32, 3, 224, 224])'", "32\u00d73\u00d7224\u00d7224", "'(32, 3, 224, 224)'"]
        for shape in spellings:
            problem = self.answer(f"query --input {shape} --filter 8x3x3x3 --device host")["problem"]
            self.assertEqual(problem["input"], [32, 3, 224, 224], shape)

    def test_takes_other_names(self):
        for words, key, value in [
            ("--type Float32", "type", "f32"),
            ("--type FP16", "type", "f16"),
            ("--type torch.bfloat16", "type", "bf16"),
            ("--type double", "type", "f64"),
            ("--type tf32", "math", "tf32"),
            ("--layout channels-last", "layout", "nhwc"),
            ("--pass WGRAD", "pass", "backward_filter"),
        ]:
            self.assertEqual(self.answer(f"query {SMALL} {words}")["problem"][key], value)

    def test_pads(self):
        for words, before, after, output in [
            ("--pad same", [1, 1], [2, 1], [10, 9]),
            ("--pad SAME --stride 2", [1, 1], [1, 1], [5, 5]),
            ("--pad same --dilation 2x3", [3, 3], [3, 3], [10, 9]),
            ("--pad 0x1:2x3", [0, 1], [2, 3], [9, 11]),
            ("--pad valid", [0, 0], [0, 0], [7, 7]),
        ]:
            problem = self.answer(f"query --input 1x1x10x9 --filter 1x1x4x3 --device host {words}")["problem"]
            self.assertEqual(
                (problem["pad_before"], problem["pad_after"], problem["output"][2:]), (before, after, output)
            )

    def test_names_each_mistake(self):
        self.refused("", "subcommand")
        self.refused("query --filter 1x1x1", "--input")
        self.refused("query --input 1x3x8xeight --filter 1x3x1x1", "--input", "eight")
        self.refused("query --input 3x8 --filter 1x3", "--input")
        self.refused("query --input 1x3x8x8 --filter 3x3", "--filter")
        self.refused("query --input 1x3x8x8 --filter 1x4x3x3", "--filter", "channels")
        self.refused("query --input 1x3x8x8 --filter 1x3x9x9", "--filter")
        self.refused("query --input 1x-3x8x8 --filter 1x3x1x1", "--input")
        self.refused("query --input 1x1x99999999999999999999 --filter 1x1x1", "--input", "too large")
        self.refused("query --input 9999999999x9999999999x9999999999 --filter 1x1x1", "--input")
        for flag, value in [
            ("--stride", "0"),
            ("--stride", "1x2x3"),
            ("--pad", "1.5"),
            ("--groups", "0"),
            ("--type", "int4"),
            ("--type", "int32"),
            ("--zero-point", "3"),
            ("--output-type", "f16"),
            ("--layout", "chwn"),
            ("--workspace", "64 parsecs"),
            ("--workspace", "1,5GB"),
            ("--device", "v100"),
            ("--device", "99"),
            ("--bogus", "1"),
        ]:
            self.refused(f"query {LAYER} {flag} '{value}'", flag)

    def test_reports_a_full_disk(self):
        with open("/dev/full", "w") as full:
            self.assertEqual(run(f"query {SMALL}", stdout=full).returncode, 2)


class LayerLists(Case):
    def test_reads_what_spreadsheets_save(self):
        expected = self.answer(f"query --device host {self.file(CLEAN)}")
        self.assertEqual([answer["problem"]["output"] for answer in expected], [[2, 8, 6, 5], [1, 4, 30]])
        cells = [line.split(",") for line in CLEAN.splitlines()]
        for text in [
            "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
            CLEAN.replace(",", "\t").replace("\n", "\r"),
            "My layers; 2 of them,,\n\n" + CLEAN.replace("\n", ",,\n,,,,\n"),
            "\n".join(", ".join(f'"{cell}"' for cell in reversed(row)) for row in cells),
            CLEAN.replace(",30,", ",3.0E+01,").replace(",8,", ",8.00,"),
            CLEAN.replace(HEADER, HEADER.upper()).replace("12x10", '"[12, 10]"').replace("3x3", "3"),
        ]:
            self.assertEqual(self.answer(f"query --device host --layers {self.file(text)}"), expected, text)

    def test_names_the_row_of_a_mistake(self):
        for text, words in [
            (CLEAN + "\nbad,1,three,4,1,8,3,1,0,1\n", ["row 5", "c:", "three"]),
            (CLEAN + "bad,1,3,4,1,48.000,3,1,0,1\n", ["row 4", "input", "48.000"]),
            (CLEAN + "bad,1,3,4,2,8,3,1,0,1\n", ["row 4", "groups"]),
            (CLEAN + "bad,1,3,4,1,8,8,3,3,1,0,1\n", ["row 4", "more cells"]),
            (CLEAN + "bad,1,3,4,1,8\n", ["row 4", "filter"]),
            (CLEAN + '"bad,1,3,4,1,8,3,1,0,1\n', ["row 4", "quotation"]),
            (CLEAN.replace("stem", '"stem').replace("line", '"line"'), ["row 2", "quotation"]),
            (CLEAN.replace("stem", '"stem').replace("line", 'line"'), ["row 2", "quotation"]),
            (CLEAN + 'audio,1,1,1,1,"44,100",3,1,0,1\n', ["row 4", "two ways", "44100", "44x100"]),
            (CLEAN + "audio,1,1,1,1,44\u00a0100,3,1,0,1\n", ["row 4", "two ways"]),
            (CLEAN + 'audio,1,1,1,1,"44,100","1,024",1,0,1\n', ["row 4", "two ways"]),
            (CLEAN + 'bad,1,1,1,1,8x8,3,1,"1,00",1\n', ["row 4", "pad", "1,00"]),
            ("n,c,k,input,filter,type\n1,1,1,8,3,int4\n", ["row 2", "type", "int4"]),
            (CLEAN.replace("filter", "taps"), ["row 1", "filter"]),
            (CLEAN.replace("groups", "n"), ["row 1", "two columns"]),
            (HEADER, ["no layer"]),
            ("", ["header"]),
            (HEADER + "a,1,1,1,1,1,1,1,0,1\n" * 10001, ["10000"]),
            (" " * (2**24 + 1), ["16 MB"]),
        ]:
            self.refused(f"query {self.file(text)}", "layers.csv", *words)
        self.refused(f"query {self.file(CLEAN, 'utf-16')}", "UTF-8")
        windows = self.file(CLEAN.replace("line", "l\u00ednea"), "cp1252")
        self.refused(f"query {windows}", "row 3", "UTF-8")
        self.refused(f"query {self.folder}/absent.csv", "absent.csv")

    def test_takes_the_names_of_pytorch_and_a_format_for_each_row(self):
        layers = self.file(
            "Name,Batch size,in_channels,out_channels,input_size,kernel_size,padding,dtype,memory_format,pass\n"
            '"two\nlines",2,3,8,"224,224","(3, 3)",1,torch.bfloat16,torch.channels_last,all\n'
            "plain,2,3,8,9,3,,,,\n"
        )

        def problems(words):
            found = [answer["problem"] for answer in self.answer(f"query {layers} --device host {words}")]
            return [(problem["output"], problem["type"], problem["layout"], problem["pass"]) for problem in found]

        image, line = [2, 8, 224, 224], [2, 8, 7]
        passes = [(image, "bf16", "nhwc", name) for name in ("forward", "backward_data", "backward_filter")]
        self.assertEqual(problems(""), [*passes, (line, "f32", "nchw", "forward")])
        overridden = [(image, "f16", "nhwc", "forward"), (line, "f16", "nchw", "forward")]
        self.assertEqual(problems("--type f16 --pass forward"), overridden)

    def test_notes_a_column_that_it_ignores(self):
        self.assertIn("'strid'", run(f"query --device host {self.file(CLEAN.replace('stride', 'strid'))}").stderr)


class Bench(Case):
    def test_measures_and_checks_each_algorithm(self):
        answers = self.answer(f"bench {SMALL} --pass all --flip --pad 1:0")
        self.assertEqual(len(answers), 3)
        for answer in answers:
            results = answer["algorithms"]
            self.assertEqual({result["algorithm"] for result in results if result["status"] == "ok"}, ALGORITHMS)
            self.assertTrue(all(result["us"] > 0 and result["error"] < 5e-6 for result in results))
            self.assertEqual(answer["best"], min(results, key=lambda result: result["us"])["algorithm"])

    def test_writes_names_as_text(self):
        layers = self.file(CLEAN.replace("stem", '"=SUM(1,""2"")"').replace("line", "@\u00e9"))
        for program, words in [("convprim", "bench --algorithm auto"), ("convprim_bench", "--pass forward")]:
            result = run(f"{words} --device host --layers {layers} --csv {self.folder}/out.csv", program)
            self.assertEqual(result.returncode, 0, result.stderr)
            self.assertEqual([row["name"] for row in self.rows(self.folder / "out.csv")], ['\'=SUM(1,"2")', "'@\u00e9"])

    def test_loses_no_file(self):
        layers = self.file(CLEAN)
        self.refused(f"bench {layers} --csv {layers}", "--csv")
        self.refused(f"--layers {layers} --csv {layers}", "--csv", program="convprim_bench")
        self.refused(f"bench {SMALL} --type int4 --csv {layers}", "--type")
        self.refused(f"bench {SMALL} --type int8 --pass all --csv {layers}", "forward only")
        self.assertEqual(layers.read_text(), CLEAN)

    def test_does_not_start_what_it_cannot_finish(self):
        huge = "bench --input 4096x4096x512x512 --filter 4096x4096x3x3 --device host --algorithm direct"
        self.assertEqual(self.answer(huge, status=1)["algorithms"][0]["status"], "skipped")
        self.assertIn(
            "more than the host has", self.answer(huge + " --max-seconds 1e12", status=1)["algorithms"][0]["reason"]
        )
        self.refused(f"bench {LAYER} --device h100", "--device")
        self.refused("bench --input 0x1x8 --filter 1x1x3", "--input")

    def test_shows_progress_on_a_terminal_alone(self):
        self.assertEqual(run(f"bench {SMALL}").stderr, "")
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        run(f"bench {SMALL}", stderr=terminal)
        os.close(terminal)
        self.assertIn(b" 50%", os.read(screen, 4096))


class EightBits(Case):
    def test_query_ranks_both_passes(self):
        answers = self.answer(f"query {SMALL} --type uint8 --zero-point 128 --output-type bf16 --pass all")
        self.assertEqual([answer["problem"]["pass"] for answer in answers], ["forward", "backward_data"])
        x, w, y = 2 * 4 * 9 * 9, 6 * 2 * 3 * 3, 2 * 6 * 7 * 7
        self.assertEqual([answer["tensor_bytes"] for answer in answers], [x + w + 2 * y, 2 * x + w + y])
        self.assertIn("8-bit", answers[0]["algorithms"][-1]["reason"])

    def test_bench_checks_each_algorithm(self):
        for kind in ("int8", "uint8", "fp8"):
            results = self.answer(f"bench {SMALL} --type {kind}")["algorithms"]
            self.assertEqual([result["status"] for result in results], ["ok"] * 3 + ["not_supported"])


class Check(Case):
    def test_writes_a_new_report_that_refit_reads(self):
        for _ in range(2):
            result = run("check --device host --minutes 0.001", cwd=self.folder)
            self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        reports = sorted(self.folder.iterdir())
        self.assertEqual([path.name for path in reports], ["convprim-check-host-2.csv", "convprim-check-host.csv"])
        self.assertEqual({row["status"] for row in self.rows(reports[0])}, {"ok"})
        refit = [sys.executable, Path(__file__).parents[1] / "scripts/refit", "--dry-run", reports[0]]
        self.assertEqual(subprocess.run(refit, capture_output=True, check=False).returncode, 0)


class Benchmark(Case):
    def test_names_a_filter_that_matches_nothing(self):
        self.refused("--family dense,thinn", "--family", "thinn", program="convprim_bench")

    def test_times_every_kernel(self):
        line = "--device host --name lenet_conv2 --batch 1 --pass forward --all-kernels --hopeless 1e9"
        self.assertEqual(run(f"{line} --csv {self.folder}/out.csv", "convprim_bench").returncode, 0)
        rows = self.rows(self.folder / "out.csv")
        self.assertEqual({row["kernel"].split(".")[0] for row in rows if row["status"] == "ok"}, ALGORITHMS)
        self.assertEqual([row["chosen"] for row in rows], ["1"] + ["0"] * (len(rows) - 1))

    def test_judges_the_choice_on_random_problems(self):
        listed = [run(f"--random 30 --seed {seed} --list", "convprim_bench").stdout for seed in (1, 1, 2)]
        self.assertTrue(listed[0] == listed[1] != listed[2] and listed[0].count("\n") == 30)
        result = run(f"--device host --layers {self.file(CLEAN)} --all-kernels", "convprim_bench")
        self.assertRegex(result.stdout, r"over the fastest kernel: \d+\.\d+ .* of 6 rows")

    def test_times_prepared_filters_beside_the_plain_call(self):
        line = f"--device host --layers {self.file(CLEAN)} --prepared --csv {self.folder}/out.csv"
        self.assertEqual(run(line, "convprim_bench").returncode, 0)
        rows = self.rows(self.folder / "out.csv")
        self.assertEqual([row["pass"] for row in rows], ["forward", "backward_data"] * 2)
        self.assertTrue(all(row["status"] == "ok" and row["peer_us"] for row in rows))


class MissingLibraries(Case):
    def test_auto_runs_without_cublas_and_cufft(self):
        info = self.answer("info")
        if not info["gpus"] and "CONVPRIM_REQUIRE_GPU" not in os.environ:
            self.skipTest("there is no GPU")
        for name in [f"lib{name}.so.{version}" for name in ("cublas", "cufft") for version in range(11, 20)]:
            (self.folder / name).touch()  # the loader finds these first, and gives up
        path = f"{self.folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        broken = os.environ | {"LD_LIBRARY_PATH": path, "CONVPRIM_LOG": "stderr"}
        layers = self.file(HEADER + "product,8,1024,1024,1,14x14,1,1,0,1\nwide,8,32,32,1,256x256,51,1,0,1\n")
        result = run(f"--layers {layers} --config f64_nchw --pass forward", "convprim_bench", env=broken)
        self.assertEqual(result.returncode, 0, result.stdout)
        self.assertIn("another kernel runs", result.stderr)
        named = run(f"bench {LAYER} --algorithm im2col", env=broken)
        self.assertEqual(named.returncode, 1)
        self.assertIn("LD_LIBRARY_PATH", named.stdout)


class Info(Case):
    def test_shows_the_build(self):
        answer = self.answer("info")
        self.assertEqual(run("--version").stdout, f"convprim {answer['version']}\n")
        self.assertIn(f"host: {answer['host_threads']} threads", run("info").stdout)


if __name__ == "__main__":
    unittest.main()
