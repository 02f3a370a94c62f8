"""`apex.pyprof`."""

import csv
import types

import pytest
import torch
from support import DEVICE, randn

from apex import pyprof
from apex.pyprof import parse, prof


def test_a_trace_becomes_a_table_that_ties_backward_to_forward(tmp_path, capsys):
    x, library = (
        randn(4, 8, grad=True),
        types.SimpleNamespace(__name__="library", wave=lambda x, times: x.sin() * times),
    )
    pyprof.nvtx.wrap(library, "wave")
    marker = pyprof.nvtx.init()
    try:
        with torch.profiler.profile() as profile:
            library.wave(torch.mm(x, x.t()), times=2).sum().backward()
            torch.get_device_module(DEVICE).synchronize()
    finally:
        marker.__exit__(None, None, None)
        pyprof.nvtx.init.cache_clear()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    parse.main([str(tmp_path / "trace.json")])
    (tmp_path / "kernels").write_text(capsys.readouterr().out)
    prof.main([str(tmp_path / "kernels"), "--csv", "-c", "dir,mod,op,params,sil,trace"])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    calls = {(row["dir"], row["op"], row["params"]) for row in rows if __file__ in row["trace"] and int(row["sil"])}
    for direction in ("fprop", "bprop"):
        assert {
            (direction, "mm", "float32[4, 8], float32[8, 4]"),
            (direction, "wave", "float32[4, 4], times=2"),
        } <= calls
    prof.main([str(tmp_path / "kernels"), "-w", "60"])
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 60


def test_a_kernel_is_found_through_its_launch():
    host = {"pid": 1, "tid": 1}
    events = [
        {"cat": "cpu_op", "name": "aten::mm", "ts": 0, "dur": 9, "args": {}, **host},
        {"cat": "cuda_driver", "name": "cuLaunchKernel", "ts": 1, "dur": 2, "args": {"correlation": 7}, **host},
        {"cat": "kernel", "name": "void gemm<1>(int)", "ts": 50, "dur": 1.5, "args": {"correlation": 7, "stream": 3}},
    ]
    (record,) = parse.records(events)
    assert [record[key] for key in ("kShortName", "op", "kDuration", "stream")] == ["gemm", "aten::mm", 1500, 3]


@pytest.mark.parametrize("main", [parse.main, prof.main])
def test_a_database_of_nvprofs_is_refused(main, tmp_path, capsys):
    (tmp_path / "net.sql").write_bytes(b"SQLite format 3\0\xff")
    with pytest.raises(SystemExit):
        main([str(tmp_path / "net.sql")])
    assert "net.sql must" in capsys.readouterr().err
