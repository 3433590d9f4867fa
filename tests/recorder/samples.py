"""The C functions that a recording follows, and generated arguments for them."""

import abc
import collections
import contextvars
import functools
import itertools
import re
import sys
import threading
import types
import weakref

import torch

import tracer.record  # noqa: F401  It fills the tables.
from tracer import torch_private
from tracer.objects import kinds
from tracer.python_versions import FrozenDict, Interpolation, Sentinel, Template
from tracer.record.python.handlers import BY_FUNCTION, BY_OWNER


class Thing:
    """An ordinary object, with one of each kind of member."""

    def __init__(self, a=0):
        self.a = a

    def __repr__(self):
        return f"Thing({vars(self)})"

    def method(self, *args):
        return self.a, args

    def _set(self, value=None):
        self.a = value

    member = property(lambda self: self.a, _set, _set)


class Slotted:
    __slots__ = ("a",)

    def __init__(self, a):
        self.a = a


Row = collections.namedtuple("Row", "a b")
VARIABLE = contextvars.ContextVar("variable", default=1)
MUTABLE = (list, dict, set, collections.deque, Thing, types.SimpleNamespace)
THINGS = (Thing(1), Thing(2))


def first(*args):
    return args[:1]


def last(*args):
    return args[-1:]


def with_attribute(thing, value):
    thing.a = value
    return thing


def either(*values):
    return values.__getitem__


# Each makes a new value in one of two versions, 0 or 1. The first ones are tried in every position.
COMMON = (
    either(1, 2),
    either(0.5, 0.25),
    either("a", "b"),
    lambda v: [1, 0, 2][v:],
    lambda v: dict.fromkeys("ab"[v:], v),
    either(first, last),
    lambda v: Thing(v),
)
# No iterator among them may be endless.
MAKERS = (
    *COMMON,
    either((1, 2), (1,)),
    either(b"a", b"ab"),
    either(True, False),
    either(1j, 2 + 1j),
    either(range(3), range(1, 5)),
    either(int, str),
    either(None, None),
    either(..., ...),
    either(NotImplemented, NotImplemented),
    either(slice(1), slice(2)),
    either(frozenset((1, 2)), frozenset((2,))),
    either(re.compile("a"), re.compile("(b)?")),
    either(re.match("(a)(b)", "ab"), re.match("(a)(b)?", "a")),
    either(torch.float32, torch.bfloat16),
    either(torch.device("cpu"), torch.device("meta")),
    either(torch.Size((1, 2)), torch.Size((3, 1))),
    either(torch.finfo(torch.float32), torch.finfo(torch.float16)),
    either(torch.iinfo(torch.int8), torch.iinfo(torch.int32)),
    either(torch.strided, torch.sparse_coo),
    either(torch.contiguous_format, torch.channels_last),
    either(int | str, int | None),
    either(list[int], dict[str, int]),
    either(*map(weakref.ref, THINGS)),
    either(len, abs),
    either("", ">8"),
    either(first.__code__, last.__code__),
    either(int.__add__, int.__sub__),
    either(str.upper, str.lower),
    either(Thing.member, property(first)),
    either(Slotted.a, vars(slice)["start"]),
    either(vars(Thing)["__dict__"], vars(int)["real"]),
    either(vars(dict)["fromkeys"], vars(int)["from_bytes"]),
    either(VARIABLE, contextvars.ContextVar("other")),
    either(*(contextvars.Context().run(VARIABLE.set, v) for v in (0, 1))),
    types.CellType,
    lambda v: itertools.chain([v], [2]),
    either("a".__add__, "b".__add__),
    lambda v: torch.full((2,), 1.0 + v),
    lambda v: {1, 2 + v},
    lambda v: iter([v, 2]),
    lambda v: (each for each in (v, 2)),
    lambda v: [(v, 2), (3, 4)],
    lambda v: collections.deque([1, 0, 2][v:]),
    lambda v: collections.OrderedDict(a=v, b=2),
    lambda v: collections.defaultdict(int, a=v),
    lambda v: types.SimpleNamespace(a=v),
    lambda v: types.MappingProxyType({"a": v}),
    lambda v: with_attribute(types.ModuleType("module"), v),
    lambda v: with_attribute(threading.local(), v),
    lambda v: with_attribute(functools.partial(first, v), v),
    lambda v: type("Class", (), {"a": v}),
    lambda v: Thing(v).method,
    *(
        lambda v, cls=cls, view=view: getattr(cls(dict.fromkeys("ab"[v:], 1 + v)), view)()
        for cls in (dict, collections.OrderedDict)
        for view in ("keys", "values", "items")
    ),
)
if sys.version_info >= (3, 14):
    MAKERS += (lambda v: Template("ab"[v], Interpolation(v, "v")),)
if sys.version_info >= (3, 15):
    MAKERS += (lambda v: FrozenDict.fromkeys("ab"[v:], v), either(Sentinel("A"), Sentinel("B")))


