// The C callables that run natively. natives.h explains the letters.
#include <array>

#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

struct Row {
  const char* module;
  const char* owner;
  const char* names;
  const char* signature;
};

constexpr const char* kComparisons = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__";

// clang-format off
constexpr auto kRows = std::to_array<Row>({
    {"builtins", "", "ascii ord", "d"},
    {"builtins", "", "bin chr hex oct", "n"},
    {"builtins", "", "slice staticmethod classmethod", "-"},
    {"builtins", "", "enumerate", "in"},
    {"builtins", "", "zip", "i"},
    {"builtins", "", "map", "fi"},
    {"builtins", "", "complex bytes", "d"},
    {"builtins", "object", "__new__ __init__ __init_subclass__ __subclasshook__ __lt__ __le__ __gt__ __ge__ __sizeof__", "-"},
    {"builtins", "type", "__init__ __prepare__ __or__ __ror__ __repr__ mro", "-"},
    {"builtins", "super", "__repr__", "-"},
    {"builtins", "BaseException", "with_traceback", "-"},
    {"builtins", "property", "__new__ __init__ __set_name__", "-"},
    {"builtins", "staticmethod", "__new__ __init__", "-"},
    {"builtins", "classmethod", "__new__ __init__", "-"},
    {"builtins", "slice", "indices", "dn"},
    {"builtins", "slice", kComparisons, "d"},
    {"builtins", "range", "__getitem__", "-n"},
    {"builtins", "range", "__contains__", "-d"},

    {"builtins", "str", "join", "-i"},
    {"builtins", "str", "__getitem__ __mul__ __rmul__", "-n"},
    {"builtins", "str", "__mod__", "-d"},
    {"builtins", "str", "maketrans", "d"},
    {"builtins", "bytes", "join", "-D"},
    {"builtins", "bytes", "__getitem__ __mul__ __rmul__", "-n"},
    {"builtins", "bytes", "__mod__", "-d"},
    {"builtins", "bytes", "maketrans", "d"},

    {"builtins", "tuple", "__new__", "-i"},
    {"builtins", "tuple", "__len__ __iter__ __add__ __getnewargs__ __class_getitem__", "-"},
    {"builtins", "tuple", "__getitem__ __mul__ __rmul__", "-n"},
    {"builtins", "tuple", "__contains__ index count __repr__", "d"},
    {"builtins", "tuple", kComparisons, "d"},
    {"builtins", "tuple", "__hash__", "h"},

    {"builtins", "list", "__new__ __class_getitem__", "-"},
    {"builtins", "list", "__len__", "l"},
    {"builtins", "list", "__iter__ __reversed__ copy __add__", "s"},
    {"builtins", "list", "__mul__ __rmul__", "sn"},
    {"builtins", "list", "__contains__ index count __repr__", "d"},
    {"builtins", "list", kComparisons, "d"},
    {"builtins", "list", "__init__", "wi"},
    {"builtins", "list", "__delitem__ __imul__ clear reverse", "wn"},
    {"builtins", "list", "insert", "wn-"},

    {"builtins", "dict", "__new__ __class_getitem__", "-"},
    {"builtins", "dict", "__len__", "l"},
    {"builtins", "dict", "__iter__ __reversed__ keys", "k"},
    {"builtins", "dict", "values items", "s"},
    {"builtins", "dict", "__eq__ __ne__ __repr__", "d"},
    {"builtins", "dict", "clear popitem", "w"},
    {"collections", "OrderedDict", "__iter__ __reversed__ keys", "k"},
    {"collections", "OrderedDict", "values items", "s"},
    {"collections", "OrderedDict", "__eq__ __ne__ __repr__", "d"},
    {"collections", "OrderedDict", "clear", "w"},
    {"collections", "OrderedDict", "move_to_end", "wh-"},
    {"collections", "defaultdict", "__class_getitem__", "-"},
    {"collections", "defaultdict", "__repr__", "d"},

    {"builtins", "set", "__new__ __class_getitem__", "-"},
    {"builtins", "frozenset", "__new__", "-H"},
    {"builtins", "frozenset", "__hash__", "h"},
    {"builtins", "set", "remove pop clear __ior__ __iand__ __isub__ __ixor__", "wh"},
    {"builtins", "set", "__init__ update difference_update intersection_update symmetric_difference_update", "wH"},

    {"collections", "deque", "__new__ __class_getitem__", "-"},
    {"collections", "deque", "__len__", "l"},
    {"collections", "deque", "__iter__ __reversed__ copy __copy__ __add__", "s"},
    {"collections", "deque", "__getitem__", "sn"},
    {"collections", "deque", "__contains__ index count __repr__ __eq__ __ne__", "d"},
    {"collections", "deque", "clear reverse", "w-"},
    {"collections", "deque", "extendleft", "wi"},
    {"collections", "deque", "__init__", "win"},
    {"collections", "deque", "rotate insert __setitem__ __delitem__", "wn-"},

    {"itertools", "", "chain zip_longest product pairwise cycle", "i"},
    {"itertools", "", "islice combinations combinations_with_replacement permutations batched", "in"},
    {"itertools", "", "tee", "in"},
    {"itertools", "", "count", "n"},
    {"functools", "_lru_cache_wrapper", "__new__", "-f-"},
    {"itertools", "", "repeat", "-n"},

    {"math", "", "acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh degrees erf erfc exp exp2 expm1 fabs fma fmod "
                 "frexp gamma hypot isclose isfinite isinf isnan ldexp lgamma log log10 log1p log2 modf nextafter pow "
                 "radians remainder sin sinh sqrt tan tanh ulp", "r"},
    {"operator", "", "itemgetter attrgetter", "-"},
    {"math", "", "comb factorial gcd isqrt lcm perm", "n"},
    {"math", "", "fsum dist sumprod", "D"},
    {"cmath", "", "exp log sqrt sin cos phase polar rect isnan isinf isclose", "d"},
    {"_struct", "", "pack unpack calcsize", "d"},
    {"_string", "", "formatter_parser formatter_field_name_split", "d"},
    {"_heapq", "", "heapify heappush heappop heapreplace heappushpop _heapify_max _heappop_max _heapreplace_max "
                   "heapify_max heappush_max heappop_max heapreplace_max heappushpop_max", "Wd"},
    {"_bisect", "", "insort_left insort_right", "Wd"},
    {"_bisect", "", "bisect_left bisect_right", "d"},
    {"unicodedata", "", "normalize category", "d"},
    {"_abc", "", "_abc_init", "-"},
    {"sys", "", "intern getfilesystemencoding getdefaultencoding", "d"},
    {"posix", "", "_path_normpath _path_splitroot_ex", "d"},

    {"types", "", "MethodType MappingProxyType CellType GenericAlias", "-"},
    {"types", "SimpleNamespace", "__new__", "-"},
    {"types", "GenericAlias", "__new__", "-"},
    {"types", "SimpleNamespace", "__eq__ __ne__ __repr__", "d"},
    {"types", "MethodType", "__eq__ __ne__ __hash__", "h"},
    {"types", "BuiltinFunctionType", "__eq__ __ne__ __hash__", "h"},
    {"types", "GenericAlias", "__eq__ __ne__ __hash__ __or__ __ror__ __mro_entries__ __repr__", "d"},
    {"types", "UnionType", "__eq__ __ne__ __hash__ __or__ __ror__ __repr__ __class_getitem__", "d"},
    {"weakref", "ref", "__init__", "-"},
    {"weakref", "ref", "__eq__ __ne__ __hash__", "h"},
    {"contextvars", "ContextVar", "__hash__", "h"},
    {"re", "Match", "group groups groupdict start end span expand __getitem__", "-n"},
    {"fulmen._lookasides.intrinsics", "", "sorted_order plain_sum", "d"},
});

constexpr auto kSetRows = std::to_array<std::pair<const char*, const char*>>({
    {"__len__", "l"},
    {"__iter__ copy", "s"},
    {"__repr__", "d"},
    {kComparisons, "h"},
    {"__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __rxor__", "h"},
    {"union intersection difference symmetric_difference issubset issuperset isdisjoint", "hH"},
});
// clang-format on

}  // namespace

void declare_signatures() {
  for (const Row& row : kRows) declare(row.module, row.owner, row.names, {row.signature});
  for (const char* owner : {"set", "frozenset"}) {
    for (const auto& [names, signature] : kSetRows) declare("builtins", owner, names, {signature});
  }
}

}  // namespace fulmen::interpreter
