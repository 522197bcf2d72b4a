from support import make_result

from hcl_bench.search.model_selection import select_reported_point


def test_sweep_selects_point_by_validation_accuracy():
    results = [
        make_result("hcl", 0, val=60, test=10, lr=0.1),
        make_result("hcl", 0, val=50, test=99, lr=0.2),
    ]
    assert select_reported_point(results) == {"lr": 0.1, "lam": 1}
    longer_study = [*results, make_result("hcl", 1, val=50, lr=0.2)]
    # A point with fewer seeds is excluded, whatever its score.
    assert select_reported_point(longer_study) == {"lr": 0.2, "lam": 1}
    search = [make_result("hcl", 9, val=100 * lr, lr=lr, stage="search") for lr in (0.1, 0.2)]
    assert select_reported_point(results + search) == {"lr": 0.2, "lam": 1}
    with_divergence = [
        make_result("hcl", 1, lr=0.1, status="diverged"),
        make_result("hcl", 1, lr=0.2),
    ]
    assert select_reported_point(results + with_divergence) == {"lr": 0.2, "lam": 1}
