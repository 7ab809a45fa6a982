from tests import processes


def test_the_benchmarks_import_no_image_or_plotting_library():
    code = (
        "import sys, abnkit.cli.arguments, abnkit.cli.output\n"
        "from abnkit.lab.bench import parts, self_check\n"
        "print([*{'PIL', 'matplotlib', 'sklearn', 'pydantic'} & {*sys.modules}])"
    )
    assert processes.run(code)[0] == "[]"
