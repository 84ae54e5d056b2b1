"""`megalite doctor` reports each rank's software and finds stragglers."""

import re

import pytest

from megalite.cluster.doctor import format_doctor_report
from tests.support.cluster import (
    run_forked,
    torchrun_environments,
)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_doctor_reports_and_times_each_rank(tmp_path, ranks):
    argv = ["doctor", "--no-compile", "--use-flash-attn", "--matmul-size", "64", "--message-megabytes", "0.1"]
    statuses, log = run_forked(argv, torchrun_environments(ranks), tmp_path / "log")
    assert statuses == [0] * ranks, log
    assert re.search(r"torch +2\.(.|\n)*backend +gloo(.|\n)*norms uncompiled.*\nnotices +flash-attn needs", log)
    assert len(re.findall(r"^ +\d  \S+( +\d+\.\d+){6}$", log, re.MULTILINE)) == (ranks if ranks > 1 else 0)


def test_the_doctor_singles_out_a_slow_rank_a_slow_link_and_an_odd_node():
    ranks = [
        {
            "host": f"n{rank // 4}",
            "info": {"torch": "2.12"},
            "speeds": {"matmul": 250, "send": 20 if rank % 4 == 3 else 200},
        }
        for rank in range(12)
    ]
    ranks[5]["speeds"]["matmul"], ranks[7]["speeds"]["send"], ranks[8]["info"]["torch"] = 100, 2, "2.11"
    assert [line for line in format_doctor_report(ranks) if line.startswith(("slow", "  but"))] == [
        "  but on n2: 2.11",
        "slow: rank 5 on n1 has 40% of the median speed in matmul",
        "slow: rank 7 on n1 has 10% of the median speed in send",
    ]
