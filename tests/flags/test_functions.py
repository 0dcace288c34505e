import enum
import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Literal, Optional

import pytest
from hypothesis import given
from hypothesis import strategies as st

import monitrain as mt
from monitrain.flags.functions import parameters_of
from monitrain.flags.values import as_text, parser_for


class Cell(enum.Enum):
    LSTM = "long"
    GRU = "gated"


def build(
    rate: float,
    norm: bool = False,
    clip: Optional[float] = None,  # noqa: UP045
    depth: "int | None" = 2,
    act: "Literal['relu', 'tanh']" = "relu",
    cell: Cell = Cell.LSTM,
    sizes: tuple[int, ...] = (8,),
    kernel: tuple[int, int] = (3, 3),
    scales: Sequence[float] = (),
    where: pathlib.Path | None = None,
    width: "NotImported" = 4,  # noqa: F821
    heads: int | str = "auto",
    blocks=((1, 2),),
    names=["a"],  # noqa: B006
    dropout=0,
    anything=None,
    init: Callable = print,
):
    """Builds.

    Args:
        rate: The step
            size.
    """


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("rate", "1", 1.0),
        ("norm", "Yes", True),
        ("clip", "None", None),
        ("clip", "2", 2.0),
        ("depth", "1_000", 1000),
        ("act", "TANH", "tanh"),
        ("cell", "gru", Cell.GRU),
        ("cell", "gated", Cell.GRU),
        ("sizes", "(64, 32)", (64, 32)),
        ("sizes", "", ()),
        ("kernel", "5,5", (5, 5)),
        ("scales", "[1,.5]", (1.0, 0.5)),
        ("where", "a", pathlib.Path("a")),
        ("width", "5", 5),
        ("heads", "4", 4),
        ("heads", "all", "all"),
        ("blocks", "(1,2),(3,4)", ((1, 2), (3, 4))),
        ("names", "x,y", ["x", "y"]),
        ("dropout", "0.5", 0.5),
        ("anything", "1e-3", 1e-3),
        ("anything", "adam", "adam"),
    ],
)
def test_text_becomes_the_parameters_type(name, text, value):
    parsed = parameters_of(build)[name].parser.parse(text)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "text"),
    [("act", "gelu"), ("kernel", "3"), ("depth", "1.5"), ("depth", "1e999999"), ("depth", "inf")],
)
def test_other_text_is_refused_with_what_it_takes(name, text):
    with pytest.raises(ValueError, match=r"it takes (relu\|tanh|INTEGER)"):
        parameters_of(build)[name].parser.parse(text)


def test_a_function_cannot_be_typed():
    assert parameters_of(build)["init"].parser is None


@pytest.mark.parametrize(
    "wrap", [functools.partial, lambda f: mt.Model.from_keras(f, loss="mse", optimizer="sgd")]
)
def test_types_and_help_are_found_through_wrappers(wrap):
    found = parameters_of(wrap(build))
    assert found["act"].parser.label == "relu|tanh"
    assert found["rate"].help == "The step size."


@given(st.data())
def test_a_value_survives_being_written_and_read(data):
    kind = data.draw(st.sampled_from([bool, int | None, tuple[int, ...], list[bool], Cell]))
    value = data.draw(st.from_type(kind))
    assert parser_for(kind).parse(as_text(value)) == value
