import pytest

import monitrain as mt
from monitrain.flags.files import expand

CLEAN = ["--hidden=32", "--run_dir=C:\\my runs\\a#1", "--noshuffle"]


@pytest.mark.parametrize(
    "text",
    [
        "--hidden=32\n--run_dir=C:\\my runs\\a#1\n--noshuffle",
        "\ufeff--hidden=32\r\n--run_dir=C:\\my runs\\a#1\r\n--noshuffle\r\n",
        "# it's mine\r\r  --hidden=32  \r// note\r--run_dir=C:\\my runs\\a#1\t\r--noshuffle # why",
        "--hidden 32  # wide\n--run_dir 'C:\\my runs\\a#1'\n-noshuffle",
        'hidden = 32\nrun_dir: "C:\\my runs\\a#1"  # quoted\nnoshuffle',
        '--hidden 32 --run_dir="C:\\my runs\\a#1" \\\n  --noshuffle \\',
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_flags(tmp_path, text):
    (tmp_path / "f").write_bytes(text.encode())
    assert expand(["a", "--flagfile", str(tmp_path / "f"), "b"]) == ["a", *CLEAN, "b"]


def test_files_nest_beside_each_other_and_may_repeat(tmp_path):
    (tmp_path / "base").write_text("--seed=1")
    (tmp_path / "top").write_text("--flagfile=base\n--seed=2\nflagfile = base")
    assert expand([f"--flagfile={tmp_path / 'top'}"]) == ["--seed=1", "--seed=2", "--seed=1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"--flagfile=f", "includes itself"),
        (b"--flagfile=absent", "absent.*No such file"),
        (b"--a=1\n[train]", "line 2.*--name=value"),
        (b"--a='1", "line 1.*quotes"),
        ("--a=1".encode("utf-16"), "Save it as UTF-8"),
        (b"#" * 2_000_000, "longer than"),
        (b"--flagfile=empty\n" * 300, "more than 200"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "empty").touch()
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(mt.UsageError, match=message):
        expand([f"--flagfile={tmp_path / 'f'}"])
