// Sources and identities.
#include "interpreter/ledger/ledger.h"

#include <unordered_set>

#include "base/error.h"
#include "interpreter/capture.h"
#include "interpreter/refusal.h"

namespace fulmen::interpreter {
namespace {

constexpr size_t kMaxPathLength = 200;
constexpr size_t kMaxSlots = 2'000'000;

// Made afresh by each expression that yields it, so only its parts have an identity worth guarding.
bool is_transparent(nb::handle object) {
  return PyTuple_CheckExact(object.ptr()) || PyMethod_Check(object.ptr()) || PySlice_Check(object.ptr()) ||
         (PyTuple_Check(object.ptr()) && !has_instance_dict(Py_TYPE(object.ptr())));
}

}  // namespace

void expect(Step& step, Check check, nb::handle object) {
  const bool is_static =
      PyType_Check(object.ptr()) ? !is_python_class(as_type(object)) : PyCFunction_Check(object.ptr());
  step.check = check;
  step.weak = !is_static && PyType_SUPPORTS_WEAKREFS(Py_TYPE(object.ptr())) != 0;
  step.expected = step.weak ? checked(PyWeakref_NewRef(object.ptr(), nullptr)) : nb::borrow(object);
}

nb::object call_natively(nb::handle callable, const Arguments& arguments) {
  return checked(PyObject_Call(callable.ptr(), tuple_of(arguments.positional).ptr(), arguments.keywords.ptr()));
}

Ledger::Ledger(TensorTracer& tracer, std::function<SourceLine()> current_line)
    : tracer_(tracer),
      current_line_(std::move(current_line)),
      paths_(std::make_shared<std::vector<std::string>>(kKwargsSlot + 1)) {
  prologue_.paths_ = paths_;
}

Arguments Ledger::add_inputs(nb::handle callable, nb::handle args, nb::handle kwargs,
                             std::vector<std::string> argument_names) {
  argument_names_ = std::move(argument_names);
  track({.from = kCallableSlot}, callable, nullptr);
  Arguments arguments{{}, nb::dict()};
  Source positional{.object = nb::borrow(args), .slot = kArgsSlot, .is_argument = true};
  track({.load = Load::kLength, .from = kArgsSlot}, nb::int_(Py_SIZE(args.ptr())), &positional);
  for (PyObject* item : elements(args)) {
    const Step step{.load = Load::kItem, .from = kArgsSlot, .index = static_cast<uint32_t>(arguments.size())};
    arguments.positional.push_back(track_item(step, nb::int_(step.index), item, positional));
  }
  track({.from = kKwargsSlot}, kwargs, nullptr);
  find(kwargs)->is_argument = true;
  read_keys(kwargs);
  for (const nb::handle name : container_keys(kwargs)) dict_store(arguments.keywords, name, dict_item(kwargs, name));
  return arguments;
}

Slot Ledger::new_slot() {
  if (paths_->size() >= kMaxSlots) throw WhollyUnsupported(cat("the program reads more than ", kMaxSlots, " objects"));
  paths_->emplace_back();
  return paths_->size() - 1;
}

Ledger::Source* Ledger::find(nb::handle object) {
  const auto found = sources_.find(original(object).ptr());
  return found == sources_.end() ? nullptr : &found->second;
}

Ledger::Source& Ledger::add_source(nb::handle object, Slot slot, std::string name) {
  Source& source = sources_[object.ptr()] = {.object = nb::borrow(object), .slot = slot, .name = std::move(name)};
  source_order_.push_back(&source);
  return source;
}

Slot Ledger::anchor(nb::handle object) {
  if (!is_recording_) return kNoSlot;
  if (const Source* source = find(object)) return source->slot;
  Step step{.load = Load::kConstant, .to = new_slot(), .key = nb::borrow(object)};
  if (PyType_Check(object.ptr()) && is_python_class(as_type(object))) {
    step.load = Load::kWeakConstant;
    step.key = checked(PyWeakref_NewRef(object.ptr(), nullptr));
  }
  add_source(object, step.to, "").pinned = true;
  const Slot slot = step.to;
  emit(std::move(step));
  return slot;
}

std::string Ledger::path_of(const Step& step) const {
  if (step.load == Load::kItem && step.from == kArgsSlot && step.index < argument_names_.size())
    return argument_names_[step.index];
  std::string path = prologue_.load_text(step, true);
  if (path.size() <= kMaxPathLength) return path;
  const size_t cut = path.find_first_of(".[", path.size() - kMaxPathLength / 2);
  return cut == std::string::npos ? slot_variable(slot_count()) : cat("(...)", path.substr(cut));
}

std::string Ledger::path_to(nb::handle object) {
  const Source* source = find(object);
  return source == nullptr ? "" : (*paths_)[source->slot];
}

void Ledger::emit(Step step) {
  if (overseer != nullptr &&
      (step.check == Check::kValue || step.check == Check::kIdentity || step.check == Check::kType))
    overseer->before_guard([&] { return prologue_.load_text(step, true); });
  if (step.to != kNoSlot) (*paths_)[step.to] = path_of(step);
  prologue_.steps_.push_back(std::move(step));
  prologue_.lines_.push_back(current_line_());
}

std::string Ledger::name_for(const Step& step, nb::handle object, const Source* parent) const {
  if (parent == nullptr) return step.from == kCallableSlot ? "t" : "";
  std::string part;
  if (step.load == Load::kItem) {
    if (parent->slot == kArgsSlot) {
      return step.index < argument_names_.size() ? argument_names_[step.index] : cat("arg", step.index);
    }
    part = cat(step.index);
  } else if (step.load == Load::kDictItem && step.key && PyUnicode_Check(step.key.ptr())) {
    part = text_of(step.key);
    // A private dict, such as a module's table of parameters, is plumbing.
    if (part.starts_with("_") && PyDict_Check(object.ptr())) part.clear();
  }
  if (part.empty() || parent->name.size() > kMaxPathLength) return parent->name;
  return parent->name.empty() ? part : cat(parent->name, "_", part);
}

// Completes a step that loads `object` with the check that suits it.
void Ledger::track(Step step, nb::handle object, const Source* parent) {
  if (!object) {
    step.check = Check::kAbsent;
    return emit(std::move(step));
  }
  if (PyTuple_Check(object.ptr()) || PyRange_Check(object.ptr())) before_measuring(object);
  if (is_value(object)) {
    step.check = Check::kValue;
    step.expected = nb::borrow(object);
    return emit(std::move(step));
  }
  const Source* earlier = find(object);
  const bool singleton = is_singleton(object);
  if (singleton) {
    expect(step, Check::kIdentity, object);
    if (earlier != nullptr || PyCallable_Check(object.ptr()) != 0) return emit(std::move(step));
  } else if (earlier != nullptr && !is_transparent(object)) {
    step.check = Check::kSame;
    step.other = earlier->slot;
    return emit(std::move(step));
  } else {
    expect(step, Check::kType, object.type());
  }

  const Slot slot = step.load == Load::kSlot ? step.from : (step.to = new_slot());
  std::string name = name_for(step, object, parent);
  emit(std::move(step));
  if (earlier != nullptr) {
    loaded_.emplace_back(slot, nb::borrow(object));
    Source again{.object = nb::borrow(object), .slot = slot, .name = std::move(name)};
    return track_parts(again);
  }
  Source& source = add_source(object, slot, std::move(name));
  source.pinned = singleton;
  source.is_argument = parent != nullptr && parent->is_argument;
  identities_changed_ = true;
  track_parts(source);
}

// Guards at once the parts of an object that C can read with no help from the interpreter.
void Ledger::track_parts(Source& source) {
  const nb::handle object = source.object;
  PyObject* raw = object.ptr();
  const auto track_fields = [&](std::initializer_list<nb::handle> names) {
    for (const nb::handle name : names) {
      const nb::handle descriptor = _PyType_Lookup(Py_TYPE(raw), name.ptr());
      first_read(object, descriptor);
      track({.load = Load::kField, .from = source.slot, .key = nb::borrow(descriptor)}, nb::getattr(object, name),
            &source);
    }
  };
  if (PyTuple_Check(raw)) {
    track({.load = Load::kLength, .from = source.slot}, nb::int_(Py_SIZE(raw)), &source);
    uint32_t index = 0;
    for (PyObject* item : elements(object))
      track({.load = Load::kItem, .from = source.slot, .index = index++}, item, &source);
  } else if (PyMethod_Check(raw)) {
    track_fields({"__func__"_id, "__self__"_id});
  } else if (PySlice_Check(raw)) {
    track_fields({"start"_id, "stop"_id, "step"_id});
  } else if (PyCFunction_Check(raw) || is_method_wrapper(object)) {
    track_fields({"__qualname__"_id, "__self__"_id});
  } else if (has_type(object, PyDictProxy_Type)) {
    pin(object);
    anchor(mapping_behind(object));
  } else if (PyLong_Check(raw) || PyFloat_Check(raw) || PyUnicode_Check(raw) || PyBytes_Check(raw) ||
             PyComplex_Check(raw)) {
    pin(object);  // An instance of a subclass, such as a member of an IntEnum.
  } else if (tracer_.is_tensor(object)) {
    const std::string name = source.name.empty() ? "t" : identifier(source.name);
    prologue_.tensors_.push_back(
        tracer_.adopt(object, source.slot, name, {(*paths_)[source.slot], source.is_argument}));
    emit({.check = Check::kTensor, .from = source.slot, .other = static_cast<uint32_t>(prologue_.tensors_.size() - 1)});
    source.distinct = true;
  }
}

void Ledger::pin(nb::handle object) {
  Source* source = find(object);
  if (source == nullptr || source->pinned) return;
  source->pinned = true;
  Step step{.from = source->slot};
  expect(step, Check::kIdentity, object);
  emit(std::move(step));
}

void Ledger::keep_distinct(nb::handle object) {
  Source* source = find(object);
  if (source == nullptr || source->distinct || is_singleton(object)) return;
  source->distinct = identities_changed_ = true;
}

void Ledger::pin_values(nb::handle left, nb::handle right, bool is_literal) {
  const std::function<int(nb::handle)> occurrences = [&](nb::handle value) {
    int count = value.is(left) || value.is(right) ? 1 : 0;
    for (PyObject* item : PyTuple_CheckExact(value.ptr()) ? elements(value) : std::span<PyObject* const>())
      count += occurrences(item);
    return count;
  };
  std::vector<Step> pins;
  int count = is_literal ? 1 : 0;
  for (const std::vector<Step>* steps : {&taken_steps_, &prologue_.steps_}) {
    for (const Step& step : *steps) {
      const int found = step.check == Check::kValue && step.load != Load::kQuery && step.load != Load::kKeys &&
                                step.load != Load::kLength
                            ? occurrences(step.expected)
                            : 0;
      if (found > 0) pins.push_back(step);
      count += found;
    }
  }
  if ((left.is(right) && count < 2) || !first_read(left, right)) return;
  kept_.insert(kept_.end(), {nb::borrow(left), nb::borrow(right)});
  for (Step& step : pins) {
    step.check = Check::kIdentity;
    emit(std::move(step));
  }
}

void Ledger::refuse_if_reworded(nb::handle exception) const {
  if (reworded_.contains(exception.ptr()))
    throw WhollyUnsupported("the program reads the message of a TypeError from C code");
}

void Ledger::note_address(nb::handle object, nb::handle number) {
  keep_distinct(object);
  addresses_.emplace(PyLong_AsUnsignedLongLongMask(number.ptr()), nb::borrow(object));
}

bool Ledger::is_address(nb::handle number) const {
  if (addresses_.empty()) return false;
  if (PyTuple_Check(number.ptr())) {
    return std::ranges::any_of(elements(number), [&](PyObject* item) { return is_address(item); });
  }
  return PyLong_CheckExact(number.ptr()) && addresses_.contains(PyLong_AsUnsignedLongLongMask(number.ptr()));
}

bool Ledger::fix_addresses(nb::handle value) {
  if (!is_address(value)) return true;
  if (PyTuple_Check(value.ptr()))
    return std::ranges::all_of(elements(value), [&](PyObject* item) { return fix_addresses(item); });
  const nb::object& object = addresses_.at(PyLong_AsUnsignedLongLongMask(value.ptr()));
  pin(object);
  return has_source(object);
}

void Ledger::fill(Slots& slots) const {
  for (const Source* source : source_order_) slots[source->slot] = source->object;
  for (const auto& [slot, object] : loaded_) slots[slot] = object;
}

// Importing a submodule adds it to its package for good, and a lazy package does so when the name is first missed.
void Ledger::forget_imported_absences() {
  for (size_t i = prologue_.steps_.size(); i-- > 0;) {
    const Step& step = prologue_.steps_[i];
    if (step.load != Load::kDictItem || step.check != Check::kAbsent || !step.key) continue;
    Source* source = *std::ranges::find(source_order_, step.from, &Source::slot);
    const nb::handle value = dict_find(source->object, step.key);
    if (!value || !PyModule_Check(value.ptr()) || source->object.is(PyImport_GetModuleDict()) ||
        has_stored(source->object, step.key))
      continue;
    forget_absence(i, *source);
  }
}

// A `__getattr__` that runs natively may keep its answer in the object for good, as `torch.ops` does.
bool Ledger::note_cached_attribute(nb::handle object, nb::handle name, nb::handle value) {
  if (!has_instance_dict(Py_TYPE(object.ptr()))) return false;
  const nb::object dict = checked(PyObject_GenericGetDict(object.ptr(), nullptr));
  Source* source = find(dict);
  if (source == nullptr || source->written || !dict_find(dict, name).is(value)) return false;
  place(*source, name).is_seen = false;
  for (size_t i = prologue_.steps_.size(); i-- > 0;) {
    const Step& step = prologue_.steps_[i];
    if (step.from != source->slot || step.check != Check::kAbsent || !step.key || !step.key.equal(name)) continue;
    forget_absence(i, *source);
    dict_item(dict, name);
    return true;
  }
  return false;
}

void Ledger::forget_absence(size_t position, Source& dict) {
  checked_status(PySet_Discard(dict.known_items.ptr(), prologue_.steps_[position].key.ptr()));
  prologue_.steps_.erase(prologue_.steps_.begin() + static_cast<ptrdiff_t>(position));
  prologue_.lines_.erase(prologue_.lines_.begin() + static_cast<ptrdiff_t>(position));
}

Prologue Ledger::take_prologue(bool more_follow) {
  if (more_follow && overseer != nullptr) overseer->before_cut();
  // A later capture continues from this piece with the same slots only if it finds as many objects.
  for (Source* source : source_order_) {
    if (more_follow && !is_transparent(source->object)) keep_distinct(source->object);
  }
  if (std::exchange(identities_changed_, false)) {
    // A written object must differ from every other that was read; only those of its class could be it.
    std::unordered_set<PyTypeObject*> written_types;
    for (const Source* source : source_order_) {
      if (source->written) written_types.insert(Py_TYPE(source->object.ptr()));
    }
    for (const Source* source : source_order_) {
      if (source->distinct) {
        prologue_.distinct_.push_back(source->slot);
      } else if (written_types.contains(Py_TYPE(source->object.ptr()))) {
        prologue_.bystanders_.push_back(source->slot);
      }
    }
    if (prologue_.distinct_.size() + prologue_.bystanders_.size() == 1) prologue_.distinct_.clear();
  }
  ++stage_;
  taken_steps_.insert(taken_steps_.end(), prologue_.steps_.begin(), prologue_.steps_.end());
  Prologue taken = std::exchange(prologue_, {});
  prologue_.paths_ = paths_;
  return taken;
}

}  // namespace fulmen::interpreter
