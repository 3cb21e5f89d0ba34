from polars.testing import assert_frame_equal


def assert_equal_visits(actual, expected, ignore=()):
    """Compare the visits of two runs exactly, except for `revision`, which is the time of the run, and `ignore`."""
    assert expected.height > 0, "there are no visits to compare"
    assert_frame_equal(actual.drop("revision", *ignore), expected.drop("revision", *ignore), check_exact=True)
