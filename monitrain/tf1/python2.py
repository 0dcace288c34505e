"""Recognises the errors that Python 2 code gives on Python 3, so as to say that it is Python 2."""

import re
import sys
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
_METHODS = frozenset(["has_key", "iteritems", "iterkeys", "itervalues"])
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
    if isinstance(error, AttributeError):
        return isinstance(error.obj, dict) and error.name in _METHODS
    return False


def explain_uncaught_errors() -> None:
    show = sys.excepthook

    def explain(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        show(kind, error, trace)
        if is_cause_of(error):
            print(ADVICE, file=sys.stderr)

    sys.excepthook = explain
