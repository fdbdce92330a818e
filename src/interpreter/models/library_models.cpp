// Models of the standard library's C code, and of the calls that wait for the epilogue.
#include "base/error.h"
#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

std::unordered_map<PyObject*, int>& in_place_operators() {
  static std::unordered_map<PyObject*, int> numbers;
  return numbers;
}

nb::object defer(Interpreter& in, nb::handle callable, Arguments& a) { return in.defer(callable, std::move(a)); }

// How many of the program's frames a warning or a log record may look at.
size_t stack_level(Interpreter& in, const Arguments& a, size_t position) {
  if (argument(a, kAnyCount, "stack_info"_id) || argument(a, kAnyCount, "skip_file_prefixes"_id)) return kAnyCount;
  const nb::handle given = argument(a, position, "stacklevel"_id);
  const nb::object level = given ? in.to_number(given) : nb::object();
  return level && PyLong_Check(level.ptr()) ? std::max<Py_ssize_t>(PyNumber_AsSsize_t(level.ptr(), nullptr), 1) : 1;
}

nb::object log(Interpreter& in, nb::handle callable, Arguments& a) {
  const nb::handle wants_exception = argument(a, kAnyCount, "exc_info"_id);
  if (wants_exception && in.truth(wants_exception)) throw WhollyUnsupported("the program logs a traceback");
  const size_t level = stack_level(in, a, kAnyCount);
  return in.defer(callable, std::move(a), in.callers(level));
}

// A warning that a filter turns into an error is raised in the program. `origin` is null if it lies outside the call.
void raise_if_filtered(Interpreter& in, nb::handle filters, const Arguments& a, const Frame* origin) {
  const nb::handle message = argument(a, 0, "message"_id);
  const nb::handle given = argument(a, 1, "category"_id);
  if (!message) return;
  const bool is_warning = nb::isinstance(message, PyExc_Warning);
  const nb::handle category = is_warning ? message.type() : (given && !given.is_none() ? given : PyExc_UserWarning);
  if (!PyType_Check(category.ptr()) || PyType_IsSubtype(as_type(category), as_type(PyExc_Warning)) == 0) return;
  const nb::object module = origin != nullptr ? in.ledger.dict_item(origin->globals, "__name__"_id) : nb::object();
  Arguments question = arguments_of(in.to_text("__str__"_id, message), category, module ? module : nb::none(),
                                    nb::int_(origin != nullptr ? origin->line() : 0));
  const bool are_callers = in.ledger.has_source(filters) && !in.ledger.is_written(filters);
  if (!are_callers || !in.ledger.can_query(question)) in.ledger.read_contents(filters);
  question.positional.push_back(nb::borrow(are_callers ? filters : in.ledger.view(filters)));
  const nb::object ask = helpers().attr("is_error");
  const nb::object answer =
      are_callers && in.ledger.can_query(question) ? in.ledger.query(ask, question) : call_natively(ask, question);
  if (answer.is_none()) throw WhollyUnsupported("a filter may turn a warning into an error");
  if (answer.is(Py_True)) in.raise(is_warning ? nb::borrow(message) : in.call(category, arguments_of(message)), {});
}

nb::object warn(Interpreter& in, nb::handle callable, Arguments& a) {
  static const nb::handle state = find_object("warnings", "__dict__");
  const nb::handle show = "_showwarnmsg_impl"_id;
  in.ledger.anchor(state);
  if (in.ledger.has_stored(state, show) && !in.ledger.has_source(dict_find(in.ledger.view(state), show))) {
    throw Unsupported("the program records its own warnings");
  }
  static const nb::handle with_own_origin = find_object("warnings", "warn_explicit");
  const size_t level = callable.is(with_own_origin) ? 0 : stack_level(in, a, 2);
  const std::vector<const Frame*> callers = in.callers(level);
  raise_if_filtered(in, in.ledger.dict_item(state, "filters"_id), a,
                    level > 0 && callers.size() == level ? callers.back() : nullptr);
  return in.defer(callable, std::move(a), callers);
}

