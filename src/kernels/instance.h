#pragma once

#include <optional>

#include "base/number_format.h"
#include "base/text.h"
#include "loops/program.h"

// A template with its operands, hooks and configuration filled in: all that its source is written from.
namespace fulmen::kernels {

using loops::divide_up;
using loops::kNone;

class CpuWriter;
class CudaWriter;

// A strided view of one of the kernel's buffers.
struct Window {
  int buffer = kNone;
  DType dtype = DType::kBool;
  Expr offset;
  Shape sizes, strides;

  // False if the tensor is absent, or never leaves the kernel.
  bool is_stored() const { return buffer != kNone; }
};

// Generated loops that run at one place in a template's schedule.
struct Hook {
  enum Scope : uint8_t {
    kGrid,    // Spread over blocks of their own.
    kBlock,   // Run whole by each block, as a prologue is.
    kThread,  // Run for the one vector `i` that a thread holds, as an epilogue is.
    kWarp,    // A column reduction that a warp runs for eight vectors `i`. Four threads `x` share each.
  };
  Scope scope = kGrid;
  int64_t lanes = 1;  // Of that vector.
  loops::Program program;
  std::vector<int> buffers;         // For each of its buffers, the kernel's, if there is one,
  std::vector<std::string> handed;  // and the schedule's variable that stands for it, if one does.

  bool is_in_registers() const { return scope == kThread || scope == kWarp; }
};

// Goes through the members of an instance. A member that is a struct has a function `fields` of its own.
class Fields {
 public:
  virtual ~Fields() = default;

  template <class... Members>
  void operator()(Members&... members) {
    (visit(members), ...);
  }

 protected:
  virtual void on_constant(std::string_view /*text*/) {}
  virtual void on_size(Expr& /*size*/) {}
  virtual void on_program(loops::Program& /*program*/) {}
  virtual void on_hook(Hook& /*hook*/) {}
  virtual void on_window(Window& /*window*/) {}

 private:
  void visit(Expr& size) { on_size(size); }
  void visit(loops::Program& program) { on_program(program); }
  void visit(std::string& text) { on_constant(python_string(text)); }
  void visit(double& number) { on_constant(python_float(number)); }
  void visit(Packing& packing) { on_constant(packing ? cat(packing.format->name, "/", packing.block) : "dense"); }

  void visit(Window& window) {
    on_window(window);
    (*this)(window.buffer, window.dtype, window.offset, window.sizes, window.strides);
  }

  void visit(Hook& hook) {
    on_hook(hook);
    (*this)(hook.scope, hook.lanes, hook.buffers, hook.handed, hook.program);
  }

  template <class T>
  void visit(std::optional<T>& member) {
    on_constant(member ? "some" : "none");
    if (member) visit(*member);
  }

  template <class T>
  void visit(std::vector<T>& members) {
    on_constant(cat(members.size(), ":"));
    for (T& member : members) visit(member);
  }

  template <class T>
  void visit(T& member) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      on_constant(cat(static_cast<int64_t>(member)));
    } else {
      member.fields(*this);
    }
  }
};

struct Instance {
  virtual ~Instance() = default;

  // Must list every member, as in `f(input, result, scale)`. Instances of one type whose members are equal share their
  // compiled code, and the symbolic sizes among them become the kernel's parameters.
  virtual void fields(Fields& f) = 0;

  // Such kernels are compiled first, so that the threads finish together.
  virtual bool is_slow_to_compile() const { return false; }
};

// `write` is called once for each class of sizes that is met, perhaps from several threads.
struct CudaInstance : Instance {
  virtual void write(CudaWriter& out) const = 0;
};

struct CpuInstance : Instance {
  virtual void write(CpuWriter& out) const = 0;

  // Whether all instances of this type have the same source, and differ only in the numbers that they pass.
  virtual bool has_one_source() const { return false; }
};

}  // namespace fulmen::kernels
