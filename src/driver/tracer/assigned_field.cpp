#include "driver/tracer/assigned_field.h"

namespace fulmen::driver {

void AssignedField::assign(nb::handle tensor, nb::handle value) {
  if (values_.insert_or_assign(tensor.ptr(), nb::borrow(value)).second) tensors_.push_back(nb::borrow(tensor));
}

nb::handle AssignedField::find(nb::handle tensor) const {
  auto found = values_.find(tensor.ptr());
  return found == values_.end() ? nullptr : found->second.ptr();
}

std::pair<nb::list, nb::list> AssignedField::take() {
  std::pair<nb::list, nb::list> lists;
  for (const nb::object& tensor : tensors_) {
    lists.first.append(tensor);
    lists.second.append(find(tensor));
  }
  *this = {};
  return lists;
}

}  // namespace fulmen::driver
