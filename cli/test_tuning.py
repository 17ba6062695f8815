"""Tuning files, through `convprim`. CONVPRIM_BIN names its folder."""

import json
import os
import resource
import shlex
import subprocess
import unittest
from pathlib import Path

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

    def test_tells_8_bit_problems_apart(self):
        problem = f"{SMALL} --type int8 --zero-point -3 --output-type f32 --pass backward_data"
        self.answer(f"tune {problem} --output {self.path}")
        self.assertTrue(self.first(f"query {problem} --tuning {self.path}")["tuned"])
        for old, new in [("-3", "0"), ("f32", "int8")]:
            self.assertFalse(self.first(f"query {problem.replace(old, new)} --tuning {self.path}")["tuned"])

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

    def test_has_the_manners_of_the_file_system(self):
        self.path.touch()
        self.assertFalse(self.first(f"query {SMALL} --tuning {self.path}")["tuned"])
        self.answer(f"tune {SMALL} -o {self.path}")
        self.path.chmod(0o444)
        saved = self.path.read_bytes()
        self.refused(f"tune {SMALL} --pad 1 -o {self.path}", "read-only")
        self.path.chmod(0o644)
        self.refused(f"bench {SMALL} --tuning {self.path} --csv {self.path}", "--csv", "tuning file")
        named = os.environ | {"CONVPRIM_TUNING": str(self.path)}
        self.assertEqual(run(f"bench {SMALL} --csv {self.path}", env=named).returncode, 2)

        def kill_at_the_first_write():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

        self.assertNotEqual(run(f"tune {SMALL} -o {self.path}", preexec_fn=kill_at_the_first_write).returncode, 0)
        self.assertEqual((self.path.read_bytes(), list(self.folder.iterdir())), (saved, [self.path]))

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

    def choice(self, contents, words="--workspace 1MB"):
        self.path.write_text(contents if isinstance(contents, str) else json.dumps(contents))
        best = self.first(f"query {SMALL} --threads 2 --tuning {self.path} {words}")
        return best["kernel"], best["tuned"]

    def test_an_entry_serves_whatever_version_wrote_it(self):
        text, kernel = self.format_1()
        contents = json.loads(text)
        entry = contents["entries"][0]
        for version in ["0.0.1", "9.0.0"]:
            self.assertEqual(self.choice(contents | {"entries": [entry | {"library": version}]}), (kernel, True))
        older = entry | {"library": "0.0.9", "kernels": []}
        later = entry | {"library": "9.0.0", "problem": entry["problem"] + ", a part to come", "kernels": []}
        self.assertEqual(
            self.choice(contents | {"entries": [entry | {"library": "0.0.10"}, older, later]}), (kernel, True)
        )

    def test_a_variant_that_is_gone_leaves_its_place_to_its_solver(self):
        text, kernel = self.format_1()
        solver = kernel.split("/")[0]
        chosen, tuned = self.choice(text.replace(kernel, f"{solver}/gone"))
        self.assertEqual((chosen.split("/")[0], tuned), (solver, True))
        self.assertFalse(self.choice(text.replace(kernel, "direct.gone"))[1])
        result = run(f"query {SMALL} --tuning {self.path}", env=os.environ | {"CONVPRIM_LOG": "1"})
        self.assertIn("direct.gone is ignored", result.stderr)

    def test_reads_an_edited_problem_as_the_command_does(self):
        text, kernel = self.format_1()
        for old, new, words in [
            ("f32", "FP32", ""),
            ('"host"', '" Host"', ""),
            (" --type f32 --layout nchw --pass forward", "", ""),
            ("--input 2x4x9x9", " --input=[2, 4, 9, 9] ", ""),
            ("--groups 2", "--pad 3 --groups 2", "--pad 3x3"),
            ("--groups 2", "--groups 2  --padding same", "--pad 1"),
            ("forward", "dgrad --device host # convprim: direct.host", "--pass backward_data"),
        ]:
            self.assertEqual(self.choice(text.replace(old, new), f"--workspace 1MB {words}"), (kernel, True), new)

    def test_an_export_keeps_the_keys_of_the_owner(self):
        found = self.answer(f"tune {SMALL} -o {self.path}")
        contents = json.loads(self.path.read_text()) | {"comment": ["caf\u00e9", {"by": 1}]}
        entry = contents["entries"][0]
        entry |= {"layer": "stem", "problem": entry["problem"].replace("f32", "float"), "workspace_limit": 5}
        for kernel in entry["kernels"]:
            kernel["note"] = "mine"
        self.path.write_text(json.dumps(contents))
        self.answer(f"tune {SMALL} -o {self.path}")
        (entry,) = self.entries()
        self.assertEqual(json.loads(self.path.read_text())["comment"], contents["comment"])
        self.assertEqual((entry["layer"], entry.get("workspace_limit")), ("stem", None))
        notes = {kernel["name"]: kernel.get("note") for kernel in entry["kernels"]}
        self.assertEqual(notes[found["untimed_kernel"]], "mine")

    def test_never_displaces_a_kernel_that_it_does_not_know_to_be_slower(self):
        problem = "--input 1x1x20000 --filter 1x1x2047"  # the model's choice is FFT, which needs a workspace

        def first(limit, kernels, words):
            entry = {"card": "host", "library": "0.1.0", "problem": problem, "workspace_limit": limit}
            entry["kernels"] = [{"name": name, "workspace": size, "microseconds": us} for name, size, us in kernels]
            self.path.write_text(json.dumps({"convprim_tuning": 1, "entries": [entry]}))
            return self.first(f"query {problem} --device host --threads 1 --tuning {self.path} {words}")["kernel"]

        ranking = self.answer(f"query {problem} --device host --kernels")["algorithms"]
        untimed = ranking[0]
        self.assertGreater(untimed["workspace_bytes"], 0)
        plain = next(result["kernel"] for result in ranking if result["workspace_bytes"] == 0)
        self.assertEqual(first(0, [(plain, 0, 1.0)], ""), untimed["kernel"])
        self.assertEqual(first(0, [(plain, 0, 1e9)], "--workspace 0"), plain)
        # A faster relative of the model's choice does not fit, so the choice may well beat the winner that does.
        hidden = [(plain, 0, 2e9), (untimed["kernel"], 2**40, 1e9)]
        self.assertEqual(first(None, hidden, "--workspace 1GB"), untimed["kernel"])

    def test_an_estimate_never_beats_a_time(self):
        problem = "--input 2x64x14x14 --filter 64x64x3x3 --pad 1 --device host"
        self.answer(f"tune {problem} --workspace 0 -o {self.path}")
        contents = json.loads(self.path.read_text())
        for kernel in contents["entries"][0]["kernels"]:
            kernel["microseconds"] *= 1000  # as on a machine that is far slower than the model
        self.path.write_text(json.dumps(contents))
        best = self.first(f"query {problem} --tuning {self.path}")
        self.assertTrue(best["tuned"] or best["kernel"] == self.first(f"query {problem}")["kernel"], best)

    def test_refuses_a_bad_file_and_leaves_it_alone(self):
        text = self.format_1()[0]
        for bad, words in [
            (text[:-20].encode(), "damaged"),
            (text.encode("utf-16"), "UTF-8"),
            (CLEAN.encode(), "not JSON"),
            (b'{"name": "my project"}', "not a tuning file"),
            (text.replace('tuning": 1', 'tuning": 2').encode(), "newer format 2"),
            (text.replace("0.125", "-1").encode(), 'entry 1 needs "microseconds"'),
            (text.replace('"card"', '"cart"').encode(), 'entry 1 needs "card"'),
            (text.replace("--pass forward", "--pass sideways").encode(), "entry 1, --pass: 'sideways'"),
            (text.replace("--groups", "--group").encode(), "'--group 2' is not part"),
            (text.replace("--groups 2", "").encode(), "channels"),
            (text.replace('"card"', '"deep": ' + "[" * 10**5 + "]" * 10**5 + ', "card"').encode(), "nests"),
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


class Stored(TuningCase):
    """The files in stored/ were written by earlier releases, and are never changed. Where a name says "estimates", the
    release wrote it for a described card, with its kernels' estimates in place of measured times."""

    def test_every_entry_serves_and_survives_an_export(self):
        devices = {"host": "host"} | ({"NVIDIA H100 80GB HBM3": "h100"} if self.answer("info")["cuda"] else {})
        files = sorted(Path(__file__).with_name("stored").glob("*.json"))
        self.assertTrue(files)
        for stored in files:
            self.path.write_bytes(stored.read_bytes())
            entries = self.entries()
            for entry in (entry for entry in entries if entry["card"] in devices):
                line = f"query {entry['problem']} --device {devices[entry['card']]} --tuning {stored}"
                line += f" --workspace {entry.get('workspace_limit', 'unlimited')} --threads {entry.get('threads', 1)}"
                best, winner = self.first(line), min(entry["kernels"], key=lambda kernel: kernel["microseconds"])
                self.assertEqual((best["tuned"], best["estimate_us"]), (True, winner["microseconds"]), line)
                self.assertEqual(best["kernel"].split("/")[0], winner["name"].split("/")[0], line)
            self.answer(f"tune {SMALL} -o {self.path}")
            self.assertEqual([entry for entry in self.entries() if entry in entries], entries)


if __name__ == "__main__":
    unittest.main()
