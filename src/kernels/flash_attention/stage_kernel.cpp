// Writes the kernel of each stage.
#include <algorithm>

#include "base/error.h"
#include "codegen/scalar.h"
#include "kernels/flash_attention/element_function.h"
#include "kernels/flash_attention/portable.h"
#include "loops/program_builder.h"

namespace fulmen::kernels::flash {
namespace {

using enum ops::Attention::Dim;

constexpr size_t kPositionsOfScore = 4;
constexpr int64_t kSmallBlock = 256;
constexpr int64_t kTileBlock = 512;
constexpr int64_t kThreeWarpgroups = 384;
constexpr int64_t kSharedBytes = 227 << 10;

// How many rounds of tasks are sorted together. With an odd number, some blocks would always get the long ones.
constexpr int64_t kRoundsByQueries = 4;
constexpr int64_t kRoundsByKeys = 2;

struct Operand {
  std::string name;
  Window window;

  void fields(Fields& f) { f(name, window); }
};

struct StageKernel final : CudaInstance {
  std::string stage;
  TileGrid grid;
  std::vector<Operand> operands;
  std::vector<Window> results;
  std::vector<ElementFunction> functions;
  std::vector<std::string> flags;
  double scale = 1, kept_scale = 1;
  int64_t panels = 0;

  void fields(Fields& f) override { f(stage, grid, operands, results, functions, flags, scale, kept_scale, panels); }
  bool is_slow_to_compile() const override { return stage.ends_with("ward"); }
  void write(CudaWriter& out) const override;
};

class KernelWriter {
 public:
  KernelWriter(const StageKernel& kernel, CudaWriter& out) : kernel_(kernel), grid_(kernel.grid), out_(out) {}

  void blind_queries() {
    begin("tiles", kSmallBlock, divide_up(grid_.mask_batches * grid_.mask_heads * grid_.queries, kSmallBlock / 32));
    out_.line("fm_find_blind_queries(sizes, mask, ", result(0), ");");
    out_.finish();
  }

  void classify_tiles() {
    begin("tiles", kTileBlock, grid_.mask_tiles());
    out_.line(tasks(), ".classify(", function("mask", kEverywhere), ", ", function("is_scored", kEverywhere), ", ",
              result(0), ", (u32*)", result(1), ");");
    out_.finish();
  }

  void order_tasks() {
    int64_t section = (grid_.is_by_keys ? kRoundsByKeys : kRoundsByQueries) * out_.gpu.multiprocessors;
    begin("tiles", kTileBlock, floor_div(grid_.tasks(), section) + 1);
    out_.line(tasks(), ".sort(", section, ", (u32*)", result(0), ");");
    out_.finish();
  }

  void nonfinite_keys() {
    begin("tiles", kSmallBlock, grid_.batches * grid_.key_heads * grid_.key_tiles());
    out_.line("fm_find_nonfinite_keys<", element("keys"), ", ",
              kPanelSide * panels_of(features("keys"), features("values")), ">(", tasks(), ", ", loaded("keys"), ", ",
              loaded("values"), ", ", result(0), ");");
    out_.finish();
  }

  void pack_kept() {
    begin("tiles", kTileBlock, grid_.tiles_of_heads());
    out_.line("fm_pack_tile<", int{grid_.is_by_keys}, ">(sizes, mask, (u32*)", result(0), ");");
    out_.finish();
  }

  void portable_forward() {
    PortableLayout layout = begin_portable(grid_.queries, grid_.keys);
    out_.line("fm_portable_forward<", element("keys"), ", ", layout.width, ", ", layout.value_width, ", ",
              layout.stages, ">(", tasks(), ", ", order(), ", ", loaded_together({"queries", "keys", "values"}),
              ", scoring, ", stored(0), ");");
    out_.finish(1, layout.resident_blocks);
  }

