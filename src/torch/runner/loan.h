#pragma once

#include "runtime/kernels/cuda_streams.h"
#include "torch/runner/prepared_call.h"
#include "torch/tensor.h"

// A forward graph *lends* its saved values to a backward graph, which reads them where they were made. Autograd's tape
// holds tokens in their place. Whatever else wants the values, or their memory, first *evicts* them to ordinary
// tensors.
namespace fulmen::torch {

inline uint64_t size_of(const ByteRange& range) { return range.end - range.begin; }

// Where one forward graph leaves its saved values.
struct Lender {
  struct Place {
    nb::object tensor;  // It does not own the memory.
    TensorSpec spec;
    ByteRange memory;
  };

  Device device;
  nb::object capture;  // It keeps the pool.
  std::vector<Place> places;

  // The tensors that the capture made. A backward graph is captured on them, so that it reuses each one's memory only
  // after its last use. They go to the first that asks, and are dropped if another graph is captured before that.
  Tensors owners;
  bool is_stale = false;  // A backward graph has found no owners, so forward is to be captured again.
};

// The saved values of one replay.
class Loan : public std::enable_shared_from_this<Loan> {
 public:
  struct Token {
    std::shared_ptr<Loan> loan;
    size_t place;
    nb::object copy;  // Null until the eviction.

    const Lender::Place& home() const { return loan->lender->places[place]; }
  };

  // `pool` is a `fulmen._pytorch.cuda_graphs.GraphPool`. The values are made on the current stream.
  Loan(std::shared_ptr<Lender> lender, nb::object pool, kernels::Turns& turns);

  // A Python object that holds a Token. There is one for each place.
  nb::object issue(size_t place);

  // Copies out the values whose tokens are still held.
  void evict();
  bool is_resident() const { return is_resident_; }

  const std::shared_ptr<Lender> lender;

 private:
  nb::object pool_, stream_;
  void* raw_stream_;
  kernels::Turns& turns_;
  std::vector<Token*> tokens_;
  bool is_resident_ = true;
};

// These take any object, even a null one. All but the first leave alone what is no token.
const Loan::Token* token_of(nb::handle object);
const nb::object& peek(const nb::object& object);  // To see the layout and the address, but not the values.
nb::object redeem(nb::object object);
void redeem_all(Tensors& objects);

// That of the tokens among these, which are all of one loan. Null if there are none.
std::shared_ptr<Loan> loan_among(const Tensors& objects);

}  // namespace fulmen::torch
