from hcl_bench.search.space import Space
from hcl_bench.settings.points import Point


def test_log_scale_axis_repeats_its_ratios_within_allowed_range():
    space = Space({"lam": (0.1, 0.3, 1.0)}, ("lam",), is_valid=lambda point: point["lam"] < 20)
    values = [[p["lam"] for p in space.get_neighbors(Point(lam=lam))] for lam in (0.03, 1.0, 10.0)]
    assert values == [[0.01, 0.1], [0.3, 3], [3]]