nb::object refuse_traceback(Interpreter& /*in*/, nb::handle /*callable*/, Arguments& /*a*/) {
  throw WhollyUnsupported("the program looks at a traceback or at the call stack");
}

nb::object refuse_clock(Interpreter& /*in*/, nb::handle /*callable*/, Arguments& /*a*/) {
  throw Unsupported("the program reads the clock or sleeps");
}

nb::object query(Interpreter& in, nb::handle callable, Arguments& a) { return in.ledger.query(callable, a); }

nb::object query_if_existing(Interpreter& in, nb::handle callable, Arguments& a) {
  return in.ledger.has_source(a[0]) ? in.ledger.query(callable, a) : call_natively(callable, a);
}

// A class can be registered with an abstract base later on, but never unregistered.
// The check goes through the `abc` module, since `typing` lets only a frame of that one ask about a protocol.
nb::object abstract_subclass_check(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  static const nb::handle check = find_object("abc", "ABCMeta.__subclasscheck__");
  nb::object answer = call_natively(check, a);
  if (!answer.is(Py_True) && in.ledger.can_query(a)) in.ledger.query(check, a);
  return answer;
}

nb::object abstract_instance_check(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  const auto derives = [&](nb::handle type) { return in.is_subclass(type, a[0]); };
  const nb::object claimed = in.get_attribute(a[1], "__class__"_id);
  return boolean(derives(claimed) || (!claimed.is(in.visible_type(a[1])) && derives(in.visible_type(a[1]))));
}

// A cached function runs for real, once, and the prologue asks its cache again. That is what eager does too.
nb::object call_cached(Interpreter& in, nb::handle callable, Arguments& a) {
  if (!in.ledger.has_source(a[0])) return call_with_signature(in, callable, a, "-h");  // Its function is wrapped.
  const nb::object cache = a[0];
  a.positional.erase(a.positional.begin());
  const bool sees_tensors = in.inspect(tuple_of(a.positional), Depth::kCompare).tensor ||
                            (a.keywords && in.inspect(a.keywords, Depth::kCompare).tensor);
  const bool caches = !nb::object(nb::object(cache.attr("cache_info")())[2]).equal(nb::int_(0));
  if (caches && !sees_tensors) in.pin_numbers(a);  // The cache hashes them.
  if (caches && !sees_tensors && in.ledger.can_query(a)) {
    const auto misses = [&] { return nb::object(nb::object(cache.attr("cache_info")())[1]); };
    const nb::object earlier = misses();
    nb::object result = in.ledger.query(cache, a);
    if (!misses().equal(earlier)) in.ledger.refresh_drafts();
    return result;
  }
  return in.call(in.get_attribute(cache, "__wrapped__"_id), std::move(a));
}

nb::object new_partial(Interpreter& in, nb::handle callable, Arguments& a) {
  // A partial of a partial is flattened.
  if (a.size() > 1 && PyObject_TypeCheck(a[1].ptr(), as_type(PyCFunction_GET_SELF(callable.ptr())))) {
    for (const nb::handle name : {"func"_id, "args"_id, "keywords"_id})
      in.ledger.read_contents(in.get_attribute(a[1], name));
  }
  return call_natively(callable, a);
}

nb::object new_weak_reference(Interpreter& in, nb::handle callable, Arguments& a) {
  if (a.size() > 2 && !a[2].is_none()) throw Unsupported("the program creates a weak reference with a callback");
  if (in.tracer.is_proxy(a[1])) throw Unsupported("the program creates a weak reference to a tensor that it computed");
  return call_natively(callable, a);
}

nb::object import(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  const nb::handle from_list = argument(a, 3, "fromlist"_id);
  const nb::handle level = argument(a, 4, "level"_id);
  return in.import_module(a[0], argument(a, 1, "globals"_id), from_list ? tuple_of(in.collect(from_list)) : nb::tuple(),
                          level ? nb::cast<int>(level) : 0);
}

