// The embedding module as Python sees it: torch.classes.sparseloom.Embedding, and a few ops.
#include <sparseloom/embedding.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "csrc/embedding/module/schema.h"
#include "csrc/embedding/sharding/parts.h"
#include "csrc/embedding/sharding/plan.h"

namespace sparseloom {
namespace {

using Settings = c10::Dict<std::string, c10::IValue>;
using TensorDict = c10::Dict<std::string, at::Tensor>;
using OptionalTensor = std::optional<at::Tensor>;
using Strings = std::vector<std::string>;
using Sizes = std::vector<int64_t>;
using BagsTuple = std::tuple<at::Tensor, OptionalTensor, OptionalTensor, Sizes>;

BagsTuple to_tuple(const Bags& bags) {
  const OptionalTensor weights =
      bags.weights.defined() ? OptionalTensor(bags.weights) : std::nullopt;
  return {bags.ids, bags.offsets, weights, bags.shape};
}

/// The arguments are the settings that start with `prefix`: numbers, truth values and pairs.
optim::Optimizer to_optimizer(const std::string& name, const Settings& settings,
                              std::string_view prefix) {
  optim::Arguments converted;
  for (const auto& item : settings) {
    if (!item.key().starts_with(prefix)) {
      continue;
    }
    const c10::IValue& value = item.value();
    const std::string key = item.key().substr(prefix.size());
    if (value.isBool()) {
      converted.emplace_back(key, value.toBool());
    } else if (value.isDouble()) {
      converted.emplace_back(key, value.toDouble());
    } else {
      const std::vector<double> pair = value.toDoubleVector();
      TORCH_CHECK(pair.size() == 2, name, ": ", key, " cannot be ", pair.size(), " numbers");
      converted.emplace_back(key, optim::Interval(pair[0], pair[1]));
    }
  }
  return optim::make(name, converted);
}

/// The optimizer's arguments with the defaults filled in, and for each of its slots whether it is
/// row-wise.
std::tuple<Settings, c10::Dict<std::string, bool>> describe_optimizer(const std::string& name,
                                                                      const Settings& arguments) {
  const optim::Optimizer optimizer = to_optimizer(name, arguments, "");
  Settings all = arguments.copy();
  for (const auto& [key, value] : optim::arguments_of(optimizer)) {
    if (const auto* range = std::get_if<optim::Interval>(&value)) {
      all.insert_or_assign(key, std::vector{range->low, range->high});
    } else if (const auto* flag = std::get_if<bool>(&value)) {
      all.insert_or_assign(key, *flag);
    } else {
      all.insert_or_assign(key, std::get<double>(value));
    }
  }
  c10::Dict<std::string, bool> slots;
  std::visit(
      [&]<typename Optimizer>(const Optimizer& chosen) {
        for (const optim::Slot& slot : chosen.slots()) {
          slots.insert(slot.name, optim::kIsRowwise<Optimizer>);
        }
      },
      optimizer);
  return {all, slots};
}

/// What each slot of a new row holds.
c10::Dict<std::string, double> initial_slots(const std::string& name, const Settings& arguments) {
  c10::Dict<std::string, double> values;
  std::visit(
      [&](const auto& chosen) {
        for (const optim::Slot& slot : chosen.slots()) {
          values.insert(slot.name, slot.initial_value);
        }
      },
      to_optimizer(name, arguments, ""));
  return values;
}

std::shared_ptr<TableConfig> to_table(const Settings& settings) {
  auto table = std::make_shared<TableConfig>(TableConfig{
      .vocabulary_size = settings.at("vocabulary_size").toInt(),
      .dim = settings.at("dim").toInt(),
      .combiner = combiner_named(settings.at("combiner").toStringRef()),
      .name = settings.at("name").toStringRef(),
      .initializer = {Initializer::kind_named(settings.at("initializer").toStringRef()),
                      settings.at("mean").toDouble(), settings.at("scale").toOptional<double>()},
      .optimizer = to_optimizer(settings.at("optimizer").toStringRef(), settings, "optimizer."),
      .dtype = settings.at("like").toTensor().scalar_type(),
      .frozen = settings.at("frozen").toBool(),
      .padding_id = settings.at("padding_id").toOptional<int64_t>(),
      .hashed = settings.at("hashed").toBool(),
      .on_host = settings.at("on_host").toBool(),
      .pretrained = settings.at("pretrained").toOptional<at::Tensor>().value_or(at::Tensor()),
      .placement = placement_named(settings.at("placement").toStringRef()),
      .rank = settings.at("rank").toOptional<int64_t>()});
  if (settings.at("dynamic").toBool()) {
    table->dynamic = {settings.at("admit_after").toInt(),
                      settings.at("capacity").toOptional<int64_t>()};
  }
  if (settings.contains("memory")) {
    table->allocator = [memory = settings.at("memory").toGenericDict(),
                        is_initialized = settings.at("memory_is_initialized").toBool()](
                           const std::string& name, at::IntArrayRef, at::ScalarType) {
      return TableMemory{memory.at(name).toTensor(), is_initialized};
    };
  }
  return table;
}

using OptionalGroup = std::optional<c10::intrusive_ptr<c10d::ProcessGroup>>;

FeatureConfigs to_configs(const std::vector<Settings>& tables,
                          const std::vector<Settings>& features) {
  std::vector<std::shared_ptr<TableConfig>> configs(tables.size());
  std::ranges::transform(tables, configs.begin(), to_table);
  FeatureConfigs converted;
  for (const Settings& feature : features) {
    converted.emplace_back(
        feature.at("name").toStringRef(),
        FeatureConfig{configs.at(feature.at("table").toInt()),
                      feature.at("max_sequence_length").toInt(), feature.at("pooled").toBool(),
                      feature.at("ids_per_batch").toDouble()});
  }
  return converted;
}

/// For each table and rank, the first row that it will hold and the end. Files and checkpoints need
/// these apart from a module.
std::vector<std::vector<Sizes>> planned_rows(const std::vector<Settings>& tables,
                                             const std::vector<Settings>& features, int64_t ranks) {
  TORCH_CHECK(ranks >= 1, "a plan needs at least one rank, but has ", ranks);
  const Schema schema = Schema::of(to_configs(tables, features), optim::SGD{});
  std::vector<std::vector<Sizes>> rows;
  for (const Layout& layout : make_plan(schema.tables, schema.lookups, ranks).layouts) {
    rows.emplace_back();
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const Shard shard = layout.shard_of(rank).value_or(Shard{0, layout.units, layout.units});
      rows.back().push_back({shard.first, shard.end});
    }
  }
  return rows;
}

struct BoundEmbedding : torch::CustomClassHolder {
  BoundEmbedding(const std::vector<Settings>& tables, const std::vector<Settings>& features,
                 const OptionalGroup& group, at::Device device, int64_t queue_depth)
      : module(to_configs(tables, features), optim::SGD{}, group.value_or(nullptr),
               EmbeddingOptions{device, queue_depth}) {}
  explicit BoundEmbedding(Embedding given) : module(std::move(given)) {}