  void portable_backward() {
    PortableLayout layout = begin_portable(grid_.keys, grid_.queries * floor_div(grid_.heads, grid_.key_heads));
    size_t keys = kernel_.results.size() - 2;
    out_.line("fm_portable_backward<", element("keys"), ", ", layout.width, ", ", layout.value_width, ", ",
              layout.stages, ">(", tasks(), ", ", order(), ", ",
              loaded_together({"queries", "keys", "values", "gradient"}), ", scoring, ", pointer("logs"), ", ",
              pointer("means"), ", ", keys > 0 ? stored(0) : heads("float", window("sums")), ", ", stored(keys), ", ",
              stored(keys + 1), ");");
    out_.finish(1, layout.resident_blocks);
  }

  void forward() {
    begin_persistent("forward");
    int64_t keys = panels_of(features("keys"), features("values")) > 2 ? kTileSide / 2 : kTileSide;
    out_.line("fm_flash_forward<", element("keys"), ", ", features("keys"), ", ", features("values"), "> attention{",
              tasks(), ", ", stored(0), "};");
    out_.line("attention.run(", copied({{"queries", kTileSide}, {"keys", keys}, {"values", keys}}), ", ", order(),
              ", scoring);");
    finish_persistent();
  }

  void prepare() {
    begin("backward", kSmallBlock, grid_.batches * grid_.heads * grid_.query_tiles());
    out_.line("fm_flash_gradients<", element("output"), ", ", kernel_.panels, ">::prepare(sizes, ", loaded("output"),
              ", ", loaded("gradient"), ", ", pointer("lse"), ", ", pointer("lse_gradient"), ", ",
              has("has_score") ? "1" : "fm_log2_e", ", ", result(0), ", ", result(1), ", ", result(2), ");");
    out_.finish();
  }

  void backward() {
    begin_persistent("backward");
    int64_t queries = kernel_.panels > 1 ? kTileSide / 2 : kTileSide;
    out_.line("fm_flash_backward<", element("keys"), ", ", kernel_.panels, ", ", features("keys"), ", ",
              features("values"), "> attention{", tasks(), ", ", pointer("statistics"), ", (float*)", pointer("sums"),
              ", ", stored(0), ", ", stored(1), "};");
    out_.line("attention.run(",
              copied({{"queries", queries}, {"keys", kTileSide}, {"values", kTileSide}, {"gradient", queries}}), ", ",
              order(), ", scoring);");
    finish_persistent();
  }

  void query_gradients() {
    begin("backward", kSmallBlock, grid_.batches * grid_.heads * grid_.query_tiles() * kernel_.panels);
    out_.line("fm_flash_gradients<", element_type(kernel_.results[0].dtype), ", ", kernel_.panels, ">::finish(sizes, ",
              pointer("sums"), ", ", text(kernel_.scale), ", ", stored(0), ");");
    out_.finish();
  }

 private:
  static constexpr std::string_view kEverywhere = "[](i32, i32, i32, i32) { return true; }";

  void begin(std::string_view file, int64_t threads, const Expr& blocks) {
    out_.include(cat("kernels/flash_attention/cuda_", file, ".inc"));
    out_.source.tasks = blocks;
    out_.source.is_for_one_architecture = file == "forward" || file == "backward";
    out_.begin("fulmen_" + kernel_.stage, threads);
    Shape sizes = {grid_.batches, grid_.heads,        grid_.key_heads, grid_.queries,
                   grid_.keys,    grid_.mask_batches, grid_.mask_heads};
    out_.line("const fm_attention_sizes sizes{", join(sizes, ", ", [&](const Expr& size) { return narrow(size); }),
              "};");
    for (const ElementFunction& each : kernel_.functions) each.write(out_);
  }

  void begin_persistent(std::string_view file) {
    begin(file, kThreeWarpgroups, grid_.tasks());
    out_.source.most_blocks = out_.gpu.multiprocessors;
    out_.source.shared_bytes = kSharedBytes;
    define_scoring();
  }

