#include "interpreter/bytecode.h"

#include <array>
#include <unordered_map>

#include "interpreter/objects.h"

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030F0000
#error "Fulmen reads the bytecode of CPython 3.11 to 3.14"
#endif
#if PY_VERSION_HEX < 0x030C0000
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra
#endif

namespace fulmen::interpreter {
namespace {

using enum Opcode;
constexpr int kMinor = PY_MINOR_VERSION;
constexpr int kSubscript = 26;  // BINARY_OP's argument for `a[b]`, from 3.14.

// One CPython instruction, and the means to emit its translation.
struct Decoder {
  Code& code;
  PyCodeObject* source;
  int opcode = 0;
  int argument = 0;
  int offset = 0;  // In code units, as is `next`.
  int next = 0;
  nb::handle keyword_names;
  std::vector<size_t> jumps;

  void emit(Opcode op, int value = 0, nb::handle object = {}) {
    code.instructions.push_back({op, value, object, offset});
  }
  void named(Opcode op, int index) { emit(op, 0, PyTuple_GET_ITEM(source->co_names, index)); }
  void push(nb::handle object) { emit(kLoadObject, 0, object); }
  nb::handle constant() const { return PyTuple_GET_ITEM(source->co_consts, argument); }
  void unsupported() {
    emit(kUnsupported, opcode);
    code.is_complete = false;
  }
  void null_if(bool wanted) {
    if (wanted) emit(kPushNull);
  }
  void drop_second() {
    emit(kSwap, 2);
    emit(kPop);
  }
  void jump(Opcode op, int distance) {
    jumps.push_back(code.instructions.size());
    emit(op, next + distance);
  }
};

using Rule = void (*)(Decoder&);

template <Opcode kOp>
void same(Decoder& d) {
  d.emit(kOp, d.argument);
}
template <Opcode kOp, int kArgument>
void fixed(Decoder& d) {
  d.emit(kOp, kArgument);
}
template <Opcode kOp>
void named(Decoder& d) {
  d.named(kOp, d.argument);
}
template <Opcode kOp>
void forward(Decoder& d) {
  d.jump(kOp, d.argument);
}
template <Opcode kOp>
void backward(Decoder& d) {
  d.jump(kOp, -d.argument);
}
template <Opcode kFirst, Opcode kSecond>
void two_locals(Decoder& d) {
  d.emit(kFirst, d.argument >> 4);
  d.emit(kSecond, d.argument & 15);
}
template <Opcode kOp>
void in_class_body(Decoder& d) {
  d.emit(kLoadLocals);
  d.push(PyTuple_GET_ITEM(d.source->co_names, d.argument));
  d.emit(kOp);
}
template <Opcode kOp>
void sliced(Decoder& d) {
  d.emit(kBuildSlice, 2);
  d.emit(kOp);
}
void nothing(Decoder& /*d*/) {}

void call(Decoder& d) {
  if (!d.keyword_names) return d.emit(kCall, d.argument);
  d.push(std::exchange(d.keyword_names, {}));
  d.emit(kCallKeywords, d.argument);
}

void intrinsic(Decoder& d) {
  constexpr int kStopIterationError = 3;
  constexpr int kPositive = 5;
  constexpr int kToTuple = 6;
  if (d.argument == kPositive) return d.emit(kUnary, 0, "__pos__"_id);
  if (d.argument == kToTuple) return d.emit(kListToTuple);
  if (d.argument != kStopIterationError) d.unsupported();  // A generator converts that error itself.
}

void make_function(Decoder& d) {
  d.emit(kMakeFunction);
  for (int flag = 8; flag > 0 && kMinor < 13; flag >>= 1) {
    if ((d.argument & flag) != 0) d.emit(kSetFunctionAttribute, flag);
  }
}

void format_value(Decoder& d) {
  const bool has_specification = (d.argument & 4) != 0;
  if ((d.argument & 3) != 0) {
    if (has_specification) d.emit(kSwap, 2);
    d.emit(kConvert, d.argument & 3);
    if (has_specification) d.emit(kSwap, 2);
  }
  d.emit(kFormat, has_specification ? 1 : 0);
}

void before_with(Decoder& d) {
  d.emit(kCopy, 1);
  d.emit(kLoadSpecial, 0, "__enter__"_id);
  d.emit(kSwap, 2);
  d.emit(kLoadSpecial, 0, "__exit__"_id);
  d.emit(kSwap, 2);
  d.emit(kPushNull);
  d.emit(kCall, 0);
}

void load_common_constant(Decoder& d) {
  static const nb::handle constants = find_object("opcode", "_common_constants");
  d.push(elements(constants)[d.argument]);
}

// clang-format off
const std::unordered_map<std::string_view, Rule> kRules = {
    {"NOP", nothing}, {"RESUME", nothing}, {"PRECALL", nothing}, {"NOT_TAKEN", nothing}, {"COPY_FREE_VARS", nothing},
    {"POP_TOP", same<kPop>}, {"POP_ITER", same<kPop>}, {"PUSH_NULL", same<kPushNull>},
    {"COPY", same<kCopy>}, {"SWAP", same<kSwap>},

    {"LOAD_CONST", [](Decoder& d) { d.push(d.constant()); }},
    {"LOAD_SMALL_INT", [](Decoder& d) { d.push(nb::int_(d.argument)); }},
    {"LOAD_COMMON_CONSTANT", load_common_constant},
    {"LOAD_ASSERTION_ERROR", [](Decoder& d) { d.push(PyExc_AssertionError); }},
    {"LOAD_BUILD_CLASS", [](Decoder& d) { d.emit(kLoadGlobal, 0, "__build_class__"_id); }},
    {"LOAD_FAST", same<kLoadFast>}, {"LOAD_FAST_CHECK", same<kLoadFast>}, {"LOAD_FAST_BORROW", same<kLoadFast>},
    {"LOAD_CLOSURE", same<kLoadFast>}, {"LOAD_FAST_AND_CLEAR", same<kLoadFastAndClear>},
    {"STORE_FAST", same<kStoreFast>}, {"DELETE_FAST", same<kDeleteFast>},
    {"LOAD_FAST_LOAD_FAST", two_locals<kLoadFast, kLoadFast>},
    {"LOAD_FAST_BORROW_LOAD_FAST_BORROW", two_locals<kLoadFast, kLoadFast>},
    {"STORE_FAST_LOAD_FAST", two_locals<kStoreFast, kLoadFast>},
    {"STORE_FAST_STORE_FAST", two_locals<kStoreFast, kStoreFast>},
    {"MAKE_CELL", same<kMakeCell>}, {"LOAD_DEREF", same<kLoadDeref>},
    {"STORE_DEREF", same<kStoreDeref>}, {"DELETE_DEREF", same<kDeleteDeref>},
    {"LOAD_GLOBAL", [](Decoder& d) {
       d.null_if(kMinor < 13 && (d.argument & 1));
       d.named(kLoadGlobal, d.argument >> 1);
       d.null_if(kMinor >= 13 && (d.argument & 1));
     }},
    {"STORE_GLOBAL", named<kStoreGlobal>}, {"DELETE_GLOBAL", named<kDeleteGlobal>},

    {"LOAD_LOCALS", same<kLoadLocals>}, {"SETUP_ANNOTATIONS", same<kSetupAnnotations>},
    {"LOAD_NAME", [](Decoder& d) { d.emit(kLoadLocals); d.named(kLoadFromDictOrGlobals, d.argument); }},
    {"STORE_NAME", in_class_body<kStoreItem>}, {"DELETE_NAME", in_class_body<kDeleteItem>},
    {"LOAD_CLASSDEREF", [](Decoder& d) { d.emit(kLoadLocals); d.emit(kLoadFromDictOrDeref, d.argument); }},
    {"LOAD_FROM_DICT_OR_GLOBALS", named<kLoadFromDictOrGlobals>},
    {"LOAD_FROM_DICT_OR_DEREF", same<kLoadFromDictOrDeref>},

    {"LOAD_ATTR", [](Decoder& d) {
       d.named(kLoadAttribute, kMinor == 11 ? d.argument : d.argument >> 1);
       d.null_if(kMinor > 11 && (d.argument & 1));
     }},
    {"LOAD_METHOD", [](Decoder& d) { d.named(kLoadAttribute, d.argument); d.emit(kPushNull); }},
    {"LOAD_SUPER_ATTR", [](Decoder& d) { 
       d.emit(kLoadSuperAttribute, d.argument & 2, PyTuple_GET_ITEM(d.source->co_names, d.argument >> 2));
        d.null_if(d.argument & 1);
     }},
    {"STORE_ATTR", named<kStoreAttribute>}, {"DELETE_ATTR", named<kDeleteAttribute>},
    {"BINARY_SUBSCR", same<kLoadItem>}, {"STORE_SUBSCR", same<kStoreItem>}, {"DELETE_SUBSCR", same<kDeleteItem>},
    {"BINARY_SLICE", sliced<kLoadItem>}, {"STORE_SLICE", sliced<kStoreItem>},

    {"UNARY_POSITIVE", [](Decoder& d) { d.emit(kUnary, 0, "__pos__"_id); }},
    {"UNARY_NEGATIVE", [](Decoder& d) { d.emit(kUnary, 0, "__neg__"_id); }},
    {"UNARY_INVERT", [](Decoder& d) { d.emit(kUnary, 0, "__invert__"_id); }},
    {"UNARY_NOT", same<kNot>}, {"TO_BOOL", same<kToBool>}, {"IS_OP", same<kIs>}, {"CONTAINS_OP", same<kContains>},
    {"BINARY_OP", [](Decoder& d) { d.emit(d.argument == kSubscript ? kLoadItem : kBinary, d.argument); }},
    {"COMPARE_OP", [](Decoder& d) {
       d.emit(kCompare, d.argument >> (kMinor == 11 ? 0 : (kMinor == 12 ? 4 : 5)));
       if (kMinor >= 13 && (d.argument & 16) != 0) d.emit(kToBool);
     }},
    {"CALL_INTRINSIC_1", intrinsic},

    {"BUILD_TUPLE", same<kBuildTuple>}, {"BUILD_LIST", same<kBuildList>}, {"BUILD_SET", same<kBuildSet>},
    {"BUILD_MAP", same<kBuildMap>}, {"BUILD_CONST_KEY_MAP", same<kBuildConstKeyMap>},
    {"BUILD_SLICE", same<kBuildSlice>}, {"BUILD_STRING", same<kBuildString>},
    {"LIST_APPEND", same<kListAppend>}, {"LIST_EXTEND", same<kListExtend>}, {"LIST_TO_TUPLE", same<kListToTuple>},
    {"SET_ADD", same<kSetAdd>}, {"SET_UPDATE", same<kSetUpdate>},
    {"MAP_ADD", same<kMapAdd>}, {"DICT_UPDATE", same<kDictUpdate>}, {"DICT_MERGE", same<kDictMerge>},
    {"UNPACK_SEQUENCE", same<kUnpack>}, {"UNPACK_EX", same<kUnpackStarred>},
    {"FORMAT_VALUE", format_value}, {"CONVERT_VALUE", same<kConvert>},
    {"FORMAT_SIMPLE", fixed<kFormat, 0>}, {"FORMAT_WITH_SPEC", fixed<kFormat, 1>},

    {"JUMP_FORWARD", forward<kJump>},
    {"JUMP_BACKWARD", backward<kJump>}, {"JUMP_BACKWARD_NO_INTERRUPT", backward<kJump>},
    {"POP_JUMP_IF_TRUE", forward<kJumpIfTrue>}, {"POP_JUMP_IF_FALSE", forward<kJumpIfFalse>},
    {"POP_JUMP_IF_NONE", forward<kJumpIfNone>}, {"POP_JUMP_IF_NOT_NONE", forward<kJumpIfNotNone>},
    {"POP_JUMP_FORWARD_IF_TRUE", forward<kJumpIfTrue>}, {"POP_JUMP_FORWARD_IF_FALSE", forward<kJumpIfFalse>},
    {"POP_JUMP_FORWARD_IF_NONE", forward<kJumpIfNone>}, {"POP_JUMP_FORWARD_IF_NOT_NONE", forward<kJumpIfNotNone>},
    {"POP_JUMP_BACKWARD_IF_TRUE", backward<kJumpIfTrue>}, {"POP_JUMP_BACKWARD_IF_FALSE", backward<kJumpIfFalse>},
    {"POP_JUMP_BACKWARD_IF_NONE", backward<kJumpIfNone>}, {"POP_JUMP_BACKWARD_IF_NOT_NONE", backward<kJumpIfNotNone>},
    {"JUMP_IF_TRUE_OR_POP", forward<kJumpIfTrueOrPop>}, {"JUMP_IF_FALSE_OR_POP", forward<kJumpIfFalseOrPop>},

    // 3.11 has no END_FOR or END_SEND: its loops clean the stack as they jump, which the interpreter allows for.
    {"GET_ITER", same<kGetIterator>}, {"GET_YIELD_FROM_ITER", same<kGetIterator>},
    {"FOR_ITER", forward<kForIterator>},
    {"END_FOR", [](Decoder& d) { d.emit(kPop); if (kMinor == 12) d.emit(kPop); }},
    {"SEND", forward<kSend>}, {"END_SEND", [](Decoder& d) { d.drop_second(); }},
    {"CLEANUP_THROW", same<kReraise>}, {"YIELD_VALUE", same<kYield>},
    {"RETURN_GENERATOR", same<kPushNull>}, {"RETURN_VALUE", same<kReturn>},
    {"RETURN_CONST", [](Decoder& d) { d.push(d.constant()); d.emit(kReturn); }},

    {"KW_NAMES", [](Decoder& d) { d.keyword_names = d.constant(); }},
    {"CALL", call}, {"CALL_KW", same<kCallKeywords>},
    {"CALL_FUNCTION_EX", [](Decoder& d) { d.null_if(kMinor < 14 && (d.argument & 1) == 0); d.emit(kCallUnpacked); }},
    {"MAKE_FUNCTION", make_function}, {"SET_FUNCTION_ATTRIBUTE", same<kSetFunctionAttribute>},
    {"IMPORT_NAME", named<kImportName>}, {"IMPORT_FROM", named<kImportFrom>},

    {"RAISE_VARARGS", same<kRaise>}, {"RERAISE", same<kReraise>}, {"CHECK_EXC_MATCH", same<kMatchException>},
    {"PUSH_EXC_INFO", same<kPushException>}, {"POP_EXCEPT", same<kPopException>},
    {"BEFORE_WITH", before_with}, {"WITH_EXCEPT_START", fixed<kExitWithException, kMinor < 14 ? 4 : 5>},
    {"LOAD_SPECIAL", [](Decoder& d) {
       if (d.argument > 1) return d.unsupported();
       d.emit(kLoadSpecial, 0, d.argument == 0 ? "__enter__"_id : "__exit__"_id);
       d.emit(kPushNull);
     }},

    {"GET_LEN", same<kGetLength>}, {"MATCH_KEYS", same<kMatchKeys>}, {"MATCH_CLASS", same<kMatchClass>},
    {"MATCH_MAPPING", fixed<kMatchFlag, Py_TPFLAGS_MAPPING>}, {"MATCH_SEQUENCE", fixed<kMatchFlag, Py_TPFLAGS_SEQUENCE>},
};
// clang-format on

constexpr int kOpcodeCount = 256;

const std::array<Rule, kOpcodeCount>& rules_by_opcode() {
  static const auto rules = [] {
    std::array<Rule, kOpcodeCount> table{};
    for (int opcode = 0; opcode < kOpcodeCount; ++opcode) {
      const auto found = kRules.find(opcode_name(opcode));
      table[opcode] = found != kRules.end() ? found->second : [](Decoder& d) { d.unsupported(); };
    }
    return table;
  }();
  return rules;
}

std::span<const uint8_t> bytes_of(nb::handle bytes) {
  return {reinterpret_cast<const uint8_t*>(PyBytes_AS_STRING(bytes.ptr())), static_cast<size_t>(Py_SIZE(bytes.ptr()))};
}

void read_handlers(Code& code, std::span<const uint8_t> table, const std::vector<int>& index_at) {
  size_t position = 0;
  const auto number = [&] {
    int value = 0;
    for (bool more = true; more; ++position) {
      value = (value << 6) | (table[position] & 63);
      more = (table[position] & 64) != 0;
    }
    return value;
  };
  while (position < table.size()) {
    const int start = number();
    const int end = start + number();
    const int target = index_at[number()];
    const int depth_and_flag = number();
    for (int i = index_at[start]; i < index_at[end]; ++i)
      code.instructions[i].handler = static_cast<int>(code.handlers.size());
    code.handlers.push_back({target, depth_and_flag >> 1, (depth_and_flag & 1) != 0});
  }
}

void classify(Code& code, nb::handle globals) {
  static const nb::handle standard = find_object("sys", "stdlib_module_names");
  const nb::handle name = dict_find(globals, "__name__"_id);
  const std::string module = name && PyUnicode_Check(name.ptr()) ? text_of(name) : "";
  const std::string package = module.substr(0, module.find('.'));
  code.is_library =
      package == "torch" || package == "fulmen" || PySet_Contains(standard.ptr(), nb::str(package.c_str()).ptr()) == 1;
  code.is_optimizer = module.starts_with("torch.optim.");
  const bool is_installed = code.file->find("-packages/") != std::string::npos;
  const bool knows_torch = dict_find(globals, "torch"_id) || dict_find(globals, "nn"_id);
  code.is_plumbing = code.is_library ? !module.starts_with("torch.nn.modules") : is_installed && !knows_torch;
}

std::unique_ptr<Code> translate(nb::handle object, nb::handle globals) {
  static const int extended_argument = nb::cast<int>(find_object("opcode", "EXTENDED_ARG"));
  auto code = std::make_unique<Code>();
  auto* source = reinterpret_cast<PyCodeObject*>(object.ptr());
  const nb::object raw = checked(PyCode_GetCode(source));
  const std::span<const uint8_t> bytes = bytes_of(raw);
  const int units = static_cast<int>(bytes.size() / 2);
  std::vector<int> index_at(units + 1);
  Decoder decoder{*code, source};
  for (int unit = 0, high_bits = 0; unit < units; unit = decoder.next) {
    decoder.opcode = bytes[2 * size_t(unit)];
    decoder.argument = high_bits | bytes[2 * size_t(unit) + 1];
    decoder.offset = unit;
    decoder.next = unit + 1;
    while (decoder.next < units && bytes[2 * size_t(decoder.next)] == 0) ++decoder.next;  // Inline caches.
    std::fill(&index_at[unit], &index_at[decoder.next], static_cast<int>(code->instructions.size()));
    high_bits = decoder.opcode == extended_argument ? decoder.argument << 8 : 0;
    if (decoder.opcode != extended_argument) rules_by_opcode()[decoder.opcode](decoder);
  }
  index_at[units] = static_cast<int>(code->instructions.size());
  for (const size_t jump : decoder.jumps)
    code->instructions[jump].argument = index_at[code->instructions[jump].argument];
  read_handlers(*code, bytes_of(source->co_exceptiontable), index_at);
  code->local_names = nb::borrow(source->co_localsplusnames);
  code->file = std::make_shared<const std::string>(text_of(source->co_filename));
  classify(*code, globals);
  return code;
}

}  // namespace

std::string opcode_name(int opcode) {
  static const nb::handle names = find_object("opcode", "opname");
  return text_of(elements(names)[opcode]);
}

const Code& decode(nb::handle code, nb::handle globals) {
  static const Py_ssize_t index =
      PyUnstable_Eval_RequestCodeExtraIndex([](void* cached) { delete static_cast<Code*>(cached); });
  void* cached = nullptr;
  checked_status(PyUnstable_Code_GetExtra(code.ptr(), index, &cached));
  if (cached == nullptr) {
    std::unique_ptr<Code> translated = translate(code, globals);
    checked_status(PyUnstable_Code_SetExtra(code.ptr(), index, translated.get()));
    cached = translated.release();
  }
  return *static_cast<Code*>(cached);
}

}  // namespace fulmen::interpreter