  Embedding module;
};

struct BoundLookup : torch::CustomClassHolder {
  explicit BoundLookup(std::shared_ptr<PendingLookup> given) : pending(std::move(given)) {}

  std::shared_ptr<PendingLookup> pending;
};

using Self = c10::intrusive_ptr<BoundEmbedding>;

/// Python owns the training flag, and passes it with each lookup.
Embedding& in_mode(const Self& self, bool training) {
  if (training != self->module->is_training()) {
    self->module->train(training);
  }
  return self->module;
}

// A batch comes in lists, since torch throws and catches an exception for each dictionary it takes.
/// Each feature's name and ids, and the positions of the features with bags.
using IdLists = std::tuple<Strings, std::vector<at::Tensor>, Sizes>;
/// The offsets, weights and shapes of those.
using BagLists =
    std::tuple<std::vector<at::Tensor>, std::vector<OptionalTensor>, std::vector<Sizes>>;

Features to_features(const IdLists& id_lists, const BagLists& bag_lists) {
  const auto& [names, ids, bagged] = id_lists;
  const auto& [offsets, weights, shapes] = bag_lists;
  Features features;
  for (size_t i = 0; i < names.size(); ++i) {
    features[names[i]].ids = ids.at(i);
  }
  for (size_t i = 0; i < bagged.size(); ++i) {
    Bags& bags = features[names.at(bagged[i])];
    bags = {bags.ids, offsets.at(i), weights.at(i).value_or(at::Tensor()), shapes.at(i)};
  }
  return features;
}

TensorDict to_dict(const NamedTensors& tensors) {
  TensorDict dict;
  dict.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    dict.insert(name, tensor);
  }
  return dict;
}