def _own_makers(owner):
    """Makers of instances of the class that a method belongs to."""
    if issubclass(owner, BaseException):
        return [lambda v: with_attribute(owner(v), v)]
    exact = [make for make in MAKERS if type(make(0)) is owner]
    return [Thing] if owner is object else exact or [make for make in MAKERS if isinstance(make(0), owner)]


def _iterator_makers(owner):
    """Ways that might make an iterator of this class. Some are endless, so they are not among `MAKERS`."""
    given = [("a",), ("a", 1), (first, "a"), ("a", "a"), ([], [], None), (itertools.groupby(""), "a")]
    containers = [(1,), {1: 2}, {1: 2}.values(), {1: 2}.items()]
    return [*(lambda v, args=args: owner(*args) for args in given), *(lambda v, c=c: iter(c) for c in containers)]


def fixed(*values):
    return tuple(either(value, value) for value in values)


def name_of(function):
    name = getattr(function, "__qualname__", str(function))
    return f"cmath.{name}" if getattr(function, "__module__", None) == "cmath" else name


def _blank(cls):
    return lambda v: cls.__new__(cls)


ONE_OR_TWO, WORD = COMMON[0], COMMON[2]
# For those whose arguments the search does not find.
BY_NAME = {
    "type.__call__": (either(Thing, Slotted), ONE_OR_TWO),
    "function.__get__": (*fixed(Thing.method), Thing),
    "wrapper_descriptor.__get__": (*fixed(int.__add__), ONE_OR_TWO),
    "method_descriptor.__get__": (*fixed(str.upper), WORD),
    "classmethod_descriptor.__get__": fixed(vars(dict)["fromkeys"], None, dict),
    "staticmethod.__get__": (lambda v: staticmethod((first, last)[v]), Thing),
    "classmethod.__get__": (lambda v: classmethod((first, last)[v]), Thing),
    "_lru_cache_wrapper.__get__": (*fixed(functools.cache(first)), Thing),
    "_tuplegetter.__get__": (*fixed(Row.a), lambda v: Row(v, 2)),
    "property.__get__": (*fixed(Thing.member), Thing),
    "property.__set__": (*fixed(Thing.member), Thing, WORD),
    "property.__delete__": (*fixed(Thing.member), Thing),
    "property.__init__": (lambda v: property(), either(first, last)),
    "member_descriptor.__get__": (*fixed(Slotted.a), Slotted),
    "member_descriptor.__set__": (*fixed(Slotted.a), Slotted, WORD),
    "member_descriptor.__delete__": (*fixed(Slotted.a), Slotted),
    "getset_descriptor.__get__": (*fixed(vars(Thing)["__dict__"]), Thing),
    "getset_descriptor.__set__": (*fixed(vars(Thing)["__dict__"]), Thing, COMMON[4]),
    "getset_descriptor.__delete__": (*fixed(vars(Thing)["__dict__"]), Thing),
    "count.__getattribute__": (itertools.count, *fixed("__doc__")),
    "bytes.__buffer__": (either(b"a", b"b"), *fixed(0)),
    "mappingproxy.__hash__": (lambda v: types.MappingProxyType({"a": v}),),
    "ReferenceType": (either(first, last),),
    "generator.throw": (lambda v: (each for each in (v,)), either(KeyError, ValueError)),
    "bytes.replace": (either(b"ab", b"b"), *fixed(b"a", b"c")),
    "float.__getformat__": fixed(float, "double"),
    "mappingproxy.__lt__": (*[lambda v: types.MappingProxyType(collections.Counter(a=v))] * 2,),
    "BaseExceptionGroup.__init__": (lambda v: ExceptionGroup("a", [KeyError(v)]), WORD),
    "UnicodeDecodeError.__init__": (_blank(UnicodeDecodeError), WORD, *fixed(b"a", 0, 1, "why")),
    "UnicodeEncodeError.__init__": (_blank(UnicodeEncodeError), WORD, *fixed("a", 0, 1, "why")),
    "UnicodeTranslateError.__init__": (_blank(UnicodeTranslateError), WORD, *fixed(0, 1, "why")),
    "instancemethod.__get__": fixed(vars(torch_private.SWITCHES[0])["__enter__"], None, object),
    "pybind11_type.__getattribute__": fixed(torch_private.SWITCHES[0], "__doc__"),
    "TensorBase._make_subclass": (*fixed(torch.Tensor), lambda v: torch.ones(1 + v)),
    "TensorBase._make_wrapper_subclass": (*fixed(torch.Tensor), either((1,), (2,))),
    "_VariableFunctionsClass.from_numpy": (lambda v: torch.ones(1 + v).numpy(),),
    "_VariableFunctionsClass._nested_tensor_from_mask_left_aligned": (
        lambda v: torch.ones(1, 2, 1),
        lambda v: torch.tensor([[v == 0, v == 1]]),
    ),
    name_of(torch_private.group_by_device_and_dtype): (lambda v: [[torch.ones(1 + v)]], either(False, True)),
    "NotImplementedType.__bool__": fixed(NotImplemented),
    "hash": (either((1, "a"), (2, "a")),),
    "set.__contains__": (lambda v: {frozenset([1 + v])}, lambda v: {1 + v}),
    "vars": (lambda v: types.SimpleNamespace(a=v),),
    "delattr": (lambda v: types.SimpleNamespace(a=v, b=v), either("a", "b")),
    "setattr": (lambda v: types.SimpleNamespace(a=v), either("a", "b"), either(1, 2)),
    "ContextVar.get": fixed(VARIABLE),
    "ContextVar.set": (*fixed(VARIABLE), WORD),
    "ContextVar.reset": (*fixed(VARIABLE), VARIABLE.set),
    "super.__getattribute__": (lambda v: super(Row, Row(v, 2)), *fixed("count")),
    "_abc_instancecheck": (*fixed(collections.abc.Sized), either("a", 1)),
    "_abc_subclasscheck": (*fixed(collections.abc.Sized), either(str, abc.ABC)),
    "normalize": (either("NFC", "NFD"), *fixed("é")),
    "TensorBase.as_subclass": (lambda v: torch.ones(1 + v), *fixed(torch.Tensor)),
}
BY_NAME |= {f"mappingproxy.__{name}__": BY_NAME["mappingproxy.__lt__"] for name in ("le", "gt", "ge", "ior")}