nb::object import_by_name(Interpreter& in, nb::handle callable, Arguments& a) {
  in.inspect(tuple_of(a.positional), Depth::kCompare);
  const nb::object name = find_object("importlib.util", "resolve_name")(
      a[0], argument(a, 1, "package"_id) ? argument(a, 1, "package"_id) : nb::none());
  if (!PyUnicode_Check(name.ptr())) return call_natively(callable, a);
  return in.import_module(name, {}, nb::make_tuple("__name__"), 0);
}

nb::object exception_info(Interpreter& in, nb::handle /*callable*/, Arguments& /*a*/) {
  const nb::object exception = in.handled_exception();
  return nb::make_tuple(exception.is_none() ? nb::none() : exception.type(), exception, in.traceback_of(exception));
}

// The signature of a C function is parsed, by C, from text that never changes.
nb::object parse_signature(Interpreter& in, nb::handle callable, Arguments& a) {
  static const nb::handle parameter_kinds = find_object("inspect", "_ParameterKind");
  for (const nb::handle kind : parameter_kinds) in.ledger.anchor(kind);  // The result refers to them.
  return call_natively(callable, a);
}

nb::object substitute(Interpreter& in, nb::handle callable, Arguments& a) {
  return call_with_signature(in, callable, a, PyCallable_Check(a[1].ptr()) != 0 ? "-fd" : "-d");
}

// A compiled call does its reads long before its writes, so it cannot keep other threads out of a locked section.
nb::object acquire(Interpreter& in, nb::handle callable, Arguments& a) {
  static const nb::handle count_other_threads = find_object("_thread", "_count");
  if (a.size() > 1 || a.has_keywords()) throw Unsupported("the program tries a lock without waiting for it");
  if (in.truth(in.ledger.query(count_other_threads, {})))
    throw Unsupported("the program takes a lock while other threads are running");
  defer(in, callable, a);
  return boolean(true);
}

nb::object release(Interpreter& in, nb::handle callable, Arguments& a) {
  std::fill(a.positional.begin() + 1, a.positional.end(), nb::none());  // `__exit__` ignores the exception.
  return defer(in, callable, a);
}

nb::object refuse_with_cause(Interpreter& in, nb::handle /*callable*/, Arguments& a) {
  if (a.size() == 0) throw QuietlyUnsupported();
  throw Unsupported(
      a.size() == 1
          ? text_of(a[0])
          : cat(text_of(a[0]), " ", text_of(helpers().attr("name_at")(in.ledger.path_to(a[1]).c_str(), a[1].type()))));
}

nb::object refuse_random(Interpreter& /*in*/, nb::handle /*callable*/, Arguments& /*a*/) {
  throw Unsupported("the program makes, saves or restores a generator of Python's random numbers");
}

}  // namespace

