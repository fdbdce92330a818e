#include "kernels/convolution/open_convolutions.h"
#include "kernels/cuda_writer.h"
#include "kernels/image_windows.h"
#include "ops/matmul.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kThreads = 128;

struct Unfold final : CudaInstance {
  Window image, result;
  ImageWindows windows{};

  void fields(Fields& f) override { f(image, result, windows); }

  void write(CudaWriter& out) const override {
    const Expr& channels = image.sizes[3];
    out.include("kernels/convolution/cuda_unfold.inc");
    out.source.tasks = divide_up(product(result.sizes), kThreads * ops::kHalfAlignment * windows.taps());
    out.begin("fulmen_unfold", kThreads);
    out.line("const fm_image image", windows.image_text(out, image, channels), ";");
    out.line("const fm_windows windows", windows.windows_text(out), ";");
    out.line("fm_await_inputs();");
    out.line("fm_unfold<", kThreads, ", ", windows.taps(), ", ", int{out.use_alignment(image)}, ">(image, windows, ",
             out.pointer(result), ");");
    out.finish();
  }
};

Launch build(const Site& site) {
  const Op& op = site.op();
  Launch launch = join_launches({&site.launch()});
  auto kernel = std::make_shared<Unfold>();
  const Window& image = kernel->image = window_of(launch, site.graph, op.args[0].tensor());
  kernel->result = window_of(launch, site.graph, op.result());
  kernel->windows = {.images = image.sizes[0], .image_pitch = image.strides[0]};
  for (int dim = 0; dim < 2; ++dim) {
    auto number = [&](size_t position) { return op.args[position].shape()[dim].value(); };
    kernel->windows.axes.at(dim) = {image.sizes[1 + dim],
                                    image.strides[1 + dim],
                                    op.result().size(1 + dim),
                                    number(1),
                                    number(2),
                                    number(3),
                                    number(4)};
  }
  launch.program.kept = op.result().numel();
  launch.instance = kernel;
  return launch;
}

struct UnfoldTemplate final : Template {
  UnfoldTemplate() : Template("unfold", kKernel) {}

  bool handles(const Op& op) const override { return op.is(kUnfold); }

  Answer propose(const Site& site) const override {
    return Candidates{{.time = site.kernel_time(), .build = [&site] { return build(site); }}};
  }
};

}  // namespace

const Template& unfold_template() {
  static const UnfoldTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
