from tests import processes


def test_the_benchmarks_import_no_image_or_plotting_library():
    code = (
        "import sys, abnkit.cli.arguments, abnkit.cli.output\n"
        "from abnkit.lab.bench import card, gpu, scatter, self_check, steps, sync\n"
        "print([name for name in ('PIL', 'matplotlib', 'sklearn') if name in sys.modules])"
    )
    assert processes.run(code)[0] == "[]"
