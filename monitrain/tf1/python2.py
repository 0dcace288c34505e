"""Recognises the errors that Python 2 code gives on Python 3, so as to say that it is Python 2."""

import re
import sys
from collections.abc import Iterator
from types import TracebackType

ADVICE = (
    "This is Python 2 code, which monitrain does not run. Convert it to Python 3 first, "
    "with a tool such as 2to3."
)
_BUILTINS = "basestring cmp execfile long raw_input reduce reload unichr unicode xrange"
_MODULES = (
    "BaseHTTPServer ConfigParser HTMLParser Queue SocketServer StringIO Tkinter __builtin__ "
    "cPickle cStringIO commands copy_reg httplib urllib2 urlparse"
)
BUILTINS, MODULES = frozenset(_BUILTINS.split()), frozenset(_MODULES.split())
DICT_METHODS = {
    "has_key": "the `in` operator",
    "iteritems": "items()",
    "iterkeys": "keys()",
    "itervalues": "values()",
}
"""The methods that `dict` lost, and what to use."""

# Python 2 gave a list for each of these, and the error is about using one as a list.
_WAS_A_LIST = "'(map|zip|filter|range|dict_keys|dict_values|dict_items)'"
_USED_AS_A_LIST = re.compile(
    f"object of type {_WAS_A_LIST} has no len|for [+*]=?: {_WAS_A_LIST}|{_WAS_A_LIST} object "
    "(is not subscriptable|does not support item|has no attribute '(append|extend|remove|sort)')"
)
_MESSAGE = re.compile(
    "Missing parentheses in call to|multiple exception types must be parenthesized"
    "|leading zeros in decimal|parameters cannot be parenthesized|inconsistent use of tabs"
)
_LINE = re.compile(r"""\bprint\s+[^\s(=]|\braise\s+\w+\s*,|\bur["']|\b\d+L\b|<>|`.+`""")


def is_cause_of(error: BaseException) -> bool:
    if isinstance(error, SyntaxError):
        return bool(_MESSAGE.search(error.msg) or _LINE.search(error.text or ""))
    if isinstance(error, ModuleNotFoundError):
        return error.name in MODULES
    if isinstance(error, NameError):
        return error.name in BUILTINS
    if isinstance(error, AttributeError) and isinstance(error.obj, dict):
        return error.name in DICT_METHODS
    if (
        isinstance(error, AttributeError)
        and isinstance(error.obj, Iterator)
        and error.name == "next"
    ):
        return True
    return isinstance(error, AttributeError | TypeError) and bool(
        _USED_AS_A_LIST.search(str(error))
    )


def explain_uncaught_errors() -> None:
    show = sys.excepthook

    def explain(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        show(kind, error, trace)
        if is_cause_of(error):
            print(ADVICE, file=sys.stderr)

    sys.excepthook = explain
