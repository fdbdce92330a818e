#include "interpreter/ledger/rebuild.h"

#include "base/error.h"
#include "interpreter/direct.h"
#include "interpreter/ledger/iterators.h"

namespace fulmen::interpreter {

class Rebuilder {
 public:
  Rebuilder(Ledger& ledger, TensorTracer& tracer, const LazyFStrings& fstrings, bool goes_on)
      : ledger_(ledger), tracer_(tracer), fstrings_(fstrings), goes_on_(goes_on) {}

  Epilogue finish(nb::handle result) {
    for (const Effect& effect : ledger_.effects()) {
      if (effect.kind == Effect::Kind::kCancelled) continue;
      repeat(effect);
      consider_going_first(effect);
    }
    epilogue_.result_ = build(result);
    epilogue_.contested_ = ledger_.contested_guards();
    return std::move(epilogue_);
  }

 private:
  using Input = Epilogue::Input;
  using Inputs = std::vector<Input>;
  using Place = Epilogue::Place;
  using Verb = Epilogue::Verb;

  Input add(Verb verb, Inputs inputs) {
    epilogue_.actions_.push_back({verb, std::move(inputs)});
    return {Place::kResult, static_cast<uint32_t>(epilogue_.actions_.size() - 1)};
  }

  Input constant(nb::handle object) {
    epilogue_.constants_.push_back(nb::borrow(object));
    return {Place::kConstant, static_cast<uint32_t>(epilogue_.constants_.size() - 1)};
  }

  Input remember(nb::handle object, Input input) {
    built_.emplace(object.ptr(), std::pair(nb::borrow(object), input));
    return input;
  }

  const Input* find(nb::handle object) const {
    const auto found = built_.find(object.ptr());
    return found == built_.end() ? nullptr : &found->second.second;
  }

  template <class Range>
  Inputs build_all(const Range& objects, Inputs inputs = {}) {
    for (const nb::handle object : objects) inputs.push_back(build(object));
    return inputs;
  }

  // For an immutable object: building its parts may have built it, if one of them refers back to it.
  Input add_once(nb::handle object, Verb verb, Inputs inputs) {
    const Input* earlier = find(object);
    return earlier != nullptr ? *earlier : remember(object, add(verb, std::move(inputs)));
  }

  Input construct(nb::handle object, std::initializer_list<nb::handle> callable_and_arguments) {
    return add_once(object, Verb::kCall, build_all(callable_and_arguments));
  }

  void repeat(const Effect& effect) {
    using enum Effect::Kind;
    const nb::handle stored = effect.kind == kStore ? nb::handle(effect.arguments.positional.back()) : nb::handle();
    epilogue_.only_sets_flags_ &= stored.is_valid() && (stored.is_none() || PyBool_Check(stored.ptr()));
    Arguments operands = effect.arguments;
    operands.positional.insert(operands.positional.begin(), effect.target);
    if (effect.summand && (effect.kind == kStore || effect.kind == kStoreField))
      operands.positional.push_back(effect.summand);
    if (effect.kind == kCall || effect.kind == kOutput) {
      const Input result = call(operands);
      if (effect.result) remember(effect.result, result);
    } else {
      add(verb_for(effect.kind), build_all(operands.positional));
    }
  }

  static Verb verb_for(Effect::Kind kind) {
    using enum Effect::Kind;
    if (kind == kStore || kind == kStoreField) return kind == kStore ? Verb::kStore : Verb::kStoreField;
    if (kind == kDelete || kind == kTake) return kind == kDelete ? Verb::kDelete : Verb::kTake;
    return Verb::kRefill;
  }

  // The writes up to the last contested one can go first, if they all need nothing that the call computes or builds.
  void consider_going_first(const Effect& effect) {
    using enum Effect::Kind;
    if (effect.kind == kOutput) {
      has_output_ = true;
      return;
    }
    const auto is_ready = [&](nb::handle value) {
      return ledger_.has_source(value) || tracer_.number_type(value) != nullptr ||
             (is_constant(value) && find(value) != nullptr && find(value)->place == Place::kConstant);
    };
    // Other stores may say where output goes, or whether it is wanted.
    const bool may_pass_output = effect.kind == kTake || effect.kind == kDelete || effect.summand;
    is_opening_ = is_opening_ && effect.kind != kCall && effect.kind != kRefill && (!has_output_ || may_pass_output) &&
                  std::ranges::all_of(effect.arguments.positional, is_ready);
    has_computed_ |= effect.operations > 0;
    if (is_opening_) opening_.push_back(epilogue_.actions_.size() - 1);
    if (!ledger_.is_contested(effect)) return;
    for (const size_t action : is_opening_ ? std::exchange(opening_, {}) : std::vector<size_t>())
      epilogue_.actions_[action].can_go_first = true;
    epilogue_.can_claim_ = is_opening_ && !has_computed_;
  }