def listed_functions():
    functions = {id(function): function for function, _ in BY_FUNCTION.values()}
    for owner in BY_OWNER:
        functions |= {id(each): each for each in vars(owner).values() if type(each) in kinds.C_METHODS}
    others = (each for each in functions.values() if not str(getattr(each, "__module__", "")).startswith("tracer"))
    # Half of a `with` block would leave torch's settings changed. tests/cases has whole blocks.
    kept = (each for each in others if not name_of(each).endswith(("__enter__", "__exit__", "_InferenceMode")))
    return sorted(kept, key=name_of)  # Each of pytest's workers must collect the same order.


def _candidates(function, count):
    """Tuples of `count` makers, the likelier ones first."""
    if count == 0:
        return [()]
    if getattr(function, "__name__", "") == "__new__" or type(function) is types.ClassMethodDescriptorType:
        heads = fixed(getattr(function, "__objclass__", None) or function.__self__)
    else:
        heads = _own_makers(function.__objclass__) if hasattr(function, "__objclass__") else MAKERS
    if getattr(function, "__name__", "") == "__getattribute__" and count == 2:
        return itertools.product(heads or _iterator_makers(function.__objclass__), (WORD, *fixed("__doc__")))
    if count == 2:
        return [*((head, head) for head in heads), *itertools.product(heads, MAKERS)]
    return itertools.product(heads if len(heads) < 3 else COMMON, *[COMMON] * (count - 1)) if count > 1 else zip(heads)


def described(thing):
    """Its type, its contents and its attribute `a`, without addresses."""
    if isinstance(thing, set | frozenset):  # Python promises no order.
        return type(thing).__name__, sorted(map(repr, thing))
    if isinstance(thing, Slotted):
        return "Slotted", getattr(thing, "a", None)
    return type(thing).__name__, re.sub(r"0x\w+", "", repr(drained(thing))), repr(getattr(thing, "a", None))


def drained(result):
    """An iterator does its work when it is read, which is to be inside the jitted call."""
    return list(itertools.islice(result, 5)) if isinstance(result, collections.abc.Iterator) else result


def arguments(makers, changed=None):
    """The first version of each, but the second of the one at `changed`."""
    return tuple(make(int(at == changed)) for at, make in enumerate(makers))


def _answer(function, makers, changed=None):
    try:
        return described(function(*arguments(makers, changed)))
    except Exception:
        return None


def _merit(function, makers):
    """A stale replay shows if the answer depends on the arguments, and most of all on what a mutable one holds."""
    answer = _answer(function, makers)
    if answer is None:
        return False, 0, 0
    deciding = [make(0) for at, make in enumerate(makers) if _answer(function, makers, at) != answer]
    return answer[0] != "NotImplementedType", len(deciding), sum(isinstance(each, MUTABLE) for each in deciding)


def samples_for(function):
    """For each number of arguments up to three, the best of the first few that the function takes."""
    if name_of(function) in BY_NAME:
        return [BY_NAME[name_of(function)]]
    samples = []
    for count in range(4):
        working = (makers for makers in _candidates(function, count) if _answer(function, makers))
        if found := list(itertools.islice(working, 12)):
            samples.append(max(found, key=functools.partial(_merit, function)))
    return [makers for makers in samples if _merit(function, makers)[0]] or samples[-1:]
