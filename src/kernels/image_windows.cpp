#include "kernels/image_windows.h"

#include "kernels/cuda_writer.h"

namespace fulmen::kernels {

std::string ImageWindows::windows_text(CudaWriter& out) const {
  std::vector<std::string> both;
  for (const Axis& axis : axes) {
    std::vector<std::string> members = {out.argument(axis.results), cat(axis.taps)};
    for (int64_t number : {axis.stride, axis.padding, axis.dilation}) members.push_back(out.argument(number));
    both.push_back(cat("{", join(members), "}"));
  }
  return cat("{", join(both), "}");
}

std::string ImageWindows::image_text(CudaWriter& out, const Window& image, const Expr& channels) const {
  std::vector<std::string> members = {out.pointer(image)};
  for (const Expr& size : {images, axes[0].size, axes[1].size, channels}) members.push_back(out.argument(size));
  for (const Expr& pitch : {image_pitch, axes[0].pitch, axes[1].pitch})
    members.push_back(out.source.indices.passed_text(pitch));
  return cat("{", join(members), "}");
}

}  // namespace fulmen::kernels