  Input build(nb::handle object) {
    if (const Input* earlier = find(object)) return *earlier;
    if (ledger_.is_unread(object)) return remember(object, {Place::kSlot, ledger_.pass_on(object)});
    if (!ledger_.fix_addresses(object)) throw Unsupported("the id() or hash() of a new object outlives the call");
    if (const Arguments* recipe = fstrings_.recipe(object)) return remember(object, call(*recipe));
    if (is_value(object)) return remember(object, constant(object));
    if (ledger_.is_new_class(object)) {
      throw Unsupported(cat("the class ", qualified_name(object), " is defined during the call and outlives it"));
    }
    if (ledger_.has_source(object) || (PyType_Check(object.ptr()) && is_python_class(as_type(object)))) {
      return {Place::kSlot, ledger_.anchor(object)};
    }
    if (const nb::object recipe = tracer_.array_type(object) != nullptr ? tracer_.recipe(object) : nb::object())
      return add_once(object, Verb::kCall, build_all(elements(recipe)));
    if (tracer_.number_type(object) != nullptr || tracer_.array_type(object) != nullptr)
      return remember(object, {Place::kSlot, tracer_.result_slot(object)});
    if (tracer_.is_tensor(object)) return build_tensor(object);
    if (has_type(object, PyBaseObject_Type)) return construct(object, {object.type()});
    if (is_singleton(object)) return remember(object, constant(object));
    check_stack();
    return build_new(object);
  }

  Input build_tensor(nb::handle object) {
    const nb::object recipe = tracer_.recipe(object);
    const Input tensor = recipe ? add_once(object, Verb::kCall, build_all(elements(recipe)))
                                : remember(object, {Place::kSlot, tracer_.result_slot(object)});
    if (tracer_.is_proxy(object)) {
      fill_attributes(tensor, ledger_.proxy_attributes(object));
    } else {
      fill_attributes(tensor, ledger_.instance_dict(object));
      fill_slots(tensor, object);
    }
    return tensor;
  }

  Input build_new(nb::handle object) {
    PyObject* raw = object.ptr();
    if (PyTuple_CheckExact(raw)) return add_once(object, Verb::kTuple, build_all(elements(object)));
    if (PyList_CheckExact(raw)) return fill(remember(object, add(Verb::kList, {})), object);
    if (PyDict_CheckExact(raw)) return fill(remember(object, add(Verb::kDict, {})), object);
    if (PyFunction_Check(raw)) return build_function(object);
    if (PyMethod_Check(raw))
      return construct(object, {object.type(), PyMethod_GET_FUNCTION(raw), PyMethod_GET_SELF(raw)});
    if (has_type(object, PyDictProxy_Type)) return construct(object, {object.type(), mapping_behind(object)});
    if (PyWeakref_CheckRefExact(raw) && referent(object) != Py_None)
      return construct(object, {object.type(), referent(object)});
    if (has_type(object, PySuper_Type) && !nb::object(object.attr("__self__")).is_none())
      return construct(object, {object.type(), nb::getattr(object, "__thisclass__"), nb::getattr(object, "__self__")});
    if (PySlice_Check(raw)) {
      const auto* slice = reinterpret_cast<PySliceObject*>(raw);
      return construct(object, {object.type(), slice->start, slice->stop, slice->step});
    }
    if (PyCFunction_Check(raw) || is_method_wrapper(object)) {
      Arguments self;
      const nb::object descriptor = unbind(object, self);
      if (self.size() != 1) cannot_build(object);
      return construct(object, {nb::getattr(descriptor.type(), "__get__"_id), descriptor, self[0]});
    }
    if (PyCell_Check(raw)) {
      const Input cell = construct(object, {object.type()});
      if (PyCell_GET(raw) != nullptr) set_attribute(cell, "cell_contents"_id, PyCell_GET(raw));
      return cell;
    }
    if (PyDictKeys_Check(raw) || PyDictValues_Check(raw) || PyDictItems_Check(raw)) {
      const nb::object dict = nb::borrow(mapping_behind(nb::getattr(object, "mapping")));
      const char* kind = PyDictKeys_Check(raw) ? "keys" : (PyDictValues_Check(raw) ? "values" : "items");
      return construct(object, {as_handle(native_base(Py_TYPE(dict.ptr()))).attr(kind), dict});
    }
    if (has_type(object, *callback_type())) return build(callback_target(object));
    if (has_type(object, *generator_type())) return build_generator(object);
    if (PyIter_Check(raw) != 0 && !is_python_class(Py_TYPE(raw))) return build_iterator(object);
    return build_instance(object);
  }

