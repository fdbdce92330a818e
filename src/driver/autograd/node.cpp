#include "driver/autograd/node.h"

#include <nanobind/stl/unique_ptr.h>

#include "driver/autograd/backward_task.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

// None for a tensor on which the program cannot put a hook.
nb::object watch_of(size_t port, const AutogradPartition& partition, const CallTensors& tensors,
                    std::unordered_map<size_t, nb::object>& known) {
  if (auto found = known.find(port); found != known.end()) return found->second;
  auto view = partition.views.find(port);
  bool has_base = view != partition.views.end() && !partition.is_input(view->second.base);
  nb::object base = has_base ? watch_of(view->second.base, partition, tensors, known) : nb::none();
  return known[port] = torch::bridge().watch(tensors.at(port), base, tensors.is_returned(port));
}

}  // namespace

AutogradNode::AutogradNode(std::shared_ptr<Tape> tape, size_t index) : tape_(std::move(tape)), index_(index) {
  tape_->set_node(index_, this);
}

AutogradNode::~AutogradNode() { tape_->set_node(index_, nullptr); }

nb::list AutogradNode::outputs_with_formulas() const {
  nb::list positions;
  const Derivative& derivative = tape_->derivative();
  const std::vector<OutputMaker>& makers = derivative.output_makers();
  for (size_t i = 0; i < plan().outputs.size(); ++i) {
    size_t output = plan().outputs[i] - derivative.partition().first_output;
    if (std::ranges::binary_search(makers, output, {}, &OutputMaker::output)) positions.append(i);
  }
  return positions;
}

nb::object AutogradNode::history_of(size_t port) const {
  if (auto read = std::ranges::find(plan().results, port); read != plan().results.end())
    return watches[read - plan().results.begin()].attr("history");
  auto own = std::ranges::find(plan().outputs, port);
  return own == plan().outputs.end() ? nb::none()
                                     : torch::bridge().history_of_output(context, own - plan().outputs.begin());
}

Tensors AutogradNode::backward(Tensors cotangents) {
  if (tape_->plans().size() == 1) return BackwardTask(tape_).visit(*this, std::move(cotangents));
  return current_task()->visit(*this, std::move(cotangents));
}

// Autograd's callback owns it, so that it is freed wherever autograd stops.
std::shared_ptr<BackwardTask> AutogradNode::current_task() {
  auto number = torch::bridge().current_graph_task();
  if (std::shared_ptr<BackwardTask> known = tape_->tasks[number].lock()) return known;
  auto made = std::make_shared<BackwardTask>(tape_);
  if (std::shared_ptr<BackwardTask> known = tape_->tasks[number].lock()) return known;  // By another GPU's thread.
  std::erase_if(tape_->tasks, [](const auto& entry) { return entry.second.expired(); });
  tape_->tasks[number] = made;
  torch::bridge().at_end_of_backward(nb::cast(TaskOwner{made}));
  return made;
}

void attach_nodes(const std::shared_ptr<Tape>& tape, const CallTensors& tensors) {
  const std::vector<NodePlan>& plans = tape->plans();
  Tensors links(plans.size());
  std::unordered_map<size_t, nb::object> watches;
  for (size_t index = 0; index < plans.size(); ++index) {
    const NodePlan& plan = plans[index];
    auto owned = std::make_unique<AutogradNode>(tape, index);
    AutogradNode& node = *owned;
    nb::list outputs;
    for (size_t port : plan.outputs) outputs.append(tensors.at(port));
    if (plan.link) outputs.append(torch::TensorSpec({DType::kF32, *plan.link, {0}, {1}}).allocate());
    Tensors arguments = {nb::cast(std::move(owned)), outputs, node.outputs_with_formulas()};
    for (size_t port : plan.inputs) arguments.push_back(tensors.at(port));
    for (size_t port : plan.results) {
      arguments.push_back(tensors.at(port));
      node.watches.push_back(watch_of(port, tape->derivative().partition(), tensors, watches));
    }
    for (size_t link : plan.links) arguments.push_back(links[link]);
    auto made = nb::borrow<nb::tuple>(
        checked(PyObject_Vectorcall(torch::bridge().apply_node.ptr(),
                                    reinterpret_cast<PyObject* const*>(arguments.data()), arguments.size(), nullptr)));
    for (size_t i = 0; i < plan.outputs.size(); ++i) tensors.replace(plan.outputs[i], made[i]);
    if (plan.link) links[index] = made[plan.outputs.size()];
    node.context = nb::object(made[0].attr("grad_fn"));
  }
}

}  // namespace fulmen::driver
