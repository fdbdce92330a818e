#include <algorithm>

#include "codegen/cuda/lanes.h"
#include "kernels/convolution/depthwise_tiling.h"
#include "kernels/convolution/open_convolutions.h"
#include "kernels/cuda_writer.h"
#include "kernels/epilogue.h"

namespace fulmen::kernels {
namespace {

// PyTorch has no such ops of its own, and would convert to float32 and back.
constexpr double kPytorchSlowness = 4;

// The epilogue reads `result0`.
struct Depthwise final : CudaInstance {
  Stencil stencil;
  DepthwiseTile tile{};
  bool sums_pixels = false;
  Window source, factor, result;  // The factor is the taps, or else the cotangent.
  std::optional<Hook> epilogue;

  void fields(Fields& f) override { f(stencil, tile, sums_pixels, source, factor, result, epilogue); }
  bool is_slow_to_compile() const override { return true; }

  void write(CudaWriter& out) const override {
    const Shape& sizes = sums_pixels ? factor.sizes : result.sizes;
    Expr tiles = sizes[0] * divide_up(sizes[1], tile.rows) * divide_up(sizes[2], tile.columns);
    Expr threads = tiles * (stencil.channels / tile.lanes);
    int64_t slab_threads = stencil.slab() / tile.lanes;
    bool is_narrow = std::ranges::all_of(Shape{threads, sizes[1], sizes[2], source.sizes[1], source.sizes[2]},
                                         [&](const Expr& size) { return out.source.sizes.at_most(size, INT32_MAX); });
    bool is_aligned = out.use_alignment(source) && out.use_alignment(factor);

    out.include("kernels/convolution/cuda_depthwise.inc");
    out.source.tasks =
        sums_pixels ? result.sizes[0] * (stencil.channels / stencil.slab()) : divide_up(threads, kDepthwiseThreads);
    out.begin(sums_pixels ? "fulmen_depthwise_tap_gradients" : cat("fulmen_depthwise", epilogue ? "_epilogue" : ""),
              sums_pixels ? kDepthwiseThreads / slab_threads * slab_threads : kDepthwiseThreads);
    out.line("typedef fm_depthwise<", element_type(stencil.dtype), ", ", is_narrow ? "u32" : "u64", ", ",
             stencil.channels, ", ", stencil.slab(), ", ", tile.lanes, ", ", int{is_aligned}, ", ", axis(0), ", ",
             axis(1), "> Depthwise;");
    out.line("const Depthwise depthwise(", image(out, source), ", ", out.number(sizes[0]), ", ", out.number(sizes[1]),
             ", ", out.number(sizes[2]), ");");
    out.line("fm_await_inputs();");
    if (sums_pixels) {
      out.line("depthwise.sum_pixels<", out.source.threads, ">(", image(out, factor), ", ", result.sizes[0], ", ",
               out.pointer(result), ");");
    } else {
      write_convolution(out);
    }
    out.finish(/*cluster_blocks=*/1, tile.resident_blocks);
  }

 private:
  std::string axis(size_t dim) const {
    const Axis& each = stencil.axes.at(dim);
    return cat("fm_axis<", dim == 0 ? tile.rows : tile.columns, ", ", each.taps, ", ", each.stride, ", ", each.dilation,
               ", ", each.padding, ", ", each.spread, ">");
  }

  static std::string image(CudaWriter& out, const Window& window) {
    std::vector<std::string> members = {out.pointer(window)};
    for (const Expr& number :
         {window.sizes[1], window.sizes[2], window.strides[0], window.strides[1], window.strides[2]})
      members.push_back(out.number(number));
    return cat("{", join(members), "}");
  }