  Input call(const Arguments& callable_and_arguments) {
    Inputs inputs = build_all(callable_and_arguments.positional);
    if (!callable_and_arguments.has_keywords()) return add(Verb::kCall, std::move(inputs));
    const Input positional = add(Verb::kTuple, {inputs.begin() + 1, inputs.end()});
    return add(Verb::kCallKeywords, {inputs[0], positional, build(callable_and_arguments.keywords)});
  }

  // One that has not started is made again by its call, and then runs as ordinary Python.
  Input build_generator(nb::handle object) {
    const Arguments origin = generator_origin(object);
    if (origin.size() > 0 && !(goes_on_ && has_pieces(object))) return remember(object, call(origin));
    Arguments detached = goes_on_ ? detached_generator(object) : Arguments();
    if (detached.size() == 0) throw Unsupported("a generator that started during the call outlives it");
    return add_once(object, Verb::kCall, {constant(detached[0]), build(detached[1])});
  }

  Input build_iterator(nb::handle object) {
    const nb::object recipe = recipe_of(ledger_, object);
    if (!recipe) cannot_build(object);
    const auto parts = elements(recipe);
    const Input made = add_once(object, Verb::kCall, build_all(elements(parts[1]), {build(parts[0])}));
    if (parts[2] != Py_None) add(Verb::kCall, {constant(object.type().attr("__setstate__")), made, build(parts[2])});
    return made;
  }

  Input build_function(nb::handle object) {
    const auto* function = reinterpret_cast<PyFunctionObject*>(object.ptr());
    const nb::handle closure = function->func_closure != nullptr ? function->func_closure : Py_None;
    Inputs inputs = build_all(std::initializer_list<nb::handle>{
        object.type(), function->func_code, function->func_globals, function->func_name, Py_None, closure});
    if (const Input* earlier = find(object)) return *earlier;
    const Input made = remember(object, add(Verb::kCall, std::move(inputs)));
    for (const nb::handle name :
         {"__defaults__"_id, "__kwdefaults__"_id, "__qualname__"_id, "__module__"_id, "__doc__"_id}) {
      const nb::object value = nb::getattr(object, name);
      if (!value.is_none()) set_attribute(made, name, value);
    }
    if (function->func_annotations != nullptr)
      set_attribute(made, "__annotations__"_id, object.attr("__annotations__"));
#if PY_VERSION_HEX >= 0x030E0000
    if (function->func_annotate != nullptr) set_attribute(made, "__annotate__"_id, function->func_annotate);
#endif
    fill_attributes(made, function->func_dict);
    return made;
  }

