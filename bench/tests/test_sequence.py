import os
import sys
from types import SimpleNamespace

import pytest

import sequence
from sequence import Command


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_benchmarks_share_a_process_until_one_fails(monkeypatch, tmp_path, capsys):
    benchmarks = {
        "note": lambda argv: (tmp_path / argv[0]).write_text(str(os.getpid())),
        "helps": lambda _: sys.exit(0),
        "exits": lambda _: sys.exit("error: a wrong result"),
        "crashes": lambda _: os._exit(1),
    }
    for name, main in benchmarks.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(main=main))

    lines = ["note a", "helps", "note b", "exits", "note c", "crashes", "note d"]
    with pytest.raises(SystemExit, match=r"failed: exits, crashes$"):
        sequence.run([Command(name, options) for name, *options in map(str.split, lines)])
    a, b, c, d = ((tmp_path / name).read_text() for name in "abcd")
    assert a == b != c != d
    assert "a wrong result" in capsys.readouterr().err