  // Blocks share out the `own` positions, and each steps through the `others`.
  PortableLayout begin_portable(const Expr& own, const Expr& others) {
    bool is_short = own.is_constant() ? own.value() <= kStepSide : out_.source.sizes.at_most(own, kStepSide);
    begin("portable", kPortableThreads, grid_.tasks() * (is_short ? 1 : 2));
    PortableLayout layout(grid_, features("keys").value(), features("values").value(), others.range().high <= kStepSide,
                          out_.gpu);
    out_.source.shared_bytes = layout.shared_bytes;
    define_scoring();
    return layout;
  }

  // Says what each step hides, and does to its scores.
  void define_scoring() {
    std::string words = window("words").is_stored() ? cat("fm_kept_words{(const u32*)", pointer("words"), "}")
                        : has_function("mask")      ? "fm_compute_words(mask)"
                                                    : "fm_edge_words()";
    auto with_derivative = [&](std::string_view name, std::string_view derivative) {
      return has_function(name) ? cat("fm_with_derivative(", name, ", ", function(derivative, "0"), ")")
                                : "fm_no_function()";
    };
    std::vector<std::string> options;
    for (bool option :
         {has("adds_fill"), window("kept_words").is_stored(), has("has_split_lse"), has("gives_nan_if_blind")})
      options.push_back(cat(int{option}));
    out_.line("const auto scoring = fm_make_scoring<", int{grid_.is_by_keys}, ", fm_scoring_options<", join(options),
              ">>(sizes, ", text(kernel_.scale), ", ", words, ", ", with_derivative("score", "derive"), ", ",
              with_derivative("plain", "derive_plain"), ", ", with_derivative("sinks", ""), ", ", pointer("kept_words"),
              ", ", text(kernel_.kept_scale), ", ", grid_.is_by_keys ? pointer("lse") : result(1), ");");
  }

  void finish_persistent() {
    out_.line("static_assert(decltype(attention)::kBytes <= ", kSharedBytes, ");");
    out_.finish(1, /*resident_blocks=*/1);
  }

  // One that is not stored if the stage lacks it.
  Window window(std::string_view name) const {
    auto found = std::ranges::find(kernel_.operands, name, &Operand::name);
    return found == kernel_.operands.end() ? Window() : found->window;
  }

  bool has(std::string_view flag) const { return std::ranges::count(kernel_.flags, flag) != 0; }
  bool has_function(std::string_view name) const {
    return std::ranges::count(kernel_.functions, name, &ElementFunction::name) != 0;
  }
  std::string function(std::string_view name, std::string_view otherwise) const {
    return cat(has_function(name) ? name : otherwise);
  }

  std::string pointer(std::string_view name) { return out_.pointer(window(name)); }
  std::string result(size_t n) { return n < kernel_.results.size() ? out_.pointer(kernel_.results[n]) : "nullptr"; }
  std::string element(std::string_view name) const { return element_type(window(name).dtype); }
  Expr features(std::string_view name) const { return window(name).sizes[kFeatures]; }
  std::string narrow(const Expr& size) { return "(i32)" + out_.number(size); }
  std::string order() { return "(const u32*)" + pointer("order"); }
  static std::string text(double number) { return codegen::constant_text(loops::make_constant(number, DType::kF32)); }

  std::string tasks() {
    return cat("fm_tasks<", int{grid_.is_by_keys}, ", ", grid_.parts, ">{sizes, ", pointer("kinds"), ", ",
               pointer("nonfinite"), "}");
  }

  std::string heads(std::string_view element, const Window& tensor, bool is_aligned = true) {
    return cat("fm_heads<", element, ", ", int{is_aligned}, ">{(", element, "*)", out_.pointer(tensor), ", ",
               out_.number(tensor.strides[kBatch]), ", ", out_.number(tensor.strides[kHeads]), ", ",
               out_.number(tensor.strides[kPositions]), ", ", narrow(tensor.sizes[kPositions]), ", ",
               tensor.sizes[kFeatures], "}");
  }

  std::string stored(size_t n) { return heads("u16", kernel_.results[n]); }

  std::string loaded(std::string_view name) {
    return heads("const u16", window(name), out_.use_alignment(window(name)));
  }

