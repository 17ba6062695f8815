"""From a program's log to a tuned run. CONVPRIM_BIN names the command's folder."""

import json
import os
import shlex
import signal
import subprocess
import unittest

from test_command import BIN, HEADER, SMALL, Case, run

ODD = "--input 2x4x9x9 --filter 6x4x3x3 --type f32 --layout nhwc --pass forward"
ODD_LINE = f"{ODD} --workspace 0 --device host # convprim: direct.host, w strides 36x9x3x1\n"
FLOAT_DW = "--input 2x4x9 --filter 6x4x3 --type bf16 --layout nchw --pass backward_filter"
LARGE_LINE = "--input 2x16x20x20 --filter 16x16x3x3 --pad 1x1 --device host # convprim: direct.host\n"


class Logs(Case):
    def log(self, text):
        path = self.folder / "model.log"
        path.write_bytes(text.encode(errors="surrogateescape"))
        return path

    def test_a_line_replays_in_query(self):
        log = self.folder / "log"
        for words in [
            "--pad 1:3 --stride 2x1 --flip --type bf16 --layout nhwc --pass dgrad",
            "--dilation 2 --math strict --pass wgrad",
        ]:
            log.unlink(missing_ok=True)
            line = f"bench {SMALL} {words} --algorithm auto --json"
            ran = json.loads(run(line, env=os.environ | {"CONVPRIM_LOG": str(log)}).stdout)
            logged = log.read_text().splitlines()
            replayed = json.loads(run(f"query --json {logged[0]}").stdout)
            self.assertEqual(replayed["problem"], ran["problem"])
            self.assertIn(f"# convprim: {replayed['algorithms'][0]['kernel']}", logged[0])
            whole = [(answer["problem"], answer["calls"]) for answer in self.answer(f"query {log}")]
            self.assertEqual(whole, [(ran["problem"], len(logged))])

    def test_tunes_each_problem_once_the_most_costly_first(self):
        log = self.log(ODD_LINE * 2 + LARGE_LINE + f"{FLOAT_DW} --device host # convprim: direct.host, float dw\n")
        answers = self.answer(f"tune {log}")
        self.assertEqual([(answer["problem"]["input"][1], answer["calls"]) for answer in answers[:1]], [(16, 1)])
        self.assertEqual(sorted(answer["calls"] for answer in answers), [1, 1, 2])
        self.assertTrue(all(0 < answer["us"] <= answer["untimed_us"] for answer in answers))
        tuning = self.folder / "model.tuning.json"
        problems = {entry["problem"] for entry in json.loads(tuning.read_text())["entries"]}
        self.assertLess({f"{ODD}, w strides 36x9x3x1", f"{FLOAT_DW}, float dw"}, problems)
        for answer in self.answer(f"query {log} --tuning {tuning} --workspace unlimited"):
            self.assertTrue(answer["algorithms"][0]["tuned"])
        self.assertRegex(run(f"tune {log}").stdout, r"3 of 3 tuned.*\ntotal: [\d.]+ .s before, [\d.]+ .s after")
        often = self.answer(f"query {self.log(LARGE_LINE + ODD_LINE * 150000)}")  # more than a layer list's 16 MB
        self.assertEqual([answer["calls"] for answer in often], [150000, 1])

    def test_reads_a_log_among_other_output(self):
        expected = self.answer(f"query {self.log(ODD_LINE + LARGE_LINE)}")
        for text in [
            "\ufeff" + (ODD_LINE + LARGE_LINE).replace("\n", "\r\n"),
            (ODD_LINE + LARGE_LINE).replace("\n", "\r"),
            f"train.py --input data\n# convprim: a remark\n[rank0]: {ODD_LINE}caf\udce9 50%|\r{LARGE_LINE.strip()}",
            ODD_LINE.replace("host,", "host, with parts of 2x2, to come,") + LARGE_LINE.replace(" #", " --new 3 #"),
            ODD_LINE + LARGE_LINE + LARGE_LINE.replace("2x16", "0x16"),
        ]:
            self.assertEqual(self.answer(f"query {self.log(text)}"), expected, text)

    def test_options_replace_what_the_lines_say(self):
        answers = self.answer(f"query {self.log(ODD_LINE + LARGE_LINE)} --pass all --type f64")
        self.assertEqual([answer["problem"]["type"] for answer in answers], ["f64"] * 6)

    def test_takes_the_calls_on_one_device(self):
        log = self.log(ODD_LINE + LARGE_LINE.replace(" --device host", ""))
        result = run(f"query {log} --device host --json")
        self.assertEqual([answer["problem"]["input"] for answer in json.loads(result.stdout)], [[2, 4, 9, 9]])
        self.assertIn("left out", result.stderr)

    def test_bench_leaves_the_log_as_it_was(self):
        log = self.log(ODD_LINE * 3)
        result = run(f"bench {log} --algorithm auto", env=os.environ | {"CONVPRIM_LOG": str(log)})
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("3 calls", result.stdout)
        self.refused(f"bench {self.log(LARGE_LINE)} --csv {log}", "--csv")
        self.refused(f"tune {log} -o {log}", "--output")
        self.assertEqual(log.read_text(), LARGE_LINE)

    def test_names_the_line_of_a_mistake(self):
        self.refused(f"tune {self.log(ODD_LINE + LARGE_LINE.replace('16x16', '16x15'))}", "line 2", "channels")
        self.refused(f"tune {self.log('# convprim: only a remark')}", "model.log", "no convolution")

    def test_an_interrupt_keeps_what_was_found(self):
        layers = self.file(HEADER + "".join(f"a,1,2,2,1,{size},3,1,0,1\n" for size in range(3, 10003)))
        tuning = self.folder / "tuning.json"
        line = [BIN / "convprim", *shlex.split(f"tune {layers} --device host -o {tuning}")]
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
            printed = process.stdout.readline()
            process.send_signal(signal.SIGTERM)
            printed += process.stdout.read()
        self.assertEqual(process.returncode, -signal.SIGTERM)
        found = len(json.loads(tuning.read_text())["entries"])
        self.assertTrue(0 < found == printed.count(" takes ") < 10000, found)
        self.assertEqual({path.name for path in self.folder.iterdir()}, {"tuning.json", "layers.csv"})


if __name__ == "__main__":
    unittest.main()
