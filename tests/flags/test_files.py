import pytest
from absl import flags
from hypothesis import given
from hypothesis import strategies as st

import monitrain as mt
from monitrain.flags.files import expand
from monitrain.flags.parsing import split

CLEAN = ["--hidden=32", "--run_dir=C:\\my runs\\a#1", "--noshuffle"]


def defined():
    values = flags.FlagValues()
    flags.DEFINE_integer("hidden", 1, "", flag_values=values)
    flags.DEFINE_string("run_dir", "", "", values)
    flags.DEFINE_bool("shuffle", True, "", values)
    return values


def read(*arguments):
    values = defined()
    return split(expand(arguments), {name: values[name] for name in values})


@pytest.mark.parametrize(
    "text",
    [
        "--hidden=32\n--run_dir=C:\\my runs\\a#1\n--noshuffle",
        "\ufeff--hidden=32\r\n--run_dir=C:\\my runs\\a#1\r\n--noshuffle\r\n",
        "# it's mine\r\r  --hidden=32  \r// note\r--run_dir=C:\\my runs\\a#1\t\r--noshuffle # why",
        "--hidden=32  # wide\n--run_dir=C:\\my runs\\a#1\n--noshuffle",
        "--hidden=32 # wide\n--run_dir='C:\\my runs\\a#1' # here\n--noshuffle",
        "--hidden 32  # wide\n--run_dir 'C:\\my runs\\a#1'\n-noshuffle",
        'hidden = 32\nrun_dir: "C:\\my runs\\a#1"  # quoted\nnoshuffle',
        '--hidden 32 --run_dir="C:\\my runs\\a#1" \\\n  --noshuffle \\',
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_flags(tmp_path, text):
    (tmp_path / "f").write_bytes(text.encode())
    assert read("a", "--flagfile", str(tmp_path / "f"), "b") == read("a", *CLEAN, "b")


@given(st.lists(st.sampled_from(["#", " ", "'", '"', "--x", "\\", "=", "é", "1"])).map("".join))
def test_a_file_that_absl_wrote_means_what_it_means_to_absl(tmp_path_factory, text):
    path = str(tmp_path_factory.mktemp("flags") / "f")
    written, by_absl = defined(), defined()
    written["run_dir"].value = text
    written.append_flags_into_file(path)
    by_absl(["", f"--flagfile={path}"])
    assert read(f"--flagfile={path}")[0]["run_dir"] == [by_absl.run_dir]


def test_text_with_two_readings_is_refused_in_a_file_that_a_person_wrote(tmp_path):
    (tmp_path / "f").write_text("# mine\n--hidden=3\n--run_dir=try #2")
    with pytest.raises(mt.UsageError, match=r'Line 3.*run_dir = "the value"'):
        read(f"--flagfile={tmp_path / 'f'}")


def test_flags_may_be_spelt_as_other_programs_spell_them():
    clean = read("--run_dir=a", "--noshuffle")
    assert (
        read("--Run-Dir", "a", "--no-shuffle") == read("-run_dir=a", "--shuffle", "false") == clean
    )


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
        (b"--a '1", "line 1.*quotes"),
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
