// The commands that write lists of items.
#include "training/data/encoding.h"
#include "training/serve/item_names.h"
#include "training/serve/predictor.h"

namespace sparseloom::training {
namespace {

/// The entries of all the lists that are made at once.
constexpr int64_t kListedAtOnce = 1 << 20;

/// The item that was asked about is not the one that is listed.
Request with_given_item(Request request) {
  std::ranges::replace(request.copy_columns, std::string("item"), std::string("given_item"));
  return request;
}

class ListWriter {
 public:
  ListWriter(const Request& request, ItemNames names)
      : names_(std::move(names)),
        layout_(output_columns(with_given_item(request), {{"row", std::vector<int64_t>()},
                                                          {"rank", std::vector<int64_t>()},
                                                          {"item", std::vector<std::string>()},
                                                          {"score", std::vector<float>()}})),
        writer_(request.output, layout_) {}

  /// A list for each of the next rows.
  void write(const Ranking& ranking, const std::vector<Texts>& copied) {
    std::vector<OutputColumn> columns = layout_;
    auto score = ranking.scores.begin();
    for (int64_t list = 0; list < ranking.lists.size(); ++list) {
      ++rows_;
      for (int64_t rank = 0; const int32_t item : ranking.lists[list]) {
        auto column = columns.begin();
        for (const Texts& cells : copied) {
          column++->append(cells[list]);
        }
        column++->append(rows_);
        column++->append(++rank);
        column++->append(names_.id(item));
        column->append(*score++);
      }
    }
    writer_.write(columns);
  }

  void commit() { writer_.commit(); }

