"""Tuning files and the log, through `convprim`. CONVPRIM_BIN names its folder."""

import json
import os
import shlex
import subprocess
import unittest

from test_command import BIN, CLEAN, SMALL, Case, run

# A file of format 1, which every later version must read. Only the library's version is left to fill in.
FORMAT_1 = """{"convprim_tuning": 1, "entries": [
{"card": "host", "library": "VERSION", "threads": 2, "workspace_limit": 1000000,
 "problem": "--input 2x4x9x9 --filter 6x2x3x3 --groups 2 --type f32 --layout nchw --pass forward",
 "kernels": [{"name": "KERNEL", "workspace": 0, "microseconds": 0.125}]}
]}
"""


class TuningCase(Case):
    def setUp(self):
        super().setUp()
        self.path = self.folder / "tuning.json"

    def entries(self):
        return json.loads(self.path.read_text())["entries"]

    def first(self, line):
        return self.answer(line)["algorithms"][0]

    def format_1(self):
        """A file that makes the slowest estimate the winner, and that kernel."""
        kernels = self.answer(f"query {SMALL} --kernels --workspace 1MB")["algorithms"]
        kernel = [result["kernel"] for result in kernels if result["status"] == "ok"][-1]
        return FORMAT_1.replace("VERSION", self.answer("info")["version"]).replace("KERNEL", kernel), kernel


class Tune(TuningCase):
    def test_writes_what_later_runs_choose(self):
        found = self.answer(f"tune {SMALL} --output {self.path}")
        best = self.first(f"query {SMALL} --tuning {self.path}")
        self.assertEqual((best["kernel"], best["tuned"]), (found["kernel"], True))
        self.assertAlmostEqual(best["estimate_us"], found["us"])
        self.assertIn("(tuned)", run(f"query {SMALL}", env=os.environ | {"CONVPRIM_TUNING": str(self.path)}).stdout)
        for other in ["", f"--tuning {self.path} --pad 1", f"--tuning {self.path} --type f16"]:
            self.assertFalse(self.first(f"query {SMALL} {other}")["tuned"])

    def test_adds_to_a_file_and_keeps_other_cards(self):
        self.path.write_text(self.format_1()[0].replace('"host"', '"another card"'))
        self.path.chmod(0o640)
        link = self.folder / "link.json"
        link.symlink_to(self.path)
        for _ in range(2):
            self.answer(f"tune {self.file(CLEAN)} --device host --pass all -o {link}")
        self.assertEqual([entry["card"] for entry in self.entries()], ["another card"] + ["host"] * 6)
        self.assertEqual((link.is_symlink(), self.path.stat().st_mode & 0o777), (True, 0o640))
        self.assertEqual({path.name for path in self.folder.iterdir()}, {"tuning.json", "link.json", "layers.csv"})

    def test_several_processes_share_a_file(self):
        lines = [shlex.split(f"tune {SMALL} --pad {pad} -o {self.path}") for pad in range(6)]
        processes = [subprocess.Popen([BIN / "convprim", *line], stdout=subprocess.DEVNULL) for line in lines]
        self.assertEqual([process.wait(60) for process in processes], [0] * 6)
        self.assertEqual(len(self.entries()), 6)

    def test_says_what_it_could_not_time(self):
        huge = "--input 4096x4096x512x512 --filter 4096x4096x3x3 --device host"
        self.assertIsNone(self.answer(f"tune {huge} -o {self.path}", status=1)["best"])
        self.assertEqual(self.entries(), [])

    def test_names_each_mistake(self):
        self.refused(f"tune {SMALL}", "--output")
        self.refused(f"tune {SMALL} -o {self.folder}/absent/tuning.json", "--output", "cannot be written")
        self.refused(f"tune {SMALL} -o {self.folder}", "not a regular file")
        self.refused(f"tune --input 1x1x8 --filter 1x1x3 --device h100 -o {self.path}", "--device")
        self.refused(f"query {SMALL} --tuning {self.path}", "--tuning", "cannot be read")


class Files(TuningCase):
    def test_reads_format_1_as_editors_save_it(self):
        text, kernel = self.format_1()
        indented = json.dumps(json.loads(text) | {"note": "mine"}, indent=4, sort_keys=True)
        for saved in [text, "\ufeff" + text.replace("\n", "\r\n"), indented, text.replace(": 2,", ": 2.0,")]:
            self.path.write_bytes(saved.encode())
            best = self.first(f"query {SMALL} --threads 2 --workspace 1MB --tuning {self.path}")
            self.assertEqual((best["kernel"], best["estimate_us"]), (kernel, 0.125))

    def test_ignores_a_stale_entry_with_a_remark(self):
        text, kernel = self.format_1()
        for stale, remark in [
            (text.replace('"library": "', '"library": "9'), "stale entry"),
            (text.replace(kernel, "direct.gone"), "direct.gone is ignored"),
        ]:
            self.path.write_text(stale)
            result = run(f"query {SMALL} --tuning {self.path}", env=os.environ | {"CONVPRIM_LOG": "1"})
            self.assertEqual(result.returncode, 0)
            self.assertIn(remark, result.stderr)
            self.assertNotIn("(tuned)", result.stdout)

    def test_refuses_a_bad_file_and_leaves_it_alone(self):
        text = self.format_1()[0]
        for bad, words in [
            (text[:-20].encode(), "damaged"),
            (b"", "damaged"),
            (text.encode("utf-16"), "UTF-8"),
            (CLEAN.encode(), "not JSON"),
            (b'{"name": "my project"}', "not a tuning file"),
            (text.replace('tuning": 1', 'tuning": 2').encode(), "newer format 2"),
            (text.replace("0.125", "-1").encode(), 'entry 1 needs "microseconds"'),
            (text.replace('"card"', '"cart"').encode(), 'entry 1 needs "card"'),
            (text.replace("--pass forward", "--pass Forward ").encode(), 'entry 1 needs "problem"'),
            (b"[" * 10**6, "damaged"),
            (text.encode().ljust(2**24 + 1), "16 MB"),
        ]:
            self.path.write_bytes(bad)
            self.refused(f"query {SMALL} --tuning {self.path}", "tuning.json", words)
            self.refused(f"tune {SMALL} -o {self.path}", "tuning.json", words)
            self.assertEqual(self.path.read_bytes(), bad)
        result = run(f"query {SMALL}", env=os.environ | {"CONVPRIM_TUNING": str(self.path)})
        self.assertEqual(result.returncode, 2)
        self.assertIn("CONVPRIM_TUNING", result.stderr)


class Log(Case):
    def test_a_line_replays_in_query(self):
        log = self.folder / "log"
        for words in [
            "--pad 1:3 --stride 2x1 --flip --type bf16 --layout nhwc --pass dgrad",
            "--dilation 2 --math strict --pass wgrad",
        ]:
            log.unlink(missing_ok=True)
            line = f"bench {SMALL} {words} --algorithm auto --json"
            ran = json.loads(run(line, env=os.environ | {"CONVPRIM_LOG": str(log)}).stdout)
            logged = log.read_text().splitlines()[0]
            replayed = json.loads(run(f"query --json {logged}").stdout)
            self.assertEqual(replayed["problem"], ran["problem"])
            self.assertIn(f"# convprim: {replayed['algorithms'][0]['kernel']}", logged)


if __name__ == "__main__":
    unittest.main()