/// Binds a method whose arguments and result need no conversion.
template <typename Result, typename... Args>
auto method(Result (EmbeddingImpl::*member)(Args...)) {
  return [member](const Self& self, Args... args) { return (*self->module.*member)(args...); };
}
template <typename Result, typename... Args>
auto method(Result (EmbeddingImpl::*member)(Args...) const) {
  return [member](const Self& self, Args... args) { return (*self->module.*member)(args...); };
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  library.class_<BoundLookup>("PendingLookup");
  library.class_<BoundEmbedding>("Embedding")
      .def(torch::init<std::vector<Settings>, std::vector<Settings>, OptionalGroup, at::Device,
                       int64_t>())
      .def("clone",
           [](const Self& self) {
             return c10::make_intrusive<BoundEmbedding>(
                 Embedding(std::static_pointer_cast<EmbeddingImpl>(self->module->clone())));
           })
      .def("forward",
           [](const Self& self, bool training, const IdLists& ids, const BagLists& bags) {
             return to_dict(in_mode(self, training)->forward(to_features(ids, bags)));
           })
      .def("prefetch",
           [](const Self& self, bool training, const IdLists& ids, const BagLists& bags) {
             return c10::make_intrusive<BoundLookup>(
                 in_mode(self, training)->prefetch(to_features(ids, bags)));
           })
      .def("finish",
           [](const Self& self, bool training, const c10::intrusive_ptr<BoundLookup>& lookup) {
             return to_dict(in_mode(self, training)->finish(*lookup->pending));
           })
      .def("enqueue",
           [](const Self& self, bool training, const IdLists& ids, const BagLists& bags) {
             in_mode(self, training)->enqueue(to_features(ids, bags));
           })
      .def("dequeue", [](const Self& self,
                         bool training) { return to_dict(in_mode(self, training)->dequeue()); })
      .def("clear_queue", method(&EmbeddingImpl::clear_queue))
      .def("apply_gradients",
           [](const Self& self, const std::vector<double>& rates,
              const std::optional<at::Tensor>& factor) {
             self->module->set_learning_rates(rates, factor);
             self->module->apply_gradients();
           })
      .def("refuse_batch",
           [](const Self& self, bool training, const std::string& reason) {
             in_mode(self, training)->refuse_batch(reason);
           })
      .def("zero_grad", method(&EmbeddingImpl::zero_grad))
      .def("gradient_norm", method(&EmbeddingImpl::gradient_norm))
      .def("clamp_gradients", method(&EmbeddingImpl::clamp_gradients))
      .def("expect_updates", method(&EmbeddingImpl::expect_updates))
      .def("note_other_step", method(&EmbeddingImpl::note_other_step))
      .def("reset_parameters", method(&EmbeddingImpl::reset_parameters))
      .def("table_names", method(&EmbeddingImpl::table_names))
      .def("table", method(&EmbeddingImpl::table))
      .def("table_ids", method(&EmbeddingImpl::table_ids))
      .def("is_sharded", method(&EmbeddingImpl::is_sharded))
      .def("local_shard", method(&EmbeddingImpl::local_shard))
      .def("local_ids", method(&EmbeddingImpl::local_ids))
      .def("plan", method(&EmbeddingImpl::plan))
      .def("bytes_sent",
           [](const Self& self) {
             const Traffic sent = self->module->bytes_sent();
             return Sizes{sent.ids, sent.activations, sent.gradients, sent.control};
           })
      .def("step_count", method(&EmbeddingImpl::step_count))
      .def("set_frozen", method(&EmbeddingImpl::set_frozen))
      .def("set_variable", method(&EmbeddingImpl::set_variable))
      .def("variable", [](const Self& self) { return self->module->variable(); })
      .def("export_int8",
           [](const Self& self, const std::string& name) {
             const QuantizedTable table = self->module->export_int8(name);
             return std::tuple(table.codes, table.scale, table.offset);
           })
      .def("state", [](const Self& self) { return to_dict(self->module->state()); })
      .def("table_state",
           [](const Self& self, const std::string& name) {
             return to_dict(self->module->state(name));
           })
      .def("bucket_parts",
           [](const Self& self, const std::string& name) {
             std::vector<TensorDict> parts;
             for (const NamedTensors& part : self->module->bucket_parts(name)) {
               parts.push_back(to_dict(part));
             }
             return parts;
           })
      .def("load_parts",
           [](const Self& self, const std::vector<TensorDict>& given, bool assign) {
             std::vector<NamedTensors> parts(given.size());
             for (size_t i = 0; i < given.size(); ++i) {
               for (const auto& item : given[i]) {
                 parts[i][item.key()] = item.value();
               }
             }
             self->module->load_parts(parts, assign);
           })
      .def("to", [](const Self& self, const at::Tensor& like, bool converts) {
        converts ? self->module->to(like.device(), like.scalar_type())
                 : self->module->to(like.device());
      });

  library.def("_clip_grad_norm", [](const std::vector<at::Tensor>& parameters,
                                    const std::vector<Self>& bound, double max_norm, double p) {
    std::vector<Embedding> embeddings;
    embeddings.reserve(bound.size());
    for (const Self& each : bound) {
      embeddings.push_back(each->module);
    }
    return clip_grad_norm_(parameters, embeddings, max_norm, p);
  });
  library.def("_state_version", [] { return state_of({}, /*with_replicas=*/true).at("version"); });
  library.def("_planned_rows", &planned_rows);
  library.def("_describe_optimizer", &describe_optimizer);
  library.def("_initial_slots", &initial_slots);
  library.def("_bags_from_lists", [](const std::vector<std::vector<int64_t>>& ids,
                                     const std::vector<std::vector<double>>& weights) {
    return to_tuple(Bags::from_lists(ids, weights));
  });
  library.def("_bags_from_rows",
              [](const std::vector<at::Tensor>& ids, const std::vector<at::Tensor>& weights) {
                return to_tuple(Bags::from_rows(ids, weights));
              });
  library.def("_bags_from_sparse",
              [](const at::Tensor& sparse) { return to_tuple(Bags::from_sparse(sparse)); });
}

}  // namespace sparseloom