 private:
  ItemNames names_;
  std::vector<OutputColumn> layout_;
  TableWriter writer_;
  int64_t rows_ = 0;
};

int64_t list_length(const Request& request, const Retrieval& retrieval,
                    const Catalogue& catalogue) {
  return std::min(request.k > 0 ? request.k : retrieval.k(),
                  std::max<int64_t>(std::ssize(catalogue.candidates), 1));
}

void note_unknown(const std::string& path, int64_t count, const char* consequence) {
  if (count > 0) {
    note(concat(path, ": the run does not know ", count, count == 1 ? " item" : " items", ", ",
                consequence));
  }
}

}  // namespace

const Retrieval& Predictor::retrieval_for(const char* command) const {
  const auto* retrieval = dynamic_cast<const Retrieval*>(objective_.get());
  if (retrieval == nullptr) {
    throw UserError(command, " needs a run whose loss is sampled_softmax or in_batch_softmax");
  }
  if (const std::optional<size_t> feature = retrieval->item_feature()) {
    const Schema& schema = encoder_.schema();
    if (const TableInfo& items = schema.tables[schema.features[*feature].table]; items.hashed) {
      throw UserError(command, " needs the items' ids, but tables.", items.name,
                      ".hash_buckets keeps none; train without it");
    }
  }
  return *retrieval;
}

std::shared_ptr<const Ranker> Predictor::whole_ranker(const Retrieval& retrieval, bool by_cosine) {
  const std::scoped_lock lock(rankers_mutex_);
  auto& [plain, of_directions] = rankers_;
  if (!plain) {
    plain = std::make_shared<Ranker>(retrieval.catalogue(model_));
  }
  if (by_cosine && !of_directions) {
    Catalogue items = plain->catalogue();
    items.vectors = items.vectors / items.vectors.norm(2, 1, /*keepdim=*/true).clamp_min(1e-12);
    of_directions = std::make_shared<Ranker>(std::move(items));
  }
  return by_cosine ? of_directions : plain;
}

std::shared_ptr<const Ranker> Predictor::ranker_for(const Retrieval& retrieval,
                                                    const Request& request, bool by_cosine) {
  std::shared_ptr<const Ranker> whole = whole_ranker(retrieval, by_cosine);
  if (request.candidates.empty()) {
    return whole;
  }
  const Catalogue& all = whole->catalogue();
  const ItemNames names(encoder_, retrieval.item_feature());
  IdReader reader(encoder_.encoding()->spec, request.candidates, "--candidates", {names.columns()},
                  {}, request.encoding);
  ItemLists listed;
  int64_t unknown = 0;
  while (const std::optional<IdRows> rows = reader.next()) {
    for (const int32_t item : names.find(rows->ids[0])) {
      std::ranges::binary_search(all.candidates, item) ? listed.items.push_back(item)
                                                       : void(++unknown);
    }
  }
  if (listed.items.empty()) {
    throw UserError("--candidates: ", request.candidates.name(), " has no item that the run knows");
  }
  note_unknown(request.candidates.name(), unknown, "which no list has");
  listed.close_as_set();
  return std::make_shared<Ranker>(Catalogue{all.vectors, all.popularity, std::move(listed.items)});
}

void Predictor::with_customers(const Retrieval& retrieval, const Request& request,
                               ReadOptions options,
                               c10::function_ref<void(Customers&, Batch&)> use) {
  options.labels = false;
  options.optional_features = retrieval.optional_features();
  with_rows(request, options, [&](const ExampleStream& stream) {
    for (int64_t rows = 0; std::optional<Examples> examples = stream();) {
      Customers asked =
          retrieval.customers(model_.infer(*examples), *examples, Retrieval::Use::kServing);
      check_finite(asked.vectors, std::exchange(rows, rows + examples->batch.size));
      use(asked, examples->batch);
    }
  });
}

void Predictor::recommend(const Request& request) {
  const Retrieval& retrieval = retrieval_for("recommend");
  check_output(request);
  if (encoder_.schema().is_format_1 && !request.includes_seen) {
    note(
        "this run does not record which items its users have, so only loss.exclude is left out; "
        "train again to leave out all");
  }
  const auto ranker = ranker_for(retrieval, request, /*by_cosine=*/false);
  const int64_t k = list_length(request, retrieval, ranker->catalogue());
  ListWriter writer(request, ItemNames(encoder_, retrieval.item_feature()));
  const ReadOptions options{.batch_size = std::clamp<int64_t>(kListedAtOnce / k, 1, 4096),
                            .finds_owned = !request.includes_seen};
  with_customers(retrieval, request, options, [&](Customers& asked, Batch& batch) {
    if (request.includes_seen) {
      asked.left_out = {.offsets = std::vector<int64_t>(batch.size + 1)};
    }
    writer.write(ranker->best_or_popular(asked.vectors, asked.left_out, asked.is_stranger, k),
                 batch.copied);
  });
  writer.commit();
}

void Predictor::similar(const Request& request) {
  const Retrieval& retrieval = retrieval_for("similar");
  check_output(request);
  const Catalogue& all = whole_ranker(retrieval, /*by_cosine=*/true)->catalogue();
  const auto ranker = ranker_for(retrieval, request, /*by_cosine=*/true);
  const int64_t k = list_length(request, retrieval, ranker->catalogue());
  const ItemNames names(encoder_, retrieval.item_feature());
  ListWriter writer(request, names);
  IdReader reader(encoder_.encoding()->spec, request.data, "--data", {names.columns()},
                  request.copy_columns, request.encoding);
  int64_t unknown = 0;
  while (const std::optional<IdRows> rows = reader.next(std::max<int64_t>(kListedAtOnce / k, 1))) {
    ItemLists selves;
    std::vector<bool> is_unknown;
    for (const int32_t item : names.find(rows->ids[0])) {
      selves.extend({&item, 1});
      selves.close();
      is_unknown.push_back(!std::ranges::binary_search(all.candidates, item));
    }
    unknown += std::ranges::count(is_unknown, true);
    const at::Tensor vectors = all.vectors.index_select(0, at::tensor(selves.items).to(device_));
    writer.write(ranker->best_or_popular(vectors, selves, is_unknown, k), rows->copied);
  }
  note_unknown(request.data.name(), unknown, "whose lists are the most popular items");
  writer.commit();
}

}  // namespace sparseloom::training
