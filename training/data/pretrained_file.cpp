#include "training/data/pretrained_file.h"

#include "training/data/values/ids.h"
#include "training/io/values/words.h"

namespace sparseloom::training {

void for_each_pretrained(
    const std::string& file, const std::string& key, std::vector<ColumnRequest> others,
    const std::function<void(const Block&, std::span<const std::string_view>)>& visit) {
  others.insert(others.begin(), {"id", key});
  const Spelling spelling;
  for (TableReader reader({file}, {.quoted = true}, others); const auto block = reader.next();) {
    Ids speller(spelling, block->separator);
    std::vector<std::string_view> ids = speller.of(block->columns[0].cells);
    for (std::string_view& id : ids) {
      if (block->separator != 0 && id.starts_with('\'') && looks_like_formula(id.substr(1))) {
        id.remove_prefix(1);  // `export` added it.
      }
    }
    visit(*block, ids);
  }
}

}  // namespace sparseloom::training