  std::string loaded_together(const std::vector<std::string_view>& names) {
    bool are_aligned =
        std::ranges::all_of(names, [&](std::string_view name) { return out_.use_alignment(window(name)); });
    return join(names, ", ", [&](std::string_view name) { return heads("const u16", window(name), are_aligned); });
  }

  // The operands that are copied to shared memory, each so many positions at a time.
  std::string copied(const std::vector<std::pair<std::string_view, int64_t>>& operands) {
    bool are_aligned =
        std::ranges::all_of(operands, [&](const auto& x) { return out_.use_alignment(window(x.first)); });
    return join(operands, ", ", [&](const auto& operand) {
      Window tensor = window(operand.first);
      if (!are_aligned) return heads("const u16", tensor, false);
      return out_.tensor_map({tensor.buffer,
                              tensor.offset,
                              tensor.sizes[kPositions],
                              tensor.sizes[kFeatures],
                              tensor.strides[kPositions],
                              operand.second,
                              {tensor.sizes[kHeads], tensor.sizes[kBatch]},
                              {tensor.strides[kHeads], tensor.strides[kBatch]}});
    });
  }

  const StageKernel& kernel_;
  const TileGrid& grid_;
  CudaWriter& out_;
};

void StageKernel::write(CudaWriter& out) const {
  static const std::map<std::string, void (KernelWriter::*)()> kWriters = {
      {kBlindQueries.name, &KernelWriter::blind_queries},
      {kClassifyTiles.name, &KernelWriter::classify_tiles},
      {kOrderTasks.name, &KernelWriter::order_tasks},
      {kNonfiniteKeys.name, &KernelWriter::nonfinite_keys},
      {kPackKept.name, &KernelWriter::pack_kept},
      {kPortableForward.name, &KernelWriter::portable_forward},
      {kPortableBackward.name, &KernelWriter::portable_backward},
      {kForward.name, &KernelWriter::forward},
      {kPrepare.name, &KernelWriter::prepare},
      {kBackward.name, &KernelWriter::backward},
      {kQueryGradients.name, &KernelWriter::query_gradients}};
  KernelWriter writer(*this, out);
  (writer.*kWriters.at(stage))();
}

}  // namespace

Launch stage_launch(const Site& site) {
  const Op& op = site.op();
  Launch launch = join_launches({&site.launch()});
  auto kernel = std::make_shared<StageKernel>();
  kernel->stage = op.info->name;
  kernel->grid = TileGrid::of(op.args[0]);
  TiledCopies copies;
  if (const Arg& tiled = op.args.keyword("tiled"); !tiled.is_none()) {
    for (const Arg& each : tiled.children()) {
      const auto& parts = each.children();
      copies.push_back({{parts[0].tensor(), static_cast<int>(parts[1].integer()), static_cast<int>(parts[2].integer())},
                        parts[3].tensor()});
    }
  }
  for (const auto& [name, arg] : op.args.keywords) {
    if (arg.is_tensor()) kernel->operands.push_back({name, window_of(launch, site.graph, arg.tensor())});
    bool is_packed = name == "kept" || (name == "mask" && !op.args.keyword("words").is_none());
    if (arg.is<Subtrace>() && !is_packed) {
      bool takes_scores = arg.as<Subtrace>().function->parameters > kPositionsOfScore;
      kernel->functions.push_back(element_function(name, arg.as<Subtrace>(), launch, site.graph,
                                                   takes_scores ? std::optional(copies) : std::nullopt));
    }
    if (arg.is<bool>()) kernel->flags.push_back(name);
    if (name == "scale") kernel->scale = arg.number();
    if (name == "kept_scale") kernel->kept_scale = arg.number();
    if (name == "panels") kernel->panels = arg.integer();
  }
  for (const Value& result : op.results) kernel->results.push_back(window_of(launch, site.graph, result));
  launch.instance = kernel;
  return launch;
}

}  // namespace fulmen::kernels::flash
