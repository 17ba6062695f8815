import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_torch*.py"]


def pytest_terminal_summary(terminalreporter):
    if collect_ignore_glob:
        terminalreporter.write_line("convprim.torch was not tested, because PyTorch is not installed.")
