from types import SimpleNamespace


def outcomes_of(report):
    """Returns a report's rows as objects with an attribute for each column."""
    return [SimpleNamespace(**row) for row in report.rows()]