// clang-format off
void declare_library_models() {
  using In = Interpreter;
  using A = Arguments;
  using H = nb::handle;
  const auto model = [](const char* module, const char* owner, const char* names, size_t min, size_t max, Model function) {
    declare(module, owner, names, {{}, function, min, max});
  };

  for (const char* owner : {"Logger", ""}) declare("logging", owner, "debug info warning warn error critical log", {{}, log, 0, kAnyCount, true});
  model("warnings", "", "warn warn_explicit", 0, kAnyCount, warn);
  model("_warnings", "", "_filters_mutated _filters_mutated_lock_held _acquire_lock _release_lock", 0, 0, defer);
  model("posix", "", "putenv unsetenv", 0, kAnyCount, defer);
  model("logging", "Logger", "isEnabledFor getEffectiveLevel", 0, kAnyCount, query);
  model("logging", "", "getLogger", 0, kAnyCount, query);
  model("_thread", "", "get_ident", 0, 0, query);
  model("posix", "", "getpid cpu_count", 0, 0, query);
  model("sys", "", "getrecursionlimit", 0, 0, query);
  model("abc", "", "get_cache_token", 0, 0, query);
  model("builtins", "type", "__subclasses__", 1, 1, query);
  model("re", "", "_compile", 2, 2, [](In& in, H f, A& a) {
    in.inspect(tuple_of(a.positional), Depth::kCompare);
    return call_natively(f, a);
  });
  model("re", "Pattern", "sub subn", 2, 4, substitute);

  model("inspect", "", "_signature_fromstr", 3, 4, parse_signature);
  model("abc", "ABCMeta", "__instancecheck__", 2, 2, abstract_instance_check);
  model("_abc", "", "_abc_subclasscheck", 2, 2, abstract_subclass_check);
  model("functools", "_lru_cache_wrapper", "__call__", 1, kAnyCount, call_cached);
  model("functools", "partial", "__new__", 1, kAnyCount, new_partial);
  model("weakref", "ref", "__new__", 2, 3, new_weak_reference);
  model("fulmen._lookasides.intrinsics", "", "untraceable", 0, 2, refuse_with_cause);
  model("fulmen._lookasides.intrinsics", "", "getter_arguments", 1, 1, query_if_existing);
  model("fulmen._lookasides.intrinsics", "", "enter_profiled_block", 1, 1, [](In& in, H, A& a) -> nb::object {
    in.profiled_block = std::make_shared<const ProfiledBlock>(ProfiledBlock{text_of(in.to_text("__str__"_id, a[0])), in.profiled_block});
    return nb::none();
  });
  model("fulmen._lookasides.intrinsics", "", "leave_profiled_block", 0, 0, [](In& in, H, A&) -> nb::object {
    if (in.profiled_block) in.profiled_block = in.profiled_block->outer;
    return nb::none();
  });
  int operation = kFirstInPlaceOperator;
  for (const char* name : {"iadd", "iand", "ifloordiv", "ilshift", "imatmul", "imul", "imod", "ior", "ipow", "irshift", "isub", "itruediv", "ixor"}) {
    in_place_operators()[find_object("operator", name).ptr()] = operation++;
    model("operator", "", name, 2, 2, [](In& in, H f, A& a) { return in.binary(in_place_operators().at(f.ptr()), a[0], a[1]); });
  }
  model("weakref", "ref", "__call__", 1, 1, query_if_existing);

  model("contextvars", "ContextVar", "get", 1, 2, [](In& in, H, A& a) { return in.ledger.get_context_variable(a[0], a); });
  model("contextvars", "ContextVar", "set", 2, 2, [](In& in, H, A& a) { return in.ledger.set_context_variable(a[0], a[1]); });
  model("contextvars", "ContextVar", "reset", 2, 2, [](In& in, H, A& a) -> nb::object {
    in.ledger.reset_context_variable(a[0], a[1]);
    return nb::none();
  });

  model("builtins", "", "__import__", 1, 5, import);
  model("importlib", "", "import_module", 1, 2, import_by_name);
  model("sys", "", "exc_info", 0, 0, exception_info);
  model("sys", "", "exception", 0, 0, [](In& in, H, A&) { return in.handled_exception(); });

  for (const char* owner : {"LockType", "RLock"}) {
    model("_thread", owner, "__enter__ acquire", 1, kAnyCount, acquire);
    model("_thread", owner, "__exit__ release", 1, kAnyCount, release);
  }
  model("sys", "", "_getframe", 0, 1, refuse_traceback);
  model("traceback", "", "format_exc print_exc format_exception print_exception format_tb print_tb extract_tb", 0, kAnyCount, refuse_traceback);
  model("time", "", "time time_ns perf_counter perf_counter_ns monotonic monotonic_ns sleep", 0, 1, refuse_clock);
  model("_random", "Random", "__new__ random getrandbits seed getstate setstate", 0, kAnyCount, refuse_random);
}
// clang-format on

}  // namespace fulmen::interpreter
