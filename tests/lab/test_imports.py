from tests import processes


def test_the_command_and_the_benchmarks_import_no_study_and_no_optional_library():
    code = (
        "import contextlib, sys, abnkit.cli\n"
        "with contextlib.suppress(SystemExit): abnkit.cli.main(['--version'])\n"
        "from abnkit.lab.bench import parts\n"
        "heavy = {'PIL', 'matplotlib', 'sklearn', 'pydantic'}\n"
        "print([name for name in sys.modules if '.studies.' in name or name in heavy])"
    )
    assert processes.run(code)[0].endswith("\n[]")
