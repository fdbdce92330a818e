#include "torch/runner/loan.h"

#include <algorithm>
#include <utility>

#include "torch/modes.h"

namespace fulmen::torch {
namespace {

constexpr const char* kTokenName = "fulmen.saved_value";

}  // namespace

Loan::Loan(std::shared_ptr<Lender> lender, nb::object pool, kernels::Turns& turns)
    : lender(std::move(lender)),
      pool_(std::move(pool)),
      stream_(pool_.attr("current_stream")()),
      raw_stream_(current_stream(this->lender->device)),
      turns_(turns),
      tokens_(this->lender->places.size()) {}

nb::object Loan::issue(size_t place) {
  tokens_[place] = new Token{shared_from_this(), place};
  return nb::capsule(tokens_[place], kTokenName, [](void* pointer) noexcept {
    std::unique_ptr<Token> token(static_cast<Token*>(pointer));
    token->loan->tokens_[token->place] = nullptr;
  });
}

void Loan::evict() {
  is_resident_ &= std::ranges::count(tokens_, nullptr) < std::ssize(tokens_);
  if (!is_resident_) return;
  Tensors copies(tokens_.size());
  {
    // The copies belong to forward's stream, on which backward runs too.
    Modes current = Modes::current();
    Modes wanted = current;
    wanted.inference = false;
    ModeScope modes(current, wanted);
    Entered on_stream(pool_.attr("using")(stream_));
    for (size_t place = 0; place < copies.size(); ++place) {
      if (tokens_[place] != nullptr) copies[place] = lender->places[place].spec.allocate();
    }
  }
  std::vector<kernels::Transfer> transfers;
  for (size_t place = 0; place < copies.size(); ++place) {
    if (!copies[place].is_valid()) continue;
    ByteRange target = byte_range(copies[place]);
    transfers.push_back({lender->places[place].memory.begin, const_cast<char*>(target.begin), size_of(target)});
  }
  if (!is_resident_) return;  // Another thread was quicker. None can run from here on.
  kernels::copy_all(transfers, lender->device.index, raw_stream_);
  turns_.end(raw_stream_);
  is_resident_ = false;
  for (Token* token : tokens_) {
    if (token != nullptr) token->copy = std::move(copies[token->place]);
  }
}

const Loan::Token* token_of(nb::handle object) {
  if (!object.is_valid() || !PyCapsule_CheckExact(object.ptr())) return nullptr;
  if (PyCapsule_IsValid(object.ptr(), kTokenName) == 0) return nullptr;
  return static_cast<const Loan::Token*>(PyCapsule_GetPointer(object.ptr(), kTokenName));
}

const nb::object& peek(const nb::object& object) {
  const Loan::Token* token = token_of(object);
  if (token == nullptr) return object;
  return token->copy.is_valid() ? token->copy : token->home().tensor;
}

nb::object redeem(nb::object object) {
  const Loan::Token* token = token_of(object);
  if (token == nullptr) return object;
  token->loan->evict();
  return token->copy;
}

void redeem_all(Tensors& objects) {
  for (nb::object& object : objects) {
    if (token_of(object) != nullptr) object = redeem(object);
  }
}

std::shared_ptr<Loan> loan_among(const Tensors& objects) {
  for (const nb::object& object : objects) {
    if (const Loan::Token* token = token_of(object)) return token->loan;
  }
  return nullptr;
}

}  // namespace fulmen::torch
