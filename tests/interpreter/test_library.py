"""The standard library, interpreted or modelled, gives the same results as under CPython."""

import bisect
import collections
import contextlib
import contextvars
import copy
import dataclasses
import difflib
import enum
import fractions
import functools
import inspect
import itertools
import math
import operator
import os
import pprint
import re
import string
import textwrap
import threading
import types
import typing
import weakref

import pytest
from harness import Traced, assert_agrees, programs


@dataclasses.dataclass(order=True)
class Record:
    name: str
    sizes: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    number: int


class Color(enum.Enum):
    RED = 1
    BLUE = 2


class Mode(enum.StrEnum):
    FAST = "fast"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Pair(typing.NamedTuple):
    left: int
    right: int = 0


class Output(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


class Lazy:
    @functools.cached_property
    def answer(self):
        return [42]


SETTING = contextvars.ContextVar("setting", default="unset")
LOCAL = threading.local()


def program_dataclasses():
    record = Record("a", [1])
    other = dataclasses.replace(record, name="b")
    return other, record < other, record == other, dataclasses.asdict(record), repr(record), {Key(1): 2}[Key(1)], Key(3)


def program_enums():
    chosen = (
        Color(2),
        Color["RED"].value,
        [c.name for c in Color],
        {Color.RED: 1}[Color.RED],
        Color.RED in (Color.BLUE,),
    )
    return chosen[1:], chosen[0] is Color.BLUE, Mode("fast") == "fast", f"{Mode.FAST} {Color.RED}", Access.READ + 1


def program_named_tuples():
    pair = Pair(1)._replace(right=5)
    return pair, pair.right, pair._asdict(), pair == (1, 5), repr(pair), pair + (6,)  # noqa: RUF005


def program_dicts():
    table = dict([("a", 1)], b=2) | dict.fromkeys("cd", 0)
    table.update({"e": 5}, f=6)
    popped = table.pop("a"), table.pop("zz", None), table.setdefault("g", []), table.popitem()
    return table, popped, list(reversed(table)), table.keys() & {"b"}, types.MappingProxyType(table)["b"], table.copy()


def program_collections():
    output = Output(a=1, b=2)
    output.move_to_end("a")
    groups = collections.defaultdict(list)
    for word in ("ab", "ac", "b"):
        groups[word[0]].append(word)
    window = collections.deque(range(5), maxlen=3)
    window.appendleft(9)
    chain = collections.ChainMap({"a": 1}, {"a": 2, "b": 3})
    return output, output.copy().popitem(), groups, window, window.maxlen, dict(chain), collections.UserList([1]) * 2


def program_counter():
    counts = collections.Counter("abracadabra")
    return counts, counts.most_common(2), counts["z"], sorted(counts.elements())


def program_sets():
    numbers = {1, 2, 3}
    numbers |= {4}
    numbers.discard(1)
    return numbers, numbers - {2}, numbers.union([9]), frozenset("ab") <= set("abc"), numbers.isdisjoint(n for n in [7])


def program_sorting():
    words = ["bb", "a", "cc", "d"]
    words.sort(key=len, reverse=True)
    by_comparison = sorted(words, key=functools.cmp_to_key(lambda a, b: (a > b) - (a < b)))
    return words, by_comparison, min(words, key=len), max([], default=None), max(1, 2.0), bisect.bisect([1, 3], 2)


def program_functools():
    def original(a, b, c=0):
        return a, b, c

    @functools.wraps(original)
    def wrapper(*args):
        return original(*args)

    partial = functools.partial(functools.partial(wrapper, 1), 2)
    lazy = Lazy()
    return partial(3), wrapper.__name__, functools.reduce(operator.mul, [2, 3], 4), lazy.answer is lazy.answer, lazy


def program_local_cache():
    @functools.cache
    def fibonacci(n):
        calls.append(n)
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    calls = []
    return fibonacci(30), calls, dir(), hash(Key(2**62))


def program_operator():
    values = [1]
    getters = operator.itemgetter(1, 0)("ab"), operator.attrgetter("real.imag")(3), operator.methodcaller("upper")("a")
    return getters, operator.iadd(values, [2]) is values, operator.index(True), list(map(operator.neg, values))


def program_itertools():
    return [
        list(iterator)
        for iterator in (
            itertools.chain("ab", (n for n in [1])),
            itertools.chain.from_iterable([[1], [2]]),
            itertools.islice(itertools.count(3), 2),
            itertools.product("ab", repeat=2),
            itertools.accumulate([1, 2, 3], initial=10),
            itertools.zip_longest("a", "bc", fillvalue=[]),
            itertools.starmap(pow, [(2, 3)]),
            itertools.takewhile(bool, [1, 0, 1]),
            itertools.dropwhile(bool, [1, 0, 1]),
            ((key, list(group)) for key, group in itertools.groupby("aabccc")),
            filter(None, [0, 1]),
        )
    ]


def program_math():
    return math.sqrt(2), math.floor(-1.5), math.prod(range(1, 5)), math.isclose(1, 1.1, rel_tol=0.2), sum([0.1] * 10)


def program_fractions():
    value = fractions.Fraction(1, 3) + fractions.Fraction("1/6")
    return str(value), float(value), math.ceil(value), value > 0.25


def program_contextlib():
    @contextlib.contextmanager
    def noted(name):
        log.append(name)
        try:
            yield name
        except KeyError:
            log.append("caught")

    log = []
    with contextlib.ExitStack() as stack, contextlib.suppress(IndexError), contextlib.nullcontext():
        stack.callback(log.append, "callback")
        with noted("inner"):
            raise KeyError
        stack.enter_context(noted("outer"))
        raise IndexError
    return log


def program_context_variable():
    token = SETTING.set(["inside"])
    inside = SETTING.get()
    SETTING.reset(token)
    return inside, SETTING.get(), SETTING.get("fallback"), getattr(LOCAL, "missing", None)


def program_copy():
    shared = [1]
    record = Record("a", [shared, shared, Key(1), Color.RED, {"k": (shared,)}, {1}, Output(a=1)])
    deep = copy.deepcopy(record)
    return deep.sizes[:3], deep.sizes[4:], deep.sizes[3] is Color.RED, copy.copy(record).sizes is record.sizes


def program_signature():
    signature = inspect.signature(textwrap.shorten)
    bound = signature.bind("text", width=3, extra=1)
    of_c_code = [(p.name, p.kind is p.VAR_KEYWORD) for p in inspect.signature(object.__init__).parameters.values()]
    return list(signature.parameters), of_c_code, bound.arguments, str(inspect.signature(Lazy.answer.func))


def program_regular_expressions():
    match = re.search(r"(?P<n>\d+)-(\w)", "at 12-b", re.IGNORECASE)
    return match["n"], match.groups(), re.sub(r"\d", lambda m: m.group() * 2, "a1"), re.split(",", "a,b")


def program_text():
    wrapped = textwrap.wrap("the quick brown fox jumps", 10), textwrap.dedent("  a\n   b")
    formatted = "{0.name}:{k[1]:>3}".format(Record("r"), k=[1, 2]), string.Template("$a!").substitute(a=1)
    return wrapped, formatted, pprint.saferepr({"b": [1], "a": (2,)}), os.path.join("a", "b")


def program_difflib():
    return difflib.SequenceMatcher(None, "kitten", "sitting").get_opcodes()


def program_typing():
    checks = isinstance([], typing.Sequence), isinstance({}, collections.abc.Mapping), isinstance(1, typing.Sized)
    return checks, typing.cast(list[int], 1), typing.get_origin(dict[str, int]), typing.get_args(int | None)


def program_weak_references():
    record = Record("a")
    return weakref.ref(record)() is record, types.SimpleNamespace(a=record)


PROGRAMS = programs(globals(), "program_")


@pytest.mark.parametrize("name", PROGRAMS)
def test_agrees_with_cpython(name):
    assert_agrees(PROGRAMS[name])


def test_cached_function_runs_once_and_its_result_is_guarded():
    calls, state = [], {"value": 1}

    @functools.cache
    def lookup(key):
        calls.append(key)
        return [state[key]]

    traced = Traced(lambda: lookup("value")[0] + lookup("value")[0])
    assert (traced(), traced(), calls) == (2, 2, ["value"])
    state["value"] = 2
    lookup.cache_clear()
    assert traced.failure()


def test_numpy_scalars():
    numpy = pytest.importorskip("numpy")
    traced = Traced(lambda shape: int(numpy.prod(shape)) / numpy.sqrt(numpy.float32(4)), [2, 3])
    assert traced() == 3
    assert traced.failure([2, 4])
    with pytest.raises(NotImplementedError, match="NumPy arrays"):
        Traced(lambda: numpy.sqrt([1, 4]))
