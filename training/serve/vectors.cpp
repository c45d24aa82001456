// The command that writes a vector for each row.
#include "training/data/encoding.h"
#include "training/serve/item_names.h"
#include "training/serve/predictor.h"

namespace sparseloom::training {
namespace {

/// Writes the copied columns, then each row's number and vector.
class VectorWriter {
 public:
  VectorWriter(const Request& request, int64_t width)
      : columns_(output_columns(
            request, {{"row", std::vector<int64_t>()}, {"vector", std::vector<float>(), width}})),
        writer_(request.output, columns_) {}

  void write(const at::Tensor& vectors, std::vector<Texts> copied) {
    auto column = columns_.begin();
    for (Texts& cells : copied) {
      column++->cells = std::move(cells);
    }
    column++->cells =
        to_vector<int64_t>(at::arange(rows_ + 1, rows_ + 1 + vectors.size(0), at::kLong));
    column->cells = to_vector<float>(vectors);
    writer_.write(columns_);
    rows_ += vectors.size(0);
  }

  void commit() { writer_.commit(); }

 private:
  std::vector<OutputColumn> columns_;
  TableWriter writer_;
  int64_t rows_ = 0;
};

}  // namespace

Side Predictor::side_to_embed(const Retrieval& retrieval, const Request& request) const {
  if (!request.side.empty()) {
    if (request.side != "user" && request.side != "item") {
      throw UserError("--of must be user or item, but is ", quote(request.side));
    }
    return request.side == "user" ? Side::kUser : Side::kItem;
  }
  const DataSpec& spec = encoder_.encoding()->spec;
  Texts of_users;
  if (spec.log) {
    of_users = {spec.log->users.column, spec.log->users.key};
  } else {
    const std::vector<std::string> of_items = retrieval.optional_features();
    for (const FeatureSpec& feature : spec.features) {
      if (std::ranges::count(of_items, feature.info.name) == 0) {
        of_users.push_back(feature.type == FeatureType::kHistory ? feature.user_column
                                                                 : feature.columns[0]);
      }
    }
  }
  const Texts of_items = ItemNames(encoder_, retrieval.item_feature()).columns();
  const auto user = column_among(of_users, spec, request.data, request.encoding);
  const auto item = column_among(of_items, spec, request.data, request.encoding);
  if (user && item) {
    throw UserError("--data: ", request.data.name(), " could be of users, by ", quote(*user),
                    ", or of items, by ", quote(*item), "; pass --of user or --of item");
  }
  if (!user && !item) {
    throw UserError("--data: ", request.data.name(), " has no column ", quote(of_users.at(0)),
                    " or ", quote(of_items[0]));
  }
  return user ? Side::kUser : Side::kItem;
}

void Predictor::embed_items(const Retrieval& retrieval, const Request& request) {
  const Catalogue& catalogue = whole_ranker(retrieval, /*by_cosine=*/false)->catalogue();
  const ItemNames names(encoder_, retrieval.item_feature());
  VectorWriter writer(request, catalogue.vectors.size(1));
  IdReader reader(encoder_.encoding()->spec, request.data, "--data", {names.columns()},
                  request.copy_columns, request.encoding);
  int64_t unknown = 0;
  while (std::optional<IdRows> rows = reader.next()) {
    const std::vector<int32_t> items = names.find(rows->ids[0]);
    unknown += std::ranges::count(items, names.unknown());
    writer.write(catalogue.vectors.index_select(0, at::tensor(items).to(device_)),
                 std::move(rows->copied));
  }
  if (unknown > 0) {
    note(concat(request.data.name(), ": ", unknown, " of its items are new, and share one vector"));
  }
  writer.commit();
}

/// What the last layer makes its prediction from.
void Predictor::embed_rows(const Request& request) {
  const auto hidden_in = [&](const Output& output) {
    std::vector<at::Tensor> parts;
    for (const Node& input : config_["model"].elements().back()["inputs"].one_or_more()) {
      if (const Value& value = output.values[model_.find_part(input)];
          value.kind() == Kind::kDense) {
        parts.push_back(value.dense.flatten(1).to(at::kFloat));
      }
    }
    if (parts.empty()) {
      throw UserError("embed needs a model whose last layer has a dense input");
    }
    return at::cat(parts, 1);
  };
  VectorWriter writer(request, hidden_in(model_.placeholder_output()).size(1));
  with_rows(request, {.labels = false}, [&](const ExampleStream& stream) {
    for (int64_t rows = 0; std::optional<Examples> examples = stream();) {
      const at::Tensor vectors = hidden_in(model_.infer(*examples));
      check_finite(vectors, std::exchange(rows, rows + examples->batch.size));
      writer.write(vectors, std::move(examples->batch.copied));
    }
  });
  writer.commit();
}

void Predictor::embed(const Request& request) {
  check_output(request);
  const auto* retrieval = dynamic_cast<const Retrieval*>(objective_.get());
  if (retrieval == nullptr && !request.side.empty()) {
    throw UserError("--of applies only to a model that recommends");
  }
  if (retrieval == nullptr) {
    embed_rows(request);
  } else if (side_to_embed(*retrieval, request) == Side::kItem) {
    embed_items(retrieval_for("embed"), request);
  } else {
    VectorWriter writer(request, retrieval->width());
    with_customers(*retrieval, request, {}, [&](Customers& asked, Batch& batch) {
      writer.write(asked.vectors, std::move(batch.copied));
    });
    writer.commit();
  }
}

}  // namespace sparseloom::training