  // Allocates through the C base, so that none of the program's constructors or hooks run again.
  Input build_instance(nb::handle object) {
    static const nb::handle partial = find_object("functools", "partial");
    static const nb::handle simple_namespace = find_object("types", "SimpleNamespace");
    PyObject* raw = object.ptr();
    const nb::handle base = as_handle(native_base(Py_TYPE(raw)));
    const auto field = [&](const char* name) { return base.attr(name).attr("__get__")(object); };
    std::vector<nb::object> allocation{nb::getattr(base, "__new__"_id), nb::borrow(object.type())};
    if (PyTuple_Check(raw)) {
      allocation.push_back(checked(PyTuple_GetSlice(raw, 0, PY_SSIZE_T_MAX)));
    } else if (PyFrozenSet_Check(raw)) {
      allocation.push_back(container_keys(object));
    } else if (PyLong_Check(raw) || PyFloat_Check(raw) || PyUnicode_Check(raw) || PyBytes_Check(raw)) {
      allocation.push_back(base.attr("__getnewargs__")(object)[0]);
    } else if (PyExceptionInstance_Check(raw)) {
      ledger_.refuse_if_reworded(object);
      for (const nb::handle argument : field("args")) allocation.push_back(nb::borrow(argument));
    } else if (base.is(partial)) {
      allocation.push_back(field("func"));
    } else if (!is_container(object) && as_type(base) != &PyBaseObject_Type && !base.is(simple_namespace) &&
               tracer_.classify(allocation[0]) != CallKind::kPure) {
      cannot_build(object);
    }
    Inputs inputs = build_all(allocation);
    if (const Input* earlier = find(object)) return *earlier;
    const Input made = remember(object, add(Verb::kCall, std::move(inputs)));

    const auto call_method = [&](const char* name, const nb::object& arguments) {
      add(Verb::kCall, build_all(elements(arguments), {constant(base.attr(name)), made}));
    };
    if (base.is(partial)) {
      call_method("__setstate__",
                  nb::make_tuple(nb::make_tuple(field("func"), field("args"), field("keywords"), nb::none())));
    } else if (as_type(base) == deque_type()) {
      call_method("__init__", nb::make_tuple(nb::tuple(), field("maxlen")));
    } else if (PyExceptionInstance_Check(raw)) {
      call_method("__init__", field("args"));
      for (const nb::handle name : {"__cause__"_id, "__context__"_id, "__suppress_context__"_id}) {
        set_attribute(made, name, nb::getattr(object, name));
      }
    }
    if (has_instance_dict(Py_TYPE(raw))) share_or_fill_dict(made, checked(PyObject_GenericGetDict(raw, nullptr)));
    fill_slots(made, object);
    return is_container(object) && !PyFrozenSet_Check(raw) ? fill(made, object) : made;
  }

  void share_or_fill_dict(Input owner, nb::handle dict) {
    if (find(dict) != nullptr || ledger_.has_source(dict)) return set_attribute(owner, "__dict__"_id, dict);
    fill_attributes(owner, dict);
  }

  void fill_attributes(Input owner, nb::handle dict) {
    if (dict && PyDict_GET_SIZE(dict.ptr()) > 0) fill(remember(dict, add(Verb::kInstanceDict, {owner})), dict);
  }

  // Copies `__slots__`, and the factory of a defaultdict.
  void fill_slots(Input made, nb::handle object) {
    for (const nb::handle base : elements(Py_TYPE(object.ptr())->tp_mro)) {
      if (!is_python_class(as_type(base)) && !PyType_FastSubclass(as_type(base), Py_TPFLAGS_DICT_SUBCLASS)) continue;
      for (const auto [name, descriptor] : nb::borrow<nb::dict>(type_dict(as_type(base)))) {
        if (!has_type(descriptor, PyMemberDescr_Type) || PyDescr_TYPE(descriptor.ptr()) != as_type(base)) continue;
        const nb::object value = nb::steal(PyMemberDescr_Type.tp_descr_get(descriptor.ptr(), object.ptr(), nullptr));
        if (!value) {
          PyErr_Clear();
          continue;
        }
        add(Verb::kCall, {constant(descriptor.type().attr("__set__")), constant(descriptor), made, build(value)});
      }
    }
  }

  Input fill(Input container, nb::handle object) {
    const nb::object contents = container_contents(object);
    if (!elements(contents).empty()) add(Verb::kRefill, build_all(elements(contents), {container}));
    return container;
  }

  void set_attribute(Input owner, nb::handle name, nb::handle value) {
    static const nb::handle set = find_object("builtins", "object.__setattr__");
    add(Verb::kCall, {constant(set), owner, constant(name), build(value)});
  }

  [[noreturn]] static void cannot_build(nb::handle object) {
    throw Unsupported(cat("a ", Py_TYPE(object.ptr())->tp_name, " object made during the call outlives it"));
  }

  Ledger& ledger_;
  TensorTracer& tracer_;
  const LazyFStrings& fstrings_;
  bool goes_on_;
  Epilogue epilogue_;
  std::vector<size_t> opening_;  // Actions that could go first, since the last contested one.
  bool is_opening_ = true;
  bool has_computed_ = false;
  bool has_output_ = false;
  std::unordered_map<PyObject*, std::pair<nb::object, Input>> built_;
};

Epilogue build_epilogue(Ledger& ledger, TensorTracer& tracer, const LazyFStrings& fstrings, nb::handle result,
                        bool goes_on) {
  return Rebuilder(ledger, tracer, fstrings, goes_on).finish(result);
}

}  // namespace fulmen::interpreter