  void write_convolution(CudaWriter& out) const {
    out.open("auto finish = [&](i64 element, const Depthwise::Results& result0) __attribute__((always_inline))");
    if (result.is_stored()) out.line("*(Depthwise::Results*)(", out.pointer(result), " + element) = result0;");
    if (epilogue) {
      out.line("const ", out.source.indices.type(), " i = (u64)element / ", tile.lanes, ";");
      out.write_hook(*epilogue);
    }
    out.close();
    out.line(";");
    out.line("depthwise.convolve(", out.pointer(factor), ", finish);");
  }
};

bool is_depthwise(const Op& op) {
  return op.is(kDepthwise) || op.is(kDepthwiseInputGradient) || op.is(kDepthwiseTapGradients);
}

Stencil stencil_of(const Op& op) {
  const Shape& taps = (op.is(kDepthwiseTapGradients) ? op.result() : op.args[1].tensor()).sizes();
  Stencil stencil(op.args[0].tensor().dtype(), taps.back().value(), {taps.end() - 3, taps.end() - 1}, op.args);
  return op.is(kDepthwiseInputGradient) ? stencil.transposed() : stencil;
}

std::vector<DepthwiseTile> tiles_of(const Site& site) {
  bool sums_pixels = site.op().is(kDepthwiseTapGradients);
  const Value& tiled = sums_pixels ? site.op().args[1].tensor() : site.op().result();
  return stencil_of(site.op()).tiles(tiled.sizes(), sums_pixels, site.target.gpu);
}

// Its loads would wait for the store before them, one result at a time, so it must find them in the cache.
std::optional<size_t> epilogue_of(const Site& site) {
  if (site.op().is(kDepthwiseTapGradients)) return std::nullopt;
  const Value& result = site.op().result();
  auto is_small = [&](const Value& x) {
    return x == result || guess(x.numel()) <= guess(result.size(0) * result.size(3));
  };
  return find_epilogue(site, {&site.position, 1}, [&](const Launch& launch) {
    return !launch.is_final && launch.destinations.empty() && std::ranges::all_of(launch.arguments, is_small);
  });
}

Launch build(const Site& site, const DepthwiseTile& tile, std::optional<size_t> epilogue) {
  const Op& op = site.op();
  std::vector<const Launch*> members = {&site.launch()};
  if (epilogue) members.push_back(&site.launches[*epilogue]);
  Launch launch =
      join_launches(members, epilogue && site.readers.at(op.result()) == 1 ? ValueSet{op.result()} : ValueSet());
  auto kernel = std::make_shared<Depthwise>();
  kernel->stencil = stencil_of(op);
  kernel->tile = tile;
  kernel->sums_pixels = op.is(kDepthwiseTapGradients);
  kernel->source = window_of(launch, site.graph, op.args[0].tensor());
  kernel->factor = window_of(launch, site.graph, op.args[1].tensor());
  kernel->result = window_of(launch, site.graph, op.result());
  if (epilogue) {
    kernel->epilogue = hook_of(launch, *members[1], Hook::kThread, {{op.result(), "result0"}});
    kernel->epilogue->lanes = tile.lanes;
  }
  launch.program.kept = op.result().numel();
  launch.instance = kernel;
  return launch;
}

struct DepthwiseTemplate final : Template {
  DepthwiseTemplate() : Template("depthwise", kKernel) {}

  bool handles(const Op& op) const override { return is_depthwise(op); }

  Answer propose(const Site& site) const override {
    std::optional<size_t> epilogue = epilogue_of(site);
    Candidate common = site.absorbing(epilogue ? std::vector{*epilogue} : std::vector<size_t>());
    Candidates all;
    for (const DepthwiseTile& tile : tiles_of(site)) {
      Candidate& candidate = all.emplace_back(common);
      candidate.configuration = tile.name();
      candidate.time = tile.time;
      candidate.build = [&site, tile, epilogue] { return build(site, tile, epilogue); };
      if (!site.is_forced) break;
    }
    return all;
  }
};

struct PytorchDepthwiseTemplate final : Template {
  PytorchDepthwiseTemplate() : Template("pytorch_depthwise", kLibrary) {}

  bool handles(const Op& op) const override { return is_depthwise(op); }

  Answer propose(const Site& site) const override {
    return Candidates{{.time = kPytorchSlowness * tiles_of(site).at(0).time}};
  }
};

}  // namespace

const Template& depthwise_template() {
  static const DepthwiseTemplate kTemplate;
  return kTemplate;
}

const Template& pytorch_depthwise_template() {
  static const PytorchDepthwiseTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
